"""The tables of `verify --backend torch`: the numbers, then the collectives."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Group, RenderableType

from ffcli.ir.graph import mesh_size
from ffcli.render.terminal import Columns, paragraph
from ffcli.run.compare import Comparison
from ffcli.run.pytorch.traffic import Traffic
from ffcli.run.pytorch.verdict import TorchVerdict

_COUNTS = ("priced calls", "ran", "priced bytes", "ran at 16 bits", "sent")


def torch_table(verdict: TorchVerdict) -> RenderableType:
    groups = (("output", verdict.outputs), ("weight gradient", verdict.gradients))
    checks = [_check(noun, found) for noun, found in groups if found]
    parts: list[RenderableType] = [
        Columns(("checked", "against", "error", "tolerance", "result"), checks, right=("error", "tolerance"))
    ]
    if verdict.traffic:
        skipped = int(not any(row.pipeline for row in verdict.traffic))
        heads = ("pipeline", "axis", "collective", *_COUNTS, "result")[skipped:]
        parts += ["", Columns(heads, [_traffic(row)[skipped:] for row in verdict.traffic], right=_COUNTS)]
        parts.append(
            paragraph("For one device in one step. The plan prices 16-bit floats; this run sent float64.", "dim")
        )
    count = mesh_size(verdict.graph.mesh)
    values = ", ".join(f"{name}={size}" for name, size in (*verdict.dims.items(), ("seed", verdict.seed)))
    setting = f"{count} process{'es' * (count > 1)} over {verdict.transport}, with {values}"
    return Group(*parts, *map(paragraph, verdict.notes), "", paragraph(setting))


def _check(noun: str, found: Sequence[Comparison]) -> tuple[str, ...]:
    wrong = [comparison for comparison in found if comparison.difference]
    worst = wrong[0] if wrong else max(found, key=lambda comparison: comparison.error or 0)
    error = "" if worst.error is None else f"{worst.error:.2g}"
    result = f"{len(wrong):,} differ{'s' * (len(wrong) == 1)}" if wrong else "ok"
    return f"{len(found):,} {noun}{'s' * (len(found) > 1)}", "one process", error, f"{worst.tolerance:.2g}", result


def _traffic(row: Traffic) -> tuple[str, ...]:
    calls, size = row.priced or (None, None)
    counts = ("" if n is None else f"{n:,}" for n in (calls, row.ran.calls, size, row.ran.bytes, row.sent_bytes))
    result = "not priced" if row.priced is None else "ok" if row.agrees else "differs"
    return str(row.pipeline), row.axis, row.kind, *counts, result
