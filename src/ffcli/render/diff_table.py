"""The difference of two models for the terminal: totals, then a row for each change, with repeats on one row."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType

from ffcli.analysis.breakdown import operator_name
from ffcli.analysis.difference import Change, Difference
from ffcli.analysis.scopes import scope_tree, stem
from ffcli.analysis.stored import in_reading_order
from ffcli.analysis.summary import Amount, Counts, Summary, add_up, summarize
from ffcli.ir.dim import Expr
from ffcli.ir.graph import Node
from ffcli.render.abbreviations import Abbreviations
from ffcli.render.amounts import column, rounded
from ffcli.render.terminal import Columns, Facts, Heading, paragraph
from ffcli.text import counted, listing
from ffcli.units import spell_count

_HEADERS = ("node", "op", "times", "parameters", "MACs")
_STYLES = ("", "cyan", "yellow", "green", "green")
_MAX_VALUE = 60


class _Entry(NamedTuple):
    """A node that differs, or a scope that only one model has."""

    mark: str
    name: str
    kind: str
    changes: tuple[Change, ...]
    old: Counts
    new: Counts


def diff_table(found: Difference, *, fold: bool = True) -> RenderableType:
    """With `fold`, nodes whose names differ only in numbers, and that have changed alike, share a row."""
    if not found:
        but = f", but for the names of {counted(len(found.renamed), 'node')}" * bool(found.renamed)
        return paragraph(f"The models are the same{but}. `ffcli verify --against` compares their numbers.")
    old, new, nothing = summarize(found.old), summarize(found.new), add_up([])
    entries = [_Entry("-", name, kind, (), counts, nothing) for name, kind, counts in _parts(old, found.removed, fold)]
    entries += [_Entry("+", name, kind, (), nothing, counts) for name, kind, counts in _parts(new, found.added, fold)]
    for before, after, changes in found.changed:
        entries.append(_Entry("~", after.name, operator_name(after.op), changes, old.of([before]), new.of([after])))
    groups: dict[Hashable, list[_Entry]] = {}
    for number, entry in enumerate(entries):
        groups.setdefault(_likeness(entry) if fold else number, []).append(entry)

    names = Abbreviations((*found.old.symbols, *found.new.symbols))
    counts = {"removed": found.removed, "added": found.added, "changed": found.changed, "renamed": found.renamed}
    summary = ", ".join(f"{len(nodes):,} {word}" for word, nodes in counts.items() if nodes)
    facts = [
        ("nodes", f"{len(found.old.nodes):,} -> {len(found.new.nodes):,}: {summary}"),
        ("parameters", _totals(old.total.parameters, new.total.parameters, names)),
        ("MACs", _totals(old.total.macs, new.total.macs, names)),
    ]
    table = Columns(_HEADERS, list(_rows(list(groups.values()), names)), right=_HEADERS[2:], styles=_STYLES)
    legend = "- is only in the first model, + only in the second, and ~ in both. Amounts are the increase for each one."
    return Group(Facts(facts), "", table, "", paragraph(legend, "dim"), names)


def _parts(summary: Summary, nodes: Sequence[Node], fold: bool) -> Iterator[tuple[str, str, Counts]]:
    """The name, kind and counts of each of the nodes, or with `fold` of each scope that has no others."""
    names = {node.name for node in nodes}
    pending = scope_tree(in_reading_order(summary.graph)).members[::-1] if names else []
    while pending:
        member = pending.pop()
        if isinstance(member, Node):
            if member.name in names:
                yield member.name, operator_name(member.op), summary.of([member])
        elif fold and len(inside := list(member.nodes())) > 1 and all(node.name in names for node in inside):
            yield ".".join(member.path), counted(len(inside), "node"), summary.of(inside)
        else:
            pending += member.members[::-1]


def _likeness(entry: _Entry) -> Hashable:
    changes = tuple(stem(str(change)) if change.what == "inputs" else str(change) for change in entry.changes)
    return entry.mark, re.sub(r"\d+", "0", entry.name), entry.kind, changes, entry.old, entry.new


def _rows(groups: Sequence[Sequence[_Entry]], names: Abbreviations) -> Iterator[Sequence[str] | Heading]:
    firsts = [group[0] for group in groups]
    columns = [
        column([_increase(entry.old.parameters, entry.new.parameters) for entry in firsts], spell_count, names),
        column([_increase(entry.old.macs, entry.new.macs) for entry in firsts], spell_count, names),
    ]
    (per_parameters, parameters), (per_macs, macs) = columns
    if per_parameters or per_macs:
        yield "", "", "", *("per " * bool(per) + "*".join(per) for per in (per_parameters, per_macs))
    for entry, group, *amounts in zip(firsts, groups, parameters, macs, strict=True):
        label = f"{entry.mark} {_label([other.name for other in group])}"
        yield label, entry.kind, f"x{len(group)}" * (len(group) > 1), *map(_signed, amounts)
        if texts := [_spell(change, names) for change in entry.changes if change.what != "macs"]:
            yield Heading("    " + "; ".join(texts), "magenta")


def _label(names: Sequence[str]) -> str:
    """`layers.{0..31}.up` for names that differ only in numbers, with `*` for numbers that have gaps."""
    parts = []
    for words in zip(*(re.split(r"(\d+)", name) for name in names), strict=True):
        numbers = sorted({int(word) for word in words if word.isdecimal() and len(word) < 10})
        if len(set(words)) == 1:
            parts.append(words[0])
        elif numbers and numbers[-1] - numbers[0] < len(numbers):
            parts.append(f"{{{numbers[0]}..{numbers[-1]}}}")
        else:
            parts.append("*")
    return "".join(parts)


def _spell(change: Change, names: Abbreviations) -> str:
    what, old, new = change
    if what == "output":
        return "other results are outputs" if old == new else "now an output" if new else "no longer an output"
    if what == "inputs" and old == new:
        return f"reads {listing(filter(None, new), 4)} as before, but from another node"
    if what == "inputs":  # those that have kept their names and places are no news
        same = [a for a, b in zip(old, new, strict=False) if a == b]
        before, after = ([name or "-" for name in side if name not in same] for side in (old, new))
        return f"reads {listing(before, 4) or 'none'} -> {listing(after, 4) or 'none'}"
    texts = ["none" if x is None else x if isinstance(x, str) else json.dumps(x).replace('"', "") for x in (old, new)]
    texts = [text if len(text) <= _MAX_VALUE else f"{text[:_MAX_VALUE]}..." for text in map(names.text, texts)]
    return " -> ".join(texts) if what == "shape" else f"{what} {' -> '.join(texts)}"


def _totals(old: Amount, new: Amount, names: Abbreviations) -> str:
    def spell(amount: Amount) -> str:
        plain = amount.complete and not isinstance(amount.known, Expr)
        return f"{amount.known:,}" if plain else rounded(amount, spell_count, names) or "0"

    if old == new:
        return spell(old) + ", in both"
    return f"{spell(old)} -> {spell(new)} ({_signed(rounded(_increase(old, new), spell_count, names))})"


def _increase(old: Amount, new: Amount) -> Amount:
    return Amount(new.known - old.known) if old.complete and new.complete else Amount(0, complete=False)


def _signed(text: str) -> str:
    return re.sub(r"^(~?)(?=\d)", r"\1+", text)
