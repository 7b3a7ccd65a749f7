"""What `verify` found, for the terminal: the numbers, and on PyTorch the collectives too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from ffcli.ir.graph import mesh_size
from ffcli.render.terminal import Columns, Facts, paragraph
from ffcli.run.compare import Comparison, worst
from ffcli.run.verify import Verdict
from ffcli.text import counted

if TYPE_CHECKING:
    from ffcli.run.pytorch.verification.verdict import TorchVerdict, Traffic

_COUNTS = ("priced calls", "ran", "priced bytes", "ran as priced", "sent")


def numpy_table(verdict: Verdict) -> RenderableType:
    checks = [(f"output {found.tensor}", "the reference", found) for found in verdict.outputs]
    if verdict.pieces:
        found = worst(verdict.pieces)
        what = found.tensor if found.difference else counted(len(verdict.pieces), "tensor")
        checks.insert(0, (f"{what} in pieces", "the whole run", found))
    if verdict.microbatch:
        checks.append(("a microbatch", "the whole batch", verdict.microbatch))
    rows = [(what, other, *_figures(found), "differs" if found.difference else "ok") for what, other, found in checks]
    nothing = "The model runs, and its shapes hold. It has no tensor in pieces; --against compares it with another."
    runs = "; ".join(dict.fromkeys(filter(None, map(str, verdict.runs))))
    facts = [("runs", f"{len(verdict.runs)} with seed={verdict.seed}" + f": {runs}" * bool(runs))]
    for label, origins in zip(("weights", "reference's"), verdict.origins, strict=False):
        places = zip(origins, ("its own", "from the other model", "drawn from the seed"), strict=True)
        facts.append((label, ", ".join(f"{count:,} {place}" for count, place in places if count)))
    return Group(_checks(rows) if rows else paragraph(nothing), "", Facts(facts), *map(paragraph, verdict.notes))


def torch_table(verdict: TorchVerdict) -> RenderableType:
    groups = (("output", verdict.outputs), ("weight gradient", verdict.gradients))
    checks = [_check(noun, found) for noun, found in groups if found]
    parts: list[RenderableType] = [_checks(checks)]
    if verdict.traffic:
        skipped = int(not any(row.pipeline for row in verdict.traffic))
        heads = ("pipeline", "axis", "collective", *_COUNTS, "result")[skipped:]
        parts += ["", Columns(heads, [_traffic(row)[skipped:] for row in verdict.traffic], right=_COUNTS)]
        counting = "What ran is counted in the types that were priced; this run sent float64."
        parts.append(paragraph(f"For one device in one step. {counting}", "dim"))
    count = mesh_size(verdict.graph.mesh)
    setting = f"{counted(count, 'process')} over {verdict.transport}, with {_values(verdict)}"
    return Group(*parts, *map(paragraph, verdict.notes), "", paragraph(setting))


def _checks(rows: Sequence[Sequence[str]]) -> Columns:
    return Columns(("checked", "against", "error", "tolerance", "result"), rows, right=("error", "tolerance"))


def _figures(found: Comparison) -> tuple[str, str]:
    return "" if found.error is None else f"{found.error:.2g}", f"{found.tolerance:.2g}"


def _values(verdict: TorchVerdict) -> str:
    return ", ".join(f"{name}={size}" for name, size in (*verdict.dims.items(), ("seed", verdict.seed)))


def _check(noun: str, found: Sequence[Comparison]) -> tuple[str, ...]:
    wrong = [comparison for comparison in found if comparison.difference]
    result = f"{len(wrong):,} differ{'s' * (len(wrong) == 1)}" if wrong else "ok"
    return counted(len(found), noun), "one process", *_figures(wrong[0] if wrong else worst(found)), result


def _traffic(row: Traffic) -> tuple[str, ...]:
    calls, size = row.priced or (None, None)
    counts = ("" if n is None else f"{n:,}" for n in (calls, row.ran.calls, size, row.ran.bytes, row.sent_bytes))
    result = "not priced" if row.priced is None else "ok" if row.agrees else "differs"
    return str(row.pipeline), row.axis, row.kind, *counts, result
