"""Nested boxes over a list of steps. A box holds a range of them, and a bare index is a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

#: Scopes and compositions below this level get no box of their own. It also bounds recursion over boxes.
MAX_NESTING = 32

#: The children of a `repeat` are all alike. A `block` is one of them that has no name, and a `section` is a
#: stretch of a box with too many children to take in.
Kind: TypeAlias = Literal["stage", "scope", "series", "parallel", "repeat", "block", "section"]


@dataclass(frozen=True, eq=False)
class Box:
    kind: Kind
    start: int
    stop: int
    children: tuple[Item, ...]
    #: The scope that it is, or else the one that it lies in.
    scope: tuple[str, ...] = ()


Item: TypeAlias = Box | int


def span(item: Item) -> range:
    return range(item, item + 1) if isinstance(item, int) else range(item.start, item.stop)


def around(kind: Kind, items: Sequence[Item], scope: tuple[str, ...]) -> Box:
    return Box(kind, span(items[0]).start, span(items[-1]).stop, tuple(items), scope)


def path_to(root: Box, steps: range) -> Iterator[Item]:
    """The items that hold all of a range, outermost first."""
    item: Item | None = root
    while item is not None:
        yield item
        children = item.children if isinstance(item, Box) else ()
        item = next((c for c in children if steps.start in span(c) and steps[-1] in span(c)), None)
