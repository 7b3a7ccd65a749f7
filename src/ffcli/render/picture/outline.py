"""All that can be drawn of a model or a DAG, before anyone chooses how much of it to show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ffcli.ir.graph import Graph
from ffcli.render.picture.boxes import MAX_NESTING, Box, Item
from ffcli.render.picture.folding import folded
from ffcli.render.picture.nesting import by_composition, by_scope
from ffcli.render.picture.operators import dag_steps, graph_steps
from ffcli.render.picture.order import canonical
from ffcli.render.picture.steps import Step
from ffcli.sp import Dag, Decomposition

#: If scopes shrink a model by this factor, no other folding is tried.
_WELL_FOLDED = 20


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
        return Outline(subject, steps, folded(steps, root) if fold else root, decomposition)
    return Outline(subject, *(_best_folding(canonical(steps)) if fold else by_scope(steps)))


def _best_folding(steps: Sequence[Step]) -> tuple[Sequence[Step], Box]:
    """By scopes, unless they cut through repeated blocks, as those do that an exporter or an optimizer left ragged."""
    scoped, root = by_scope(steps)
    root = folded(scoped, root)
    if _clutter(root) * _WELL_FOLDED < len(steps) or not any(step.scope for step in steps):
        return scoped, root
    plain, bare = by_scope([step._replace(scope=()) for step in steps])
    bare = folded(plain, bare)
    scopes = {step.name: step.scope for step in steps}
    plain = [step._replace(scope=scopes[step.name]) for step in plain]
    if _clutter(bare) < _clutter(root):
        sizes = Counter(_scopes(plain))
        if any(_straddles(plain[block.start : block.stop], sizes) for block in _blocks(bare)):
            return plain, bare
    return scoped, root


def _clutter(item: Item) -> int:
    """The steps that are left once each repeat counts as one member, less one for each box that has a name."""
    if isinstance(item, int):
        return 1
    return sum(map(_clutter, item.children[:1] if item.kind == "repeat" else item.children)) - (item.kind == "scope")


def _blocks(box: Box) -> Iterator[Box]:
    for child in box.children:
        if isinstance(child, Box):
            yield from [child] if child.kind == "block" else _blocks(child)


def _scopes(steps: Sequence[Step]) -> Iterator[tuple[str, ...]]:
    """Each scope once for each step in it, at any depth."""
    return (step.scope[:level] for step in steps for level in range(1, min(len(step.scope), MAX_NESTING) + 1))


def _straddles(block: Sequence[Step], sizes: Counter[tuple[str, ...]]) -> bool:
    """Whether a scope overlaps the block, with neither inside the other."""
    return any(count < min(len(block), sizes[scope]) for scope, count in Counter(_scopes(block)).items())
