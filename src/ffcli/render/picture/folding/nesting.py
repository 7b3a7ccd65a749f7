"""Folding: nesting a model's leaves in boxes, so that a few dozen tiles can stand for any number of nodes.

**The problem.** A model is a DAG of thousands of leaves, and a reader can take in about fifty things. Most of a
model is a few blocks repeated, and its author has often named its parts. We want a tree of boxes over the leaves,
such that any choice of open boxes gives a picture that is small and true. True means:

1. every dependence between two drawn things is drawn, and none is invented;
2. an acyclic model is drawn with no cycle;
3. two models that are wired differently give different pictures, once their boxes are open.

**The order.** The leaves are put in one topological order (`order.py`), and every box is a range of it. An edge
then always runs from an earlier box to a later one, which gives (2).

**The boxes** come from three sources, in this order.

- *Names*: pipeline stages and scopes, or else the compositions of a series-parallel tree.
- *Repeats* among the children of each box (`analysis/repeats.py`). A repeat is drawn as one copy marked "x N".
- *Structure*, where a box still has too many children: *glue* (a run of leaves with no layer in it), *blocks*
  between places that only one tensor crosses, and *sections* of about equal length.

**Edges of a repeat.** Drawing one copy merges edges, and that is where a picture can lie. The convention is that of a
loop: an unmarked edge enters the first copy or leaves the last, and each copy's last leaf feeds the next copy where
the unmarked edge enters. Every other edge says which copies it joins (`edges.py`), which gives (1) and (3). To keep
such words rare, a repeat ends at a block whose result skips ahead, and a short U-Net is not folded at all.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from ffcli.analysis.repeats import Listing, Read, Repeat
from ffcli.analysis.scopes import Scope, scope_tree, stem
from ffcli.errors import Notice
from ffcli.render.picture.folding.boxes import MAX_NESTING, Box, Item, around, is_a, span
from ffcli.render.picture.folding.order import canonical_order, order_by_scope
from ffcli.render.picture.leaves.leaf import Leaf, reordered
from ffcli.sp import Node, Tree
from ffcli.sp.tree import pruned, walk

#: A box with more children is divided.
MAX_CHILDREN = 48
_MAX_SECTIONS = 12
_LEAST_SECTION = 5
_LEAST_GLUE = _LEAST_BLOCK = 4
#: A repeat of unnamed blocks must take this many leaves out of the picture to be worth its box.
_LEAST_HIDDEN = 4
#: Three like branches are a query, a key and a value. Many are experts or heads.
_LEAST_BRANCHES = 4
#: Fewer blocks than this, each with a skip connection of its own, are drawn one by one.
_LEAST_WITH_SKIPS = 6
_LAYER_FAMILIES = ("matrix", "attention", "norm", "task")
#: If scopes shrink a model by this factor, no other folding is tried.
_WELL_FOLDED = 20
#: A shared computation is gathered as a scope is, under a label that starts with this.
_SHARED_LABEL = "\0shared"


class Nesting(NamedTuple):
    """Leaves in the order that the boxes' ranges refer to, and the box around them all."""

    leaves: Sequence[Leaf]
    root: Box


def nest_by_scope(leaves: Sequence[Leaf], *, fold: bool = True) -> Nesting:
    """By scopes, unless they cut through repeated blocks, as those do that an exporter or an optimizer left ragged."""
    if not fold:
        return _scope_boxes(leaves)
    leaves = canonical_order(leaves)
    if len(leaves) <= MAX_CHILDREN:  # there is room for every step
        leaves = [leaf._replace(shared_computation=None) for leaf in leaves]
    scoped = _folded(_scope_boxes(leaves))
    if _leaves_on_show(scoped.root) * _WELL_FOLDED < len(leaves) or not any(leaf.scope for leaf in leaves):
        return scoped
    bare = _folded(_scope_boxes(leaves, use_scopes=False))
    if _leaves_on_show(bare.root) < _leaves_on_show(scoped.root):
        sizes = _scope_sizes(leaves)
        for block in _repeated_blocks(bare.root):
            inside = _scope_sizes(bare.leaves[block.start : block.stop])
            if any(count < min(len(span(block)), sizes[scope]) for scope, count in inside.items()):
                return bare
    return scoped


def nest_by_composition(leaves: Sequence[Leaf], tree: Tree[Node] | None, *, fold: bool = True) -> Nesting:
    """The leaves in the order of a series-parallel tree of their nodes, with a box for each composition."""
    order: list[int] = []
    stack: list[list[Item]] = [[]]
    level = deepest = 0
    index = {leaf.nodes[0]: place for place, leaf in enumerate(leaves)}
    of_leaves = None if tree is None else pruned(tree, lambda name: index.get(str(name)))
    for event, item in walk(of_leaves) if of_leaves is not None else ():
        if event == "leaf":
            stack[-1].append(len(order))
            order.append(item)
        elif event == "enter":
            level += 1
            deepest = max(deepest, level)
            if level <= MAX_NESTING:
                stack.append([])
        else:
            if level <= MAX_NESTING:
                children = stack.pop()
                stack[-1].append(around(item.kind, children, ()))
            level -= 1
    if deepest > MAX_NESTING:
        warnings.warn(f"the tree has {deepest:,} levels, and only the outer {MAX_NESTING} are drawn", Notice, 2)
    nesting = Nesting(reordered(leaves, order), Box("scope", 0, len(order), tuple(stack[0])))
    return _folded(nesting) if fold else nesting


class _Placed(NamedTuple):
    """A leaf's index and its path, which starts with its stage if there are stages."""

    position: int
    scope: tuple[str, ...]


def _path(leaf: Leaf, *, use_scope: bool) -> tuple[str, ...]:
    """The labels of the boxes that a leaf belongs in: its stage, its scopes, and its shared computation."""
    stage = () if leaf.stage is None else (str(leaf.stage),)
    shared = (f"{_SHARED_LABEL}{leaf.shared_computation.number}",) if leaf.shared_computation else ()
    return (*stage, *(leaf.scope[:MAX_NESTING] if use_scope else ()), *shared)


def _scope_boxes(leaves: Sequence[Leaf], *, use_scopes: bool = True) -> Nesting:
    """A box for each stage, and for each scope that holds several things."""
    staged = bool(leaves) and leaves[0].stage is not None
    paths = [_path(leaf, use_scope=use_scopes) for leaf in leaves]
    order = order_by_scope(leaves, paths)
    tree = scope_tree((_Placed(position, paths[index]) for position, index in enumerate(order)), keep_order=True)
    # How many boxes each scope is in, and how many of those have been made.
    parts: Counter[tuple[str, ...]] = Counter()
    numbers: Counter[tuple[str, ...]] = Counter()
    pending = [tree]
    for scope in pending:
        parts[scope.path] += 1
        pending += [member for member in scope.members if isinstance(member, Scope)]

    def contents(scope: Scope[_Placed]) -> list[Item]:
        items: list[Item] = []
        for member in scope.members:
            items += boxed(member) if isinstance(member, Scope) else [member.position]
        return items

    def boxed(scope: Scope[_Placed]) -> list[Item]:
        children, path = contents(scope), scope.path
        is_stage = staged and scope.depth == 1
        # A list of modules that others come between, as a model's upsamplers do its blocks, is no part of the model.
        is_a_list = any(isinstance(member, Scope) and member.label.isdigit() for member in scope.members)
        if not is_stage and (len(children) == 1 or (is_a_list and parts[path] > 1)):
            return children
        own_scope = path[1:] if staged else path
        shared = leaves[order[span(children[0]).start]].shared_computation
        if shared and scope.label.startswith(_SHARED_LABEL):
            return [around("glue", children, own_scope[:-1], shared.title)]
        numbers[path] += 1
        remark = f"part {numbers[path]}" if numbers[path] > 1 else ""
        return [around("stage" if is_stage else "scope", children, own_scope, remark)]

    return Nesting(reordered(leaves, order), Box("scope", 0, len(leaves), tuple(contents(tree))))


def _leaves_on_show(item: Item) -> int:
    """The leaves that are left once each repeat counts as one copy, less one for each box that has a name."""
    if isinstance(item, int):
        return 1
    if item.kind == "repeat":
        return _leaves_on_show(item.children[0])
    count = sum(map(_leaves_on_show, item.children))
    return count - 1 if item.kind == "scope" else count


def _repeated_blocks(box: Box) -> Iterator[Box]:
    for child in box.children:
        if isinstance(child, Box):
            yield from [child] if (box.kind, child.kind) == ("repeat", "block") else _repeated_blocks(child)


def _scope_sizes(leaves: Sequence[Leaf]) -> Counter[tuple[str, ...]]:
    """How many of the leaves each scope holds, at any depth."""
    sizes: Counter[tuple[str, ...]] = Counter()
    for scope, count in Counter(leaf.scope[:MAX_NESTING] for leaf in leaves).items():
        for depth in range(1, len(scope) + 1):
            sizes[scope[:depth]] += count
    return sizes


def _folded(nesting: Nesting) -> Nesting:
    return nesting._replace(root=_StructuralBoxes(nesting.leaves).box(nesting.root))


class _StructuralBoxes:
    """Adds the boxes that structure alone gives, from the innermost box outwards."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaves = leaves
        self._listing = Listing([leaf.appearance for leaf in leaves], [leaf.reads for leaf in leaves])
        self._signatures: dict[Hashable, int] = {}
        self._signature_of: dict[Box, int] = {}
        #: For each leaf, the last leaf that reads it.
        self._last_reader = [-1] * len(leaves)
        for (source, _), reader in self._listing.last_reader.items():
            self._last_reader[source] = max(self._last_reader[source], reader)

    def box(self, box: Box) -> Box:
        """The box with repeats, glue, blocks and sections added at every level."""
        children = [self.box(child) if isinstance(child, Box) else child for child in box.children]
        return replace(box, children=self._fold(children, box))

    def _fold(self, items: Sequence[Item], parent: Box) -> tuple[Item, ...]:
        items = self._with_repeats([_unwrapped(item) for item in items], parent)
        if len(self._leaves) > MAX_CHILDREN and parent.kind not in ("series", "parallel", "glue"):
            items = self._with_glue(items, parent)
        if len(items) > MAX_CHILDREN:
            items = self._with_blocks(items, parent)
        if len(items) > MAX_CHILDREN:
            items = self._with_similar_runs(items, parent)
        return self._with_sections(items, parent)

    # Repeats

    def _signature(self, item: Item) -> int:
        """Equal for items of like leaves in like boxes. Names play no part, and wiring is compared later."""
        if isinstance(item, int):
            return self._listing.kinds[item]
        if item not in self._signature_of:
            key = (item.kind, *map(self._signature, item.children))
            self._signature_of[item] = self._signatures.setdefault(key, -1 - len(self._signatures))
        return self._signature_of[item]

    def _with_repeats(self, items: Sequence[Item], parent: Box) -> Sequence[Item]:
        tokens = [self._signature(item) for item in items]
        if len(set(tokens)) == len(tokens):
            return items
        bounds = [*(span(item).start for item in items), span(items[-1]).stop]
        repeats = self._listing.repeats(
            bounds, tokens, start_cost=self._cut_cost, refine=lambda repeat: self._worth_folding(items, bounds, repeat)
        )
        result: list[Item] = []
        done = 0
        for start, stop, period in repeats:
            result += items[done:start]
            result.append(around("repeat", self._copies(items[start:stop], period, parent), parent.scope))
            done = stop
        return [*result, *items[done:]]

    def _copies(self, items: Sequence[Item], period: int, parent: Box) -> Sequence[Item]:
        """One item for each block. All get the boxes that are found in the first, since one is drawn for all."""
        if period == 1:
            return items
        first = around("block", self._fold(items[:period], parent), parent.scope)
        given = {item: position for position, item in enumerate(items[:period])}

        def copy(item: Item, number: int) -> Item:
            if isinstance(item, int):
                return item + number * len(span(first))
            if item in given:
                return items[given[item] + number * period]
            return around(item.kind, [copy(child, number) for child in item.children], item.scope, item.remark)

        return [copy(first, number) for number in range(len(items) // period)]

    def _cut_cost(self, position: int) -> float:
        """How bad a place it is to start a box: a good one has few edges across it, and a layer after it."""
        return self._listing.widths[position] + (0 if self._leaves[position].appearance.family == "matrix" else 0.5)

    def _worth_folding(self, items: Sequence[Item], bounds: Sequence[int], repeat: Repeat) -> Iterator[Repeat]:
        """The parts of a repeat that are clearer folded."""
        blocks = [range(bounds[start], bounds[start + repeat.period]) for start in range(*repeat)]
        is_chain = "previous" in self._listing.origins(blocks[-1])
        ends = self._ends_of_chain(blocks) if is_chain else [len(blocks)]
        for first, stop in pairwise([0, *ends]):
            part = repeat.blocks(first, stop)
            if part.copies < 2:
                continue
            hides_enough = (part.copies - 1) * len(blocks[0]) >= _LEAST_HIDDEN
            # Two short runs of casts and reshapes, as on a query and a key, are easier to read than to decode.
            has_a_layer = any(self._leaves[index].appearance.family in _LAYER_FAMILIES for index in blocks[0])
            is_a_pattern = (is_chain and has_a_layer) or part.copies >= _LEAST_BRANCHES
            if _are_numbered(items[part.start : part.stop]) or (hides_enough and is_a_pattern):
                yield part

    def _ends_of_chain(self, blocks: Sequence[range]) -> Sequence[int]:
        """The numbers of blocks after which a chain is cut, so that what leaves a part leaves its last block."""
        stop = blocks[-1].stop
        exits = []
        for block in blocks:
            leaving = set()
            for index in block:
                if self._last_reader[index] >= stop or self._leaves[index].results:
                    leaving.add(index - block.start)
            exits.append(leaving)
        from_every_block = set.intersection(*exits)
        if len(blocks) < _LEAST_WITH_SKIPS and self._has_skips(blocks, from_every_block):
            return range(1, len(blocks) + 1)
        return [*(number for number in range(1, len(blocks)) if exits[number - 1] != from_every_block), len(blocks)]

    def _has_skips(self, blocks: Sequence[range], exits: set[int]) -> bool:
        """Whether each block feeds, or is fed by, a leaf of its own outside the chain, as in a U-Net."""
        start, stop = blocks[0].start, blocks[-1].stop
        for offset in exits:
            readers = {self._last_reader[block.start + offset] for block in blocks}
            if len(readers) > 1 and min(readers) >= stop:
                return True
        for offset in range(len(blocks[0])):
            for reads in zip(*(self._leaves[block.start + offset].reads for block in blocks), strict=True):
                sources = {read.source for read in reads}
                if len(sources) > 1 and max(sources) < start:
                    return True
        return False

    # Structure

    def _with_glue(self, items: Sequence[Item], parent: Box) -> list[Item]:
        """Boxes each run of leaves that has no layer in it and only one result."""
        result: list[Item] = []
        stop = len(items)
        while stop:
            start, last = stop - 1, items[stop - 1]
            if isinstance(last, int) and not self._leaves[last].appearance.is_layer:
                while start and self._only_feeds(items[start - 1], last):
                    start -= 1
            if _LEAST_GLUE <= stop - start < len(items):
                inner = self._with_sections(items[start:stop], parent)
                result.append(around("glue", inner, parent.scope, self._purpose(span(last).start)))
            else:
                start = stop - 1
                result.append(last)
            stop = start
        return result[::-1]

    def _only_feeds(self, item: Item, last: int) -> bool:
        if isinstance(item, Box):
            return False
        leaf = self._leaves[item]
        return not leaf.appearance.is_layer and not leaf.results and 0 <= self._last_reader[item] <= last

    def _purpose(self, index: int) -> str:
        """ "mask" for a leaf that an attention takes after its query, key and value."""
        reader = self._leaves[self._last_reader[index]]
        return "mask" if reader.appearance.family == "attention" and Read(index) in reader.reads[3:] else ""

    def _with_blocks(self, items: Sequence[Item], parent: Box) -> list[Item]:
        """Boxes what lies between the places that only one tensor crosses: an Inception module, a residual block."""
        widths = [self._listing.widths[span(item).start] for item in items]
        narrowest = max(1, min(widths[1:]))
        cuts = [position for position in range(1, len(items)) if widths[position] <= narrowest]
        result: list[Item] = []
        for start, stop in pairwise([0, *cuts, len(items)]):
            inside = items[start:stop]
            if _LEAST_BLOCK <= len(inside) <= MAX_CHILDREN and not any(is_a(item, "repeat") for item in inside):
                result.append(around("block", inside, parent.scope))
            else:
                result += inside
        return result

    def _with_similar_runs(self, items: Sequence[Item], parent: Box) -> list[Item]:
        """Boxes each run of boxes that have the same operators in other sizes, as the layers of a dense block do."""
        result: list[Item] = []
        for _, group in groupby(items, lambda item: [self._leaves[index].appearance.operator for index in span(item)]):
            run = list(group)
            if _LEAST_SECTION <= len(run) < len(items) and isinstance(run[0], Box):
                result.append(around("section", self._with_sections(run, parent), parent.scope))
            else:
                result += run
        return result

    def _with_sections(self, items: Sequence[Item], parent: Box) -> tuple[Item, ...]:
        """Divides a long list of items. Repeats and the opening inputs stay in sight, and the rest is boxed."""
        if len(items) <= MAX_CHILDREN:
            return tuple(items)
        inputs = list(takewhile(self._is_source, items[:_MAX_SECTIONS]))
        result = inputs[:]
        for are_repeats, group in groupby(items[len(inputs) :], lambda item: is_a(item, "repeat")):
            stretch = list(group)
            result += stretch if are_repeats or len(stretch) < _LEAST_SECTION else self._sections(stretch, parent)
        return tuple(result if len(result) <= MAX_CHILDREN else self._sections(items, parent))

    def _is_source(self, item: Item) -> bool:
        return isinstance(item, int) and not self._leaves[item].reads

    def _sections(self, items: Sequence[Item], parent: Box) -> list[Box]:
        """Sections of about equal length, cut where few edges cross."""
        length = max(len(items) // _MAX_SECTIONS, MAX_CHILDREN // 3)
        cuts = [0]
        while len(items) - cuts[-1] > length * 3 // 2:
            aim = cuts[-1] + length
            near = range(aim - length // 2, min(aim + length, len(items) - _LEAST_SECTION))
            cuts.append(min(near, key=lambda cut: (self._cut_cost(span(items[cut]).start), abs(cut - aim))))
        sections = []
        for start, stop in pairwise([*cuts, len(items)]):
            sections.append(around("section", self._with_sections(items[start:stop], parent), parent.scope))
        return sections


def _unwrapped(item: Item) -> Item:
    """A scope that holds one repeat and nothing else needs no box around that repeat's."""
    return item.children[0] if isinstance(item, Box) and item.kind == "scope" and len(item.children) == 1 else item


def _are_numbered(items: Sequence[Item]) -> bool:
    """Whether all are scopes whose names differ only in their numbers."""
    stems = set()
    for item in items:
        if not isinstance(item, Box) or item.kind != "scope":
            return False
        stems.add(stem("/".join(item.scope)))
    return len(stems) == 1
