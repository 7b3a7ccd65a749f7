"""All that can be drawn of a model or a DAG, before anyone chooses how much of it to show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ffcli.ir.graph import Graph
from ffcli.render.picture.boxes import Box
from ffcli.render.picture.folding import folded
from ffcli.render.picture.nesting import by_composition, by_scope
from ffcli.render.picture.operators import dag_steps, graph_steps
from ffcli.render.picture.order import canonical
from ffcli.render.picture.steps import Step
from ffcli.sp import Dag, Decomposition


@dataclass(frozen=True)
class Outline:
    subject: Graph | Dag
    steps: Sequence[Step]
    root: Box
    #: Given if the boxes are its compositions and not the scopes.
    decomposition: Decomposition | None = None

    @property
    def graph(self) -> Graph | None:
        return self.subject if isinstance(self.subject, Graph) else None


def outline_of(
    subject: Graph | Dag, *, absorb: bool = True, fold: bool = True, decomposition: Decomposition | None = None
) -> Outline:
    """Without `absorb` every node is a step, and without `fold` there are no repeats and no sections."""
    witness = frozenset(map(str, decomposition.witness or ())) if decomposition else frozenset()
    if isinstance(subject, Dag):
        steps = dag_steps(subject, witness)
    else:
        steps = graph_steps(subject, expand=not absorb, apart=witness)
    if decomposition:
        steps, root = by_composition(steps, decomposition.tree)
    else:
        steps, root = by_scope(canonical(steps) if fold else steps)
    return Outline(subject, steps, folded(steps, root) if fold else root, decomposition)
