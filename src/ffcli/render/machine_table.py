"""Machines as tables."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from ffcli.costs.devices import PRESETS, Device
from ffcli.render.terminal import Columns, Facts, paragraph
from ffcli.step.choices import Choices
from ffcli.units import spell_bytes, spell_count, spell_seconds

if TYPE_CHECKING:
    from ffcli.search.comparison import Row, TrainingRun
    from ffcli.step.workload import Workload

_GIB = 1 << 30


def comparison_table(model: str, workload: Workload, run: TrainingRun | None, rows: Sequence[Row]) -> RenderableType:
    """A row of figures for each machine, and then its plan. Columns that no row has a figure for are left out."""
    title = f"{model}: {workload}"
    if run:
        title += f"; {spell_count(run.amount).replace('G', 'B')} {run.unit}"
    by_tokens = any(row.throughput and row.throughput["tokens_per_second"] for row in rows)
    unit = "tokens" if by_tokens else "samples"
    headers = ("machine", "devices", "GiB", "step", f"{unit}/s", "MFU", "days", "cost", "cost/hour")
    table = Columns(headers, [_comparison_row(row, unit) for row in rows], right=headers[1:])
    note = "Estimates. GiB is the fullest device's tensors and reserve, over its memory."
    if run:
        note += " Days count only training steps: no start-up, checkpoints, evaluation or failures."
    return Group(
        paragraph(title, "bold"), "", table, "", Facts(list(map(_plan_line, rows))), "", paragraph(note, "dim")
    )


def _comparison_row(row: Row, unit: str) -> list[str]:
    cells = [row.machine, f"{row.devices:,}" if row.devices else "-", ""]
    if row.peak_bytes is not None:
        needed = row.peak_bytes + (row.reserve_bytes or 0)
        cells[-1] = f"{needed / _GIB:,.1f}/{row.memory_bytes / _GIB:,.1f}"
    if not (row.fits and row.throughput and row.step_seconds):
        return [*cells, "does not fit", *[""] * 5]
    speed = [spell_seconds(row.step_seconds), spell_count(row.throughput[f"{unit}_per_second"] or 0)]
    totals = [_figure(row.days), _figure(row.cost), _figure(row.cost_per_hour) if row.days is None else ""]
    return [*cells, *speed, f"{row.throughput['mfu']:.0%}", *totals]


def _plan_line(row: Row) -> tuple[str, str]:
    label = f"{row.machine}:{row.devices}" if row.devices else row.machine
    if row.choices is None:
        return label, row.obstacle or ""
    return label, str(Choices(**row.choices)) + ("" if row.fits else " (the least memory)")


def _figure(value: float | None) -> str:
    """Three significant digits, which is more than an estimate has, and no exponent."""
    return "" if value is None else f"{Decimal(f'{value:.3g}'):,f}"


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
