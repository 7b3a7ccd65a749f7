"""A summary as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ffcli.analysis.breakdown import By, Row
from ffcli.analysis.summary import Counts, Summary
from ffcli.formats.json_layout import layout_json
from ffcli.ir.fields import plain


def summary_json(summary: Summary, by: By, rows: Sequence[Row]) -> str:
    return layout_json(
        {
            "name": summary.graph.name,
            **_measures(summary.total),
            "uncounted": list(dict.fromkeys(gap.node.name for gap in summary.gaps)),
            "causes": [{"node": gap.node.name, "measure": gap.measure, "cause": gap.cause} for gap in summary.gaps],
            "by": by.value,
            "rows": [_row(row, by) for row in rows],
        }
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
