"""Machines: the makers' peak figures, and the constants that say how much of them software reaches."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

from pydantic import Field

from ffcli.errors import Error, unknown
from ffcli.ir.fields import Count, Probability, Record
from ffcli.text import quote

#: The version of the machine file.
VERSION = 1
MAX_DEVICES = 1 << 17

Rate = Annotated[float, Field(ge=1, le=1e30)]
Delay = Annotated[float, Field(ge=0, le=1e3)]
Fraction = Annotated[float, Field(ge=1e-3, le=1)]


class Link(Record):
    #: Bytes a second for each device, each way.
    bandwidth: Rate
    latency: Delay


class Constants(Record):
    """What the software achieves. The defaults are the A100's; docs/cost-model.md says how they were fitted."""

    #: The shares of `flops` that a matrix product reaches, and that flash attention does.
    matmul_efficiency: Fraction = 0.75
    attention_efficiency: Fraction = 0.32
    #: The shares of the memory's and of a link's bandwidth that are reached.
    memory_efficiency: Fraction = 0.61
    network_efficiency: Fraction = 0.84
    #: The share of the traffic that could run beside computation, and does.
    overlap: Probability = 0.35
    #: Seconds that each kernel takes, however small.
    kernel_latency: Delay = 5e-6


class Machine(Record):
    """Identical devices in identical nodes. Units are bytes and seconds."""

    name: str = "machine"
    devices: Annotated[Count, Field(le=MAX_DEVICES)]
    devices_per_node: Count
    #: Dense 16-bit operations a second.
    flops: Rate
    memory_bytes: Count
    memory_bandwidth: Rate
    intra_node: Link
    inter_node: Link
    constants: Constants = Field(default_factory=Constants)


class Preset(NamedTuple):
    device: str
    flops: float
    memory_bytes: int
    memory_bandwidth: float
    intra_node: float
    inter_node: float
    #: The preset whose published runs the constants were fitted on.
    fitted_on: str
    source: str


_GIB = 1 << 30

_PEAKS = "NVIDIA's peak figures"
_COMPILED = f"{_PEAKS}, as compiled at acecloud.ai/blog/nvidia-b200-vs-h200-h100-a100"
_NETWORK = "the link between nodes is taken to be the H100's"

_LISTED = f"{_PEAKS}, as listed at huggingface.co/RajBhope/gpu-runtime-predictor; the links are the 80 GB model's"
_BLACKWELL = f"{_COMPILED}, with FLOP/s from hmc-tech.com/gpus/nvidia-a100-sxm-vs-nvidia-b200; {_NETWORK}"
PRESETS = {
    "a100": Preset("A100 SXM 80 GB", 312e12, 80 * _GIB, 2039e9, 300e9, 25e9, "a100", _COMPILED),
    "a100-40gb": Preset("A100 SXM 40 GB", 312e12, 40 * _GIB, 1555e9, 300e9, 25e9, "a100", _LISTED),
    "h100": Preset("H100 SXM", 989e12, 80 * _GIB, 3350e9, 450e9, 50e9, "h100", _COMPILED),
    "h200": Preset("H200 SXM", 989e12, 141 * 10**9, 4800e9, 450e9, 50e9, "h100", f"{_COMPILED}; {_NETWORK}"),
    "b200": Preset("B200 (DGX)", 2250e12, 180 * 10**9, 8000e9, 900e9, 50e9, "h100", _BLACKWELL),
}
_FITTED: dict[str, dict[str, float]] = {
    "a100": {},
    "h100": {
        "matmul_efficiency": 0.6,
        "attention_efficiency": 0.17,
        "memory_efficiency": 0.73,
        "network_efficiency": 0.61,
        "overlap": 0.49,
    },
}
#: From docs/cost-model.md.
MEASURED_ERROR = (
    "On 71 published runs of GPT-style models that the constants were not fitted on, "
    "the step time is off by 4% on average and by 26% at worst."
)

_SPELLINGS = {"a100-80gb": "a100", "a100-80": "a100", "a100-40": "a100-40gb"}


def preset_machine(text: str) -> Machine:
    """The machine for `PRESET:COUNT`."""
    given, _, count = text.partition(":")
    name = given.strip().lower().replace("_", "-")
    name = _SPELLINGS.get(name, name)
    if name not in PRESETS:
        raise unknown("machine", given, PRESETS, hint="give PRESET:COUNT (see `ffcli list-machines`) or a JSON file")
    if not count.strip():
        raise Error(f"{quote(text)} does not say how many devices there are", hint=f"write {name}:8")
    preset = PRESETS[name]
    return read_machine(
        {
            "name": name,
            "devices": count,
            "devices_per_node": 8,
            "flops": preset.flops,
            "memory_bytes": preset.memory_bytes,
            "memory_bandwidth": preset.memory_bandwidth,
            "intra_node": {"bandwidth": preset.intra_node, "latency": 5e-6},
            "inter_node": {"bandwidth": preset.inter_node, "latency": 1e-5},
        }
    )


def read_machine(document: Any) -> Machine:
    """A machine from its JSON. Constants that it leaves out are those of the preset that it is named after."""
    if not isinstance(document, dict):
        raise Error(f"expected an object that describes a machine, found {quote(document, 40)}")
    fields = {key: value for key, value in document.items() if key not in ("format", "version")}
    preset, constants = PRESETS.get(str(fields.get("name")).strip().lower()), fields.get("constants", {})
    if preset and isinstance(constants, dict):
        fields["constants"] = _FITTED[preset.fitted_on] | constants
    return Machine.parse(fields)
