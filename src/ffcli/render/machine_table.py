"""Machines as tables."""

from __future__ import annotations

from rich.console import Group, RenderableType

from ffcli.costs.devices import PRESETS, Device
from ffcli.render.terminal import Columns, Facts, paragraph
from ffcli.units import spell_bytes


def presets_table() -> RenderableType:
    """The presets, with a mark on each figure that is assumed and on each curve that is borrowed."""
    headers = ("preset", "16-bit", "8-bit", "memory", "HBM", "link", "joins", "network", "kernels", "collectives")
    rows = [_preset_row(name, device) for name, device in PRESETS.items()]
    notes = [
        ("16-bit, 8-bit", "peak dense TFLOP/s"),
        (
            "HBM, link, network",
            "GB/s of memory, of the fast link and between nodes; for links, per device and each way",
        ),
        ("joins", "the devices on the fast link. The H100 NVL also has a 300 GB/s bridge in each pair."),
        ("kernels, collectives", "whether the curves were measured on this device, or borrowed from the one named"),
        ("*", "assumed, for want of a source"),
    ]
    usage = "Write h100:64 or 64xH100 for 64 devices. `--format json` has every figure and its source."
    return Group(Columns(headers, rows, right=headers[1:8]), "", Facts(notes), "", paragraph(usage, "dim"))


def _preset_row(name: str, device: Device) -> list[str]:
    def marked(key: str, text: str) -> str:
        return text + ("*" if key in device.assumed else " ")

    def gigabytes(rate: float) -> str:
        return f"{rate / 1e9:,.{0 if rate >= 20e9 else 1}f}"

    return [
        name,
        marked("flops", f"{device.flops / 1e12:,.0f}"),
        marked("flops_8bit", f"{device.flops_8bit / 1e12:,.0f}" if device.flops_8bit else "-"),
        marked("memory_bytes", spell_bytes(device.memory_mib << 20)),
        marked("memory_bandwidth", gigabytes(device.memory_bandwidth)),
        marked("intra_node", gigabytes(device.intra_node)),
        marked("devices_per_node", str(device.link_domain or device.devices_per_node)),
        marked("inter_node", gigabytes(device.inter_node)),
        *("measured" if lender == name else f"{lender}'s" for lender in (device.kernels_from, device.collectives_from)),
    ]
