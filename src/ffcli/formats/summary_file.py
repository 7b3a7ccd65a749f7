"""A summary as JSON, and as the same values in Python."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ffcli.analysis.breakdown import By, Row, breakdown
from ffcli.analysis.summary import Counts, Summary, summarize
from ffcli.errors import unknown
from ffcli.formats.json_layout import layout_json
from ffcli.ir.fields import plain
from ffcli.ir.graph import Graph

#: An integer, a formula where symbols are unbound, or None where it is unknown.
Total: TypeAlias = int | str | None


@dataclass(frozen=True)
class Report:
    """The keys of `summary`'s JSON, as attributes or by subscript."""

    name: str
    parameters: Total
    active_parameters: Total
    trainable_parameters: Total
    frozen_parameters: Total
    macs: Total
    macs_range: list[Total] | None
    weight_bytes: Total
    trainable_weight_bytes: Total
    frozen_weight_bytes: Total
    activation_bytes: Total
    peak_activation_bytes: Total
    peak_activation_node: str | None
    uncounted: list[str]
    causes: list[dict[str, str]]
    by: str
    rows: list[dict[str, Any]] = field(repr=False)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


def summary(model: Graph, *, by: str = "scope", fold: bool = True) -> Report:
    """Count a model's parameters, multiply-accumulates and bytes. A row is a `scope`, a `node` or an `op`."""
    if by not in list(By):
        raise unknown("kind of row", by, [kind.value for kind in By])
    counted = summarize(model)
    return _report(counted, By(by), breakdown(counted, By(by), fold=fold))


def summary_json(counted: Summary, by: By, rows: Sequence[Row]) -> str:
    return layout_json(vars(_report(counted, by, rows)))


def _report(counted: Summary, by: By, rows: Sequence[Row]) -> Report:
    peak = counted.peak
    return Report(
        name=counted.graph.name,
        **_measures(counted.total),
        macs_range=plain(counted.macs_range),
        peak_activation_bytes=peak.value,
        peak_activation_node=peak.node.name if peak.node else None,
        uncounted=list(dict.fromkeys(gap.node.name for gap in counted.gaps)),
        causes=[{"node": gap.node.name, "measure": gap.measure, "cause": gap.cause} for gap in counted.gaps],
        by=by.value,
        rows=[_row(row, by) for row in rows],
    )


def _measures(counts: Counts) -> dict[str, Any]:
    return {measure: plain(amount.value) for measure, amount in counts._asdict().items()}


def _row(row: Row, by: By) -> dict[str, Any]:
    own: dict[By, dict[str, Any]] = {
        By.SCOPE: {"op": row.op, "level": row.level, "repeats": row.repeats},
        By.NODE: {"op": row.op},
        By.OP: {"nodes": row.nodes},
    }
    return {"name": row.name, **own[by], **_measures(row.counts)}
