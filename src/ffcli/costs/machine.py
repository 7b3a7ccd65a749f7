"""Machines: identical devices in identical nodes, from a preset's name or from a file's JSON."""

from __future__ import annotations

import math
import re
import warnings
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator

from ffcli.costs.curves import Curves, Delay, Fraction, preset_curves
from ffcli.costs.devices import PRESETS, SPELLINGS
from ffcli.errors import Error, Notice, unknown
from ffcli.ir.fields import Count, Probability, Record, checked
from ffcli.text import quote

#: The version of the machine file.
VERSION = 1
MAX_DEVICES = 1 << 17

Rate = Annotated[float, Field(ge=1, le=1e30)]

_INTRA_NODE_LATENCY = 5e-6
_INTER_NODE_LATENCY = 1e-5


class Link(Record):
    #: Bytes a second for each device, each way.
    bandwidth: Rate
    #: Seconds for the smallest message between two devices.
    latency: Delay


class Constants(Record):
    """Flat figures that replace a device's curves, each for what it names. None leaves the curve in use."""

    #: The shares of the peak that every matrix product reaches, and that flash attention does.
    matmul_efficiency: Fraction | None = None
    attention_efficiency: Fraction | None = None
    #: The shares of the memory's and of a link's bandwidth that are reached.
    memory_efficiency: Fraction | None = None
    network_efficiency: Fraction | None = None
    #: The share of the traffic that could run beside computation, and does.
    overlap: Probability | None = None
    #: Seconds that each kernel takes, however small.
    kernel_latency: Delay | None = None


def _to_curves(value: object) -> str | Curves:
    return find_preset(value) if isinstance(value, str) else Curves.parse(value)


def _dump_curves(curves: str | Curves) -> Any:
    return curves if isinstance(curves, str) else curves.model_dump()


class Machine(Record):
    """Identical devices in identical nodes. Units are bytes and seconds."""

    name: str = "machine"
    devices: Annotated[Count, Field(le=MAX_DEVICES)]
    devices_per_node: Count
    #: Dense 16-bit operations a second.
    flops: Rate
    #: The same in 8 bits, on a device that has them, and in float32 without TF32.
    flops_8bit: Rate | None
    flops_32bit: Rate
    memory_bytes: Count
    memory_bandwidth: Rate
    #: A machine of one device needs no `intra_node`, and one within a link domain no `inter_node`.
    intra_node: Link | None = None
    inter_node: Link | None = None
    #: How many devices `intra_node` joins where that is not a node: an NVL72 rack has 72.
    link_domain: Count | None = None
    #: Whether each pair has its own link and there is no switch, so that a smaller group has less bandwidth.
    full_mesh: bool = False
    #: A faster link within each pair of neighbours.
    bridge: Link | None = None
    #: The preset whose curves describe this device, or curves of its own from `ffcli calibrate`.
    curves: Annotated[str | Curves, PlainValidator(checked(_to_curves)), PlainSerializer(_dump_curves)]
    constants: Constants = Field(default_factory=Constants)

    @property
    def resolved_curves(self) -> Curves:
        """The curves themselves, where `curves` may only name them."""
        return preset_curves(self.curves) if isinstance(self.curves, str) else self.curves

    @property
    def domain_size(self) -> int:
        """How many consecutive devices share the fast links: a node, or this job's share of a rack.

        A job takes equal shares of as few racks as it can, so 256 devices are four racks of 64.
        """
        limit = self.link_domain or self.devices_per_node
        if self.devices <= limit:
            return self.devices
        if limit > self.devices_per_node:
            for size in range(limit, limit // 2, -1):
                if self.devices % size == 0 and size % self.devices_per_node == 0:
                    return size
        return limit


def find_preset(text: str) -> str:
    """The preset that `text` names, as in `H100`, `h100-80gb` or `NVIDIA A100-SXM4-40GB`."""
    if name := match_preset(text):
        return name
    raise unknown("machine", text, PRESETS, hint="give PRESET:COUNT (see `ffcli list-machines`) or a JSON file")


def match_preset(text: str) -> str | None:
    """The same, or None where `text` names no preset."""
    words = re.sub(r"nvidia|amd|geforce|instinct|blackwell|workstation|edition|[dh]gx|sxm\d?|hbm\de?", "", text.lower())
    stated_memory = re.search(r"[-_ ](\d{2,3}) ?(gi?b?)?(?=$|[-_ ])", words)
    names = {name.replace("-", ""): name for name in PRESETS} | SPELLINGS
    if name := names.get(re.sub(r"[-_ ]", "", words)):
        return name
    if stated_memory is None:
        return None
    rest = re.sub(r"[-_ ]", "", words.replace(stated_memory[0], "", 1))
    gigabytes = int(stated_memory[1])
    name = names.get(f"{rest}{gigabytes}gb") or names.get(rest)
    # Makers quote a little more than the driver shows, but `h100-40gb` is no spelling of the H100.
    if name and 0.98 <= gigabytes * 1024 / PRESETS[name].memory_mib <= 1.1:
        return name
    return None


def split_preset(text: str) -> tuple[str, str | None]:
    """The preset and the count, if there is one, in `h100:8`, `8xH100`, `H100x8` or `h100`."""
    given, _, count = text.partition(":")
    if not count.strip():
        if before := re.fullmatch(r"\s*(\d+)\s*[x*\u00d7]\s*(.+)", given, re.IGNORECASE):
            count, given = before.groups()
        elif not match_preset(given) and (after := re.fullmatch(r"(.+)[x*\u00d7]\s*(\d+)\s*", given, re.IGNORECASE)):
            given, count = after.groups()
    return find_preset(given.strip()), count.strip() or None


def preset_machine(text: str) -> Machine:
    """The machine for `PRESET:COUNT` or `COUNTxPRESET`."""
    name, count = split_preset(text)
    if count is None:
        raise Error(f"{quote(text)} does not say how many devices there are", hint=f"write {name}:8")
    return read_machine({"preset": name, "devices": count})


def read_machine(document: Any) -> Machine:
    """A machine from its JSON, which may start from a `preset` and give only what differs."""
    if not isinstance(document, dict):
        raise Error(f"expected an object that describes a machine, found {quote(document, 40)}")
    fields = {key: value for key, value in document.items() if key not in ("format", "version")}
    known = ["preset", *Machine.model_fields]
    for key in fields:
        if key not in known:
            raise unknown("key", key, known)
    machine = _over_preset(fields) if "preset" in fields else _with_derived_keys(fields)
    if machine.domain_size > 1 and machine.intra_node is None:
        raise Error('key "intra_node" is missing', hint="several devices in a node need a link between them")
    if machine.devices > machine.domain_size and machine.inter_node is None:
        raise Error('key "inter_node" is missing', hint="several nodes need a link between them")
    return machine


def _over_preset(fields: dict[str, Any]) -> Machine:
    """A preset's keys, under those that the file gives. A link may be given in part."""
    preset = fields.pop("preset")
    if not isinstance(preset, str):
        raise Error(f'key "preset": expected a name such as "h100", found {quote(preset, 40)}')
    try:
        name, count = split_preset(preset)
    except Error as error:
        error.hint = "see `ffcli list-machines`"
        raise error.within('key "preset"') from None
    device = PRESETS[name]
    merged: dict[str, Any] = {
        "name": name,
        "devices_per_node": device.devices_per_node,
        "flops": device.flops,
        "memory_bytes": device.memory_mib << 20,
        "memory_bandwidth": device.memory_bandwidth,
        "intra_node": {"bandwidth": device.intra_node, "latency": _INTRA_NODE_LATENCY},
        "inter_node": {"bandwidth": device.inter_node, "latency": _INTER_NODE_LATENCY},
        "link_domain": device.link_domain,
        "full_mesh": device.full_mesh,
        "bridge": device.bridge and {"bandwidth": device.bridge, "latency": _INTRA_NODE_LATENCY},
        "curves": name,
    }
    if count is not None:
        merged["devices"] = count
    for key, value in fields.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merged[key] | value
        else:
            merged[key] = value
    stated = Machine.parse(_other_rates(name, device.flops) | merged)
    return Machine.parse(_other_rates(name, stated.flops) | merged)


def _with_derived_keys(fields: dict[str, Any]) -> Machine:
    """A machine that starts from no preset. Its curves and its other rates follow a device like it."""
    # A first reading finds what the file has wrong, and gives numbers to compare the presets with.
    single = {"devices_per_node": 1} if fields.get("devices") == 1 else {}
    stated = Machine.parse(single | {"curves": "a100", "flops_8bit": None, "flops_32bit": 1} | fields)
    if "curves" in fields:
        like = stated.curves if isinstance(stated.curves, str) else _nearest_preset(stated)
    elif named := match_preset(stated.name):
        like = named
    else:
        like = _nearest_preset(stated)
        if None in vars(stated.constants).values():
            warnings.warn(
                f"machine {quote(stated.name)} names no device, so it borrows the curves of {like}, whose figures are "
                'nearest; to choose, give "preset" or "curves", or run `ffcli calibrate`',
                Notice,
                stacklevel=1,
            )
    return Machine.parse(single | {"curves": like} | _other_rates(like, stated.flops) | fields)


def _other_rates(preset: str, flops: float) -> dict[str, float | None]:
    """The 8-bit and 32-bit rates of a device like a preset, in proportion to its 16-bit `flops`."""
    device = PRESETS[preset]
    scale = flops / device.flops
    return {
        "flops_8bit": device.flops_8bit and min(device.flops_8bit * scale, 1e30),
        "flops_32bit": max(device.flops_32bit * scale, 1),
    }


def _nearest_preset(machine: Machine) -> str:
    """The measured device whose arithmetic and memory are most like this one's."""

    def distance(name: str) -> float:
        device = PRESETS[name]
        arithmetic = math.log(machine.flops / device.flops)
        return math.hypot(arithmetic, math.log(machine.memory_bandwidth / device.memory_bandwidth))

    return min((name for name, device in PRESETS.items() if device.kernels_from == name), key=distance)
