"""A summary for the terminal: exact totals, then rounded rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import reduce

from rich.console import Group, RenderableType

from ffcli.analysis.breakdown import By, Row
from ffcli.analysis.summary import Amount, Counts, Summary
from ffcli.ir.dim import Atom, Expr, Monomial, common_factor, terms
from ffcli.render.terminal import Columns, Facts, paragraph

#: A longer formula is left to the totals and the JSON.
_FORMULA_WIDTH = 36


def summary_table(summary: Summary, by: By, rows: Sequence[Row]) -> RenderableType:
    parts: list[RenderableType] = [paragraph(summary.graph.name, "bold"), Facts(list(_totals(summary.total)))]
    if rows:
        parts += ["", _rows(rows, by)]
    if notes := list(_notes(summary, rows)):
        parts += ["", *(paragraph(note, "dim") for note in notes)]
    if summary.gaps:
        gaps = [(gap.node.name, gap.measure, gap.cause) for gap in summary.gaps]
        parts += ["", Columns(("uncounted", "measure", "cause"), gaps, styles=("yellow",))]
    return Group(*parts)


def _rows(rows: Sequence[Row], by: By) -> Columns:
    columns = [_column([getattr(row.counts, name) for row in rows], unit) for name, unit in _MEASURES.values()]
    cells = list(zip(["", *map(_name, rows)], ["", *(_kind(row, by) for row in rows)], *columns, strict=True))
    headers = (by.value, {By.SCOPE: "", By.NODE: "op", By.OP: "nodes"}[by], *_MEASURES)
    return Columns(headers, [row for row in cells if any(row)], right=(*_MEASURES, "nodes"), styles=("", "cyan"))


def _totals(total: Counts) -> Iterator[tuple[str, str]]:
    yield "parameters", _exact(total.parameters, _count)
    if total.frozen_parameters != Amount():
        yield "  trainable", _exact(total.trainable_parameters, _count)
        yield "  frozen", _exact(total.frozen_parameters, _count)
    yield "MACs", _exact(total.macs, _count)
    yield "weight bytes", _exact(total.weight_bytes, _size)
    if total.frozen_weight_bytes != Amount():
        yield "  trainable", _exact(total.trainable_weight_bytes, _size)
        yield "  frozen", _exact(total.frozen_weight_bytes, _size)
    yield "activation bytes", _exact(total.activation_bytes, _size)


def _notes(summary: Summary, rows: Sequence[Row]) -> Iterator[str]:
    if any(row.repeats for row in rows):
        yield "xN marks N equal blocks; that row and those inside it count one of them."
    formulas = [amount.known for amount in summary.total if isinstance(amount.known, Expr)]
    if free := sorted({name for formula in formulas for name in formula.symbols}):
        yield f"For numbers in place of formulas, add {' '.join(f'--dim {name}=N' for name in free[:4])}"


def _name(row: Row) -> str:
    return "  " * row.level + (row.label or row.name) + (f"..{row.repeats[-1]}" if row.repeats else "")


def _kind(row: Row, by: By) -> str:
    if by is By.SCOPE:
        return f"x{len(row.repeats) + 1}" if row.repeats else ""
    return row.op or str(row.nodes)


def _column(amounts: Sequence[Amount], unit: Callable[[int], str]) -> list[str]:
    """The cells of one measure, after one that names the symbols taken out of them all, as in "per batch*seq"."""
    shared = reduce(common_factor, [amount.known for amount in amounts])
    per = terms(shared)[0][0] if shared != 0 else ()
    return [f"per {'*'.join(map(_factor, per))}" * bool(per), *(_rounded(amount, per, unit) for amount in amounts)]


def _exact(amount: Amount, unit: Callable[[int], str]) -> str:
    known = amount.known
    text = str(known) if isinstance(known, Expr) else f"{known:,}" + f" ({unit(known)})" * (known >= 1000)
    return text if amount.complete else "unknown" + f", at least {text}" * (known != 0)


def _rounded(amount: Amount, per: Monomial, unit: Callable[[int], str]) -> str:
    if amount.known == 0:
        return "" if amount.complete else "unknown"
    text = ""
    for monomial, coefficient in sorted(terms(amount.known), key=lambda term: (term[1] < 0, len(term[0]))):
        atoms = (Counter(monomial) - Counter(per)).elements()
        text += (" - " if coefficient < 0 else " + ") + "*".join([unit(abs(coefficient)), *map(_factor, atoms)])
    if len(text) > _FORMULA_WIDTH:
        text = "a formula"
    return ">= " * (not amount.complete) + text.removeprefix(" + ")


def _factor(atom: Atom) -> str:
    return f"({atom.text})" if atom.kind == "//" else atom.text


def _count(number: int) -> str:
    return _scaled(number, ("", "k", "M", "G", "T", "P", "E"))


def _size(number: int) -> str:
    return _scaled(number, ("B", "kB", "MB", "GB", "TB", "PB", "EB"))


def _scaled(number: int, units: Sequence[str]) -> str:
    """Three significant digits, in powers of 1,000."""
    rounded = Decimal(f"{Decimal(number):.2e}")
    power = rounded.adjusted() // 3
    if power >= len(units):
        return f"{rounded:.2e}{units[0]}"
    return f"{rounded.scaleb(-3 * power):f}{units[power]}" if number >= 1000 else f"{number}{units[0]}"


#: Each column's measure, and how its numbers are written.
_MEASURES = {
    "parameters": ("parameters", _count),
    "frozen": ("frozen_parameters", _count),
    "MACs": ("macs", _count),
    "weights": ("weight_bytes", _size),
    "activations": ("activation_bytes", _size),
}
