"""Nested boxes over a list of leaves, and what they are called. A box holds a range, and a bare index is a leaf."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ffcli.analysis.scopes import relative
from ffcli.ir.names import common_prefix
from ffcli.render.picture.leaves.leaf import Leaf
from ffcli.text import counted

#: Scopes and compositions below this level get no box of their own. It also bounds recursion over boxes.
MAX_NESTING = 32
_NAMED_OPERATORS = 3

#: The children of a `repeat` are all alike. A `block` has no name: it is one of those, or lies between two places
#: that only one tensor crosses. A `section` is a stretch of a box with too many children to take in, and `glue` is
#: a computation with no layer in it, such as that of a mask.
Kind: TypeAlias = Literal["stage", "scope", "series", "parallel", "repeat", "block", "section", "glue"]


@dataclass(frozen=True, eq=False)
class Box:
    """The leaves from `start` up to `stop`."""

    kind: Kind
    start: int
    stop: int
    children: tuple[Item, ...]
    #: The scope that it is, or else the one that it lies in.
    scope: tuple[str, ...] = ()
    #: For glue, what it makes, if that is known. For a scope or a stage that is in several boxes, "part 2".
    remark: str = ""


Item: TypeAlias = Box | int


def span(item: Item) -> range:
    """The indices of an item's leaves."""
    return range(item, item + 1) if isinstance(item, int) else range(item.start, item.stop)


def around(kind: Kind, items: Sequence[Item], scope: tuple[str, ...], remark: str = "") -> Box:
    """A box around items that lie side by side."""
    return Box(kind, span(items[0]).start, span(items[-1]).stop, tuple(items), scope, remark)


def is_a(item: Item, *kinds: Kind) -> bool:
    """Whether an item is a box of one of these kinds."""
    return isinstance(item, Box) and item.kind in kinds


def path_to(root: Box, leaves: range) -> Iterator[Item]:
    """The items that hold all of a range, outermost first."""
    item: Item | None = root
    while item is not None:
        yield item
        children = item.children if isinstance(item, Box) else ()
        item = next((c for c in children if leaves.start in span(c) and leaves[-1] in span(c)), None)


def title(leaves: Sequence[Leaf], item: Item, outer: Sequence[str]) -> str:
    """The name of an item that lies in the scope `outer`, less what the boxes around it already spell."""
    if isinstance(item, int):
        return _with_its_list(relative(leaves[item].title, outer), outer)
    part = f", {item.remark}" if item.remark else ""
    if item.kind == "scope":
        return _with_its_list(".".join(item.scope[len(outer) :]), outer) + part
    if item.kind == "stage":
        return f"stage {leaves[item.start].stage}{part}"
    if item.kind in ("series", "parallel"):
        return item.kind
    if item.kind == "glue":
        return item.remark or counted(len(span(item)), "operator")
    first, last = _end(item, 0), _end(item, -1)
    if is_a(first, "scope", "stage") and is_a(last, "scope", "stage"):
        return name_range(title(leaves, first, outer), title(leaves, last, outer))
    if item.kind == "repeat" and not is_a(item.children[0], "block"):
        return name_range(*(title(leaves, item.children[side], outer) for side in (0, -1)))
    if item.kind == "section":
        ends = [title(leaves, end, outer) for end in (item.children[0], item.children[-1]) if is_a(end, "block")]
        if len(ends) == 2 and "block" not in ends:
            return name_range(*ends)
        named = [relative(leaf.title, outer) for leaf in leaves[item.start : item.stop] if _is_named(leaf)]
        return name_range(named[0], named[-1]) if named else "section"
    return _block_title(leaves, item, outer)


def _is_named(leaf: Leaf) -> bool:
    return leaf.title != leaf.appearance.operator


def _with_its_list(name: str, outer: Sequence[str]) -> str:
    """A bare number says too little, so it keeps the name of the list that it is in."""
    for part in reversed(outer):
        if not name.partition(".")[0].isdigit():
            break
        name = f"{part}.{name}"
    return name


def _block_title(leaves: Sequence[Leaf], box: Box, outer: Sequence[str]) -> str:
    """What the names of a block's layers start with, such as `fire2` of `fire2/squeeze1x1`."""
    if box.kind == "repeat":
        return name_range(*(title(leaves, box.children[side], outer) for side in (0, -1)))
    names = _layer_names(leaves[box.start : box.stop])
    shared = "".join(common_prefix([tuple(name) for name in names])) if len(names) > 1 else ""
    start = re.sub(r"[._/]?[^._/]*$", "", shared)
    # What the layers next to it start with too is no name of the block's.
    beside = (
        _layer_names(leaves[max(0, box.start - 8) : box.start])[-1:] + _layer_names(leaves[box.stop : box.stop + 8])[:1]
    )
    if not start or any(re.match(rf"{re.escape(start)}[._/]", name) for name in beside):
        return "block"
    return _with_its_list(relative(start, outer), outer)


def _layer_names(leaves: Sequence[Leaf]) -> list[str]:
    return [leaf.title for leaf in leaves if _is_named(leaf) and leaf.appearance.is_layer]


def _end(box: Box, side: int) -> Item:
    """The first or last thing in a box, looking through the boxes that have no name of their own."""
    item: Item = box
    while isinstance(item, Box) and item.kind in ("repeat", "block", "section"):
        item = item.children[side]
    return item


def name_range(first: str, last: str) -> str:
    """`layers.0-31` for two names that differ in one number alone."""
    if first == last:
        return first
    ours, theirs = re.split("([0-9]+)", first), re.split("([0-9]+)", last)
    differing = [i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(ours) != len(theirs) or len(differing) != 1 or differing[0] % 2 == 0:
        return f"{first} … {last}"
    ours[differing[0]] += f"\N{EN DASH}{theirs[differing[0]]}"
    return "".join(ours)


def contents(leaves: Sequence[Leaf], box: Box) -> str:
    """How many operators a box has of the kinds that do the most of its work, and how many besides."""
    appearances = Counter(leaf.appearance for leaf in leaves[box.start : box.stop])
    if all(appearance.family == "task" for appearance in appearances):
        return counted(len(span(box)), "node")
    counts: Counter[str] = Counter()
    ranks: dict[str, int] = {}
    for appearance, count in appearances.items():
        name = re.split("[ ,]", appearance.operator)[0]
        counts[name] += count
        if appearance.family in ("matrix", "attention", "parallel"):
            ranks[name] = 0
        else:
            ranks[name] = (
                3
                if appearance.operator.startswith(("reshape", "transpose"))
                else 1
                if appearance.family == "norm"
                else 2
            )
    ranked = sorted(counts, key=lambda name: (ranks[name], -counts[name]))
    words = [f"{counts[name]:,} {name}" for name in ranked[:_NAMED_OPERATORS]]
    if others := sum(counts[name] for name in ranked[_NAMED_OPERATORS:]):
        words.append(f"{others:,} more")
    return ", ".join(words)
