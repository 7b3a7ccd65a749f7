"""The JSON that `diff` prints."""

from __future__ import annotations

from typing import Any

from ffcli.analysis.difference import Difference, difference
from ffcli.analysis.summary import summarize
from ffcli.ir.dim import Expr
from ffcli.ir.graph import Graph


def diff(old: Graph, new: Graph) -> dict[str, Any]:
    """What `ffcli diff` prints, as a dictionary: node names under `added`, `removed` and `changed`, and the details."""
    return diff_document(difference(old, new))


def diff_document(found: Difference) -> dict[str, Any]:
    """A difference as JSON holds it. A changed node goes by its new name."""
    document: dict[str, Any] = {
        "added": [node.name for node in found.added],
        "removed": [node.name for node in found.removed],
        "changed": [pair.new.name for pair in found.changed],
        "changes": [{"node": pair.new.name, **change._asdict()} for pair in found.changed for change in pair.changes],
        "renamed": dict(found.renamed),
    }
    totals = {"old": summarize(found.old).total, "new": summarize(found.new).total}
    for measure in ("parameters", "macs"):
        values = {side: getattr(total, measure).value for side, total in totals.items()}
        document[measure] = {side: str(value) if isinstance(value, Expr) else value for side, value in values.items()}
    return document
