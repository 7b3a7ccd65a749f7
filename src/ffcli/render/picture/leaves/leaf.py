"""A leaf: the least thing that a picture draws. It is a layer of a model, or a node of a plain DAG."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ffcli.analysis.repeats import Read
from ffcli.errors import Error
from ffcli.sp import Dag

#: The line of an edge: for a tensor on one device, for one in slices or copies, or for partial sums.
Stroke: TypeAlias = Literal["whole", "pieces", "sums"]


class PortLabel(NamedTuple):
    """One output, as its edges are labelled."""

    lines: tuple[str, ...] = ()
    stroke: Stroke = "whole"
    #: The short names in `lines`, each with the size that it stands for.
    sizes: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, eq=False)
class Appearance:
    """What a leaf shows below its title. Two leaves share one only if they compute the same thing."""

    operator: str
    family: str
    notes: tuple[str, ...] = ()
    ports: tuple[PortLabel, ...] = (PortLabel(),)
    #: Whether it has weights, a product or a norm, as against merely moving or combining tensors.
    is_layer: bool = True
    #: Why its shapes could not be inferred, if they could not.
    fault: str = ""

    @property
    def is_input(self) -> bool:
        """Whether it is one of the model's inputs, or a group of them."""
        return self.family == "source" and self.operator.endswith(("input", " inputs"))

    @property
    def lines(self) -> tuple[str, ...]:
        """The operator, unless the notes spell it out, and the notes."""
        if self.notes and self.notes[-1].startswith(f"{self.operator} "):
            return self.notes
        return self.operator, *self.notes


class SharedComputation(NamedTuple):
    """Leaves that make a tensor for many blocks, and that are boxed together."""

    number: int
    #: "mask", "rotary tables", or nothing if its purpose is not known.
    title: str


class Leaf(NamedTuple):
    """The least thing that is drawn: a node, with the nodes that are drawn inside it."""

    title: str
    appearance: Appearance
    reads: tuple[Read, ...]
    #: The names of the graph's nodes that it stands for, the one that it is named after first.
    nodes: tuple[str, ...]
    #: The name of the tensor at each port.
    tensors: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    #: The ports that are outputs of the model.
    results: tuple[int, ...] = ()
    #: None unless the graph has a pipeline.
    stage: int | None = None
    #: The computation that many blocks share, such as a mask's, if the leaf is a step of one.
    shared_computation: SharedComputation | None = None


def reordered(leaves: Sequence[Leaf], order: Sequence[int]) -> list[Leaf]:
    """The leaves in another order. An index that comes twice makes a copy, which nothing reads."""
    place = {old: new for new, old in reversed(list(enumerate(order)))}
    moved = []
    for old in order:
        reads = tuple([Read(place[source], port) for source, port in leaves[old].reads])
        moved.append(leaves[old]._replace(reads=reads))
    return moved


def dag_leaves(dag: Dag, apart: Container[str] = ()) -> list[Leaf]:
    """A leaf for each node, in topological order. A node in `apart` is like no other."""
    costs = dag.cost_of()
    if len(set(map(str, dag.nodes))) < len(dag.nodes):
        raise Error('two nodes would be drawn with one name, as the ids 1 and "1" are', hint="rename one of them")
    appearances: dict[Hashable, Appearance] = {}
    leaves = []
    for node, before in zip(dag.order, dag.digraph.pred, strict=True):
        name = str(node)
        appearance = appearances.setdefault(
            (costs[node], name in apart and name), Appearance(f"cost {costs[node]:g}", "task")
        )
        leaves.append(Leaf(name, appearance, tuple(map(Read, before)), (name,), (name,)))
    return leaves
