"""All that can be drawn of a model or a DAG, before anyone chooses how much of it to show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from ffcli.analysis.structure import has_work
from ffcli.ir.graph import Graph, mesh_size
from ffcli.render.picture.folding.boxes import Box, Item, is_a, span
from ffcli.render.picture.folding.edges import Edge, folded_edges
from ffcli.render.picture.folding.nesting import nest_by_composition, nest_by_scope
from ffcli.render.picture.folding.scopes import mend_scopes, without_wrappers
from ffcli.render.picture.leaves.layers import Layers
from ffcli.render.picture.leaves.leaf import Leaf, dag_leaves
from ffcli.render.picture.leaves.wording import graph_leaves
from ffcli.render.picture.measures import Measures
from ffcli.sp import Comparison, Dag, Decomposition
from ffcli.text import counted
from ffcli.units import spell_count

#: In a count of layers, a reshape or an add is this much of one.
_WEIGHT_OF_GLUE = 0.2


@dataclass(frozen=True)
class Outline:
    """A model's leaves, and the boxes over them."""

    subject: Graph | Dag
    leaves: Sequence[Leaf]
    root: Box
    #: None for a plain DAG.
    measures: Measures | None = None
    #: Given if the boxes are its compositions and not the scopes.
    decomposition: Decomposition | None = None

    @property
    def graph(self) -> Graph | None:
        """The model, unless the subject is a plain DAG."""
        return self.subject if isinstance(self.subject, Graph) else None

    @property
    def name(self) -> str:
        """What the subject calls itself."""
        return self.graph.name if self.graph else "DAG"

    def edges_of(self, box: Box) -> list[Edge]:
        """The edges that touch a box, with each repeat in it drawn once."""
        return self._all_edges if box is self.root else folded_edges(self.leaves, box)

    @cached_property
    def _all_edges(self) -> list[Edge]:
        return folded_edges(self.leaves, self.root)

    def share_of_work(self, item: Item) -> float:
        """An item's share of the multiply-accumulates, of the parameters and of the layers, on average."""
        leaves = span(item)
        shares = [(running[leaves.stop] - running[leaves.start]) / running[-1] for running in self._running_totals]
        return sum(shares) / len(shares)

    @cached_property
    def _running_totals(self) -> list[list[float]]:
        amounts = [[1.0 if leaf.appearance.is_layer else _WEIGHT_OF_GLUE for leaf in self.leaves]]
        if self.measures:
            for measure in (self.measures.of("macs"), self.measures.of("parameters")):
                amounts.append([measure.total([leaf]) or 0.0 for leaf in self.leaves])
        return [list(accumulate(each, initial=0.0)) for each in amounts if any(each)]

    def by_composition(self, decomposition: Decomposition) -> Outline:
        """The same leaves, nested as a series-parallel tree of the subject says."""
        leaves, root = nest_by_composition(self.leaves, decomposition.tree)
        return replace(self, leaves=leaves, root=root, decomposition=decomposition)

    def devices_of(self, item: Item) -> str:
        """`devices 8-15` for a stage, or for a repeat of stages, of a plan that says where its stages run."""
        box = item.children[0] if isinstance(item, Box) and item.kind == "repeat" else item
        if self.measures is None or not is_a(box, "stage"):
            return ""
        return self.measures.devices_of(self.leaves[index].stage for index in span(item))

    def captions(self) -> Iterator[str]:
        """The sentences above the picture: how the model is spread over devices, and what an SP method did."""
        if self.graph and self.graph.mesh:
            axes = " x ".join(f"{name} {size}" for name, size in self.graph.mesh)
            yield f"mesh of {counted(mesh_size(self.graph.mesh), 'device')}: {axes}"
        if self.measures:
            yield from self.measures.plan_captions()
        if self.decomposition:
            yield from _method_captions(self.decomposition)
            if self.graph and not has_work(self.graph):
                yield "each node costs 1, since not every size is known"


def outline_of(
    subject: Graph | Dag,
    *,
    costs_of: Graph | None = None,
    imported: bool = False,
    expand: bool = False,
    fold: bool = True,
    unwrap: bool = False,
    decomposition: Decomposition | None = None,
) -> Outline:
    """With `expand` every node is a leaf, and without `fold` the only boxes are the scopes or the compositions.

    `imported` joins an exporter's primitives into layers, and `unwrap` leaves out the scopes around the whole model.
    Costs are those of the nodes of `costs_of`, where the subject has others too: an If bears those of its branches.
    """
    witness = frozenset(map(str, decomposition.witness or ())) if decomposition else frozenset()
    if isinstance(subject, Dag):
        measures, leaves = None, dag_leaves(subject, witness)
    else:
        measures = Measures(costs_of or subject)
        layers = Layers(subject, expand=expand, imported=imported, apart=witness)
        leaves = graph_leaves(layers, measures.remarks, every_mapping=expand, apart=witness)
    if decomposition:
        return Outline(subject, *nest_by_composition(leaves, decomposition.tree, fold=fold), measures, decomposition)
    if imported and not expand:
        leaves = mend_scopes(leaves)
    return Outline(subject, *nest_by_scope(without_wrappers(leaves) if unwrap else leaves, fold=fold), measures)


def _method_captions(result: Decomposition) -> Iterator[str]:
    added = f", {counted(len(result.added_orderings), 'barrier')} added" if result.method == "synchronize" else ""
    yield f"series-parallel structure: {result.method}{added}"
    yield _compared("critical path", result.critical_path)
    yield _compared("work", result.work)
    if result.witness:
        yield "the witness has the paths a → c, a → d, b → d and no other"


def _compared(what: str, measure: Comparison) -> str:
    graph, tree = (f"{value:,.10g}" if value < 1e7 else spell_count(value) for value in measure)
    change = f" ({measure.tree / measure.graph - 1:+.1%})" if measure.graph and measure.tree != measure.graph else ""
    return f"{what}: {graph} in the graph, {tree} in the tree{change}"
