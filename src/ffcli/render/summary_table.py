"""A summary for the terminal: exact totals, then rounded rows."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

from rich.console import Console, ConsoleOptions, Group, RenderableType

from ffcli.analysis.breakdown import By, Row
from ffcli.analysis.summary import Amount, Peak, Summary
from ffcli.ir.dim import Expr
from ffcli.render.abbreviations import Abbreviations
from ffcli.render.amounts import Unit, column, rounded
from ffcli.render.terminal import Columns, Facts, paragraph
from ffcli.units import spell_count

_BYTES = partial(spell_count, unit="B")
#: Each column's measure, and how its numbers are written.
_MEASURES: dict[str, tuple[str, Unit]] = {
    "parameters": ("parameters", spell_count),
    "frozen": ("frozen_parameters", spell_count),
    "MACs": ("macs", spell_count),
    "weights": ("weight_bytes", _BYTES),
    "activations": ("activation_bytes", _BYTES),
}
_HEADER_WIDTH = 20
#: A total whose formula is longer than this is rounded, as the rows are.
_MAX_FORMULA = 160
#: The most formulas that are listed for a peak that depends on the sizes.
_MAX_PEAKS = 3


def summary_table(summary: Summary, by: By, rows: Sequence[Row]) -> RenderableType:
    names = Abbreviations(summary.graph.symbols)
    parts: list[RenderableType] = [
        paragraph(summary.graph.name, "bold"),
        Facts([*_totals(summary, names), *_peak(summary.peak, names)]),
    ]
    if rows:
        parts += ["", _Rows(rows, by, names)]
    parts.append(names)
    if notes := list(_notes(summary, rows)):
        parts += ["", *(paragraph(note, "dim") for note in notes)]
    if summary.gaps:
        gaps = [(gap.node.name, gap.measure, gap.cause) for gap in summary.gaps]
        parts += ["", Columns(("uncounted", "measure", "cause"), gaps, styles=("yellow",))]
    return Group(*parts)


@dataclass(frozen=True)
class _Rows:
    """One table; or, where that is wider than the window, one for what is stored and one for what is computed."""

    rows: Sequence[Row]
    by: By
    names: Abbreviations

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        whole = self._table(*_MEASURES)
        if whole.fits(options.max_width):
            yield whole
        else:
            yield Group(self._table("parameters", "frozen", "weights"), "", self._table("MACs", "activations"))

    def _table(self, *titles: str) -> Columns:
        measures = [_MEASURES[title] for title in titles]
        made = (column([getattr(row.counts, name) for row in self.rows], unit, self.names) for name, unit in measures)
        shared, columns = zip(*made, strict=True)
        divisors = [("", "", *line) for line in zip_longest(*map(_divisor, shared), fillvalue="")]
        cells = [
            (_name(row), _kind(row, self.by), *line)
            for row, *line in zip(self.rows, *columns, strict=True)
            if any(line)
        ]
        headers = (self.by.value, {By.SCOPE: "", By.NODE: "op", By.OP: "nodes"}[self.by], *titles)
        return Columns(headers, [*divisors, *cells], right=(*titles, "nodes"), styles=("", "cyan"))


def _divisor(factors: Sequence[str]) -> list[str]:
    """The lines under a header, such as "per batch*seq"."""
    lines = textwrap.wrap(" *".join(factors), _HEADER_WIDTH - len("per "), break_long_words=False)
    return ["per " * (index == 0) + line.replace(" ", "") for index, line in enumerate(lines)]


def _totals(summary: Summary, names: Abbreviations) -> Iterator[tuple[str, str]]:
    total = summary.total
    yield "parameters", _exact(total.parameters, spell_count, names)
    if total.active_parameters != total.parameters:
        yield "  active", _exact(total.active_parameters, spell_count, names)
    if total.frozen_parameters != Amount():
        yield "  trainable", _exact(total.trainable_parameters, spell_count, names)
        yield "  frozen", _exact(total.frozen_parameters, spell_count, names)
    if summary.macs_range:
        least, most = (_exact(Amount(bound), spell_count, names) for bound in summary.macs_range)
        yield "MACs", f"{least} to {most}, by the branch taken"
    else:
        yield "MACs", _exact(total.macs, spell_count, names)
    yield "weight bytes", _exact(total.weight_bytes, _BYTES, names)
    if total.frozen_weight_bytes != Amount():
        yield "  trainable", _exact(total.trainable_weight_bytes, _BYTES, names)
        yield "  frozen", _exact(total.frozen_weight_bytes, _BYTES, names)
    yield "activation bytes", _exact(total.activation_bytes, _BYTES, names)


def _peak(peak: Peak, names: Abbreviations) -> Iterator[tuple[str, str]]:
    places = [f"{_exact(Amount(size), _BYTES, names)} at {node.name}" for node, size in peak.moments]
    if not peak.complete:
        yield "  peak", f"unknown, at least {places[0]}" if places else "unknown"
    elif len(places) > _MAX_PEAKS:
        yield "  peak", f"at least {places[0]}; the sizes decide among {len(places)} nodes"
    else:
        yield from zip(["  peak", *["  or, if larger"] * _MAX_PEAKS], places, strict=False)


def _notes(summary: Summary, rows: Sequence[Row]) -> Iterator[str]:
    if any(row.repeats for row in rows):
        yield "xN marks N equal blocks; that row and those inside it count one of them."
    if summary.macs_range:
        yield "--value NAME=JSON gives an input its value, which may decide a branch."
    formulas = [amount.known for amount in summary.total if isinstance(amount.known, Expr)]
    if free := sorted({name for formula in formulas for name in formula.symbols}):
        yield f"Formulas in rows are rounded. For numbers, add {' '.join(f'--dim {name}=N' for name in free[:4])}"


def _name(row: Row) -> str:
    return "  " * row.level + (row.label or row.name) + (f"..{row.repeats[-1]}" if row.repeats else "")


def _kind(row: Row, by: By) -> str:
    if by is By.SCOPE:
        return f"x{len(row.repeats) + 1}" if row.repeats else ""
    return row.op or str(row.nodes)


def _exact(amount: Amount, unit: Unit, names: Abbreviations) -> str:
    known = amount.known
    if not isinstance(known, Expr):
        text = f"{known:,}" + f" ({unit(known)})" * (known >= 1000)
    elif len(text := names.text(known)) > _MAX_FORMULA:
        text = f"{rounded(Amount(known), unit, names)} (whole in the JSON)"
    return text if amount.complete else "unknown" + f", at least {text}" * (known != 0)
