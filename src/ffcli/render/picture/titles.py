"""What boxes and steps are called, and what a closed box says of its contents."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ffcli.render.picture.boxes import Box, Item, span
from ffcli.render.picture.steps import Step, short_name
from ffcli.text import counted

_NAMED_OPERATORS = 3


def title(steps: Sequence[Step], item: Item, outer: Sequence[str]) -> str:
    """The name of an item that lies in the scope `outer`."""
    if isinstance(item, int):
        return short_name(steps[item].name, outer)
    if item.kind == "scope":
        parts = item.scope[len(outer) :]
        # A bare number says too little, so it keeps the name of the list that it is in.
        return ".".join((*outer[-1:], *parts) if parts and parts[0].isdigit() else parts)
    if item.kind == "stage":
        return f"stage {steps[item.start].stage}"
    if item.kind in ("series", "parallel"):
        return item.kind
    first, last = _end(item, 0), _end(item, -1)
    unnamed = any(isinstance(end, int) or end.kind in ("series", "parallel") for end in (first, last))
    if unnamed and item.kind != "section" and not (item.kind == "repeat" and isinstance(item.children[0], int)):
        member = item.children[0]
        return member.kind if item.kind == "repeat" and isinstance(member, Box) else "block"
    return _range(*(title(steps, _named(end, side), outer) for end, side in ((first, 0), (last, -1))))


def _end(box: Box, side: int) -> Item:
    """The first or last thing in a box, looking through the boxes that have no name of their own."""
    item: Item = box
    while isinstance(item, Box) and item.kind in ("repeat", "block", "section"):
        item = item.children[side]
    return item


def _named(item: Item, side: int) -> Item:
    return span(item)[side] if isinstance(item, Box) and item.kind in ("series", "parallel") else item


def _range(first: str, last: str) -> str:
    """`layers.0-31` for two names that differ in one number alone."""
    ours, theirs = re.split("([0-9]+)", first), re.split("([0-9]+)", last)
    differing = [i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(ours) != len(theirs) or len(differing) != 1 or differing[0] % 2 == 0:
        return f"{first} … {last}"
    ours[differing[0]] += f"\N{EN DASH}{theirs[differing[0]]}"
    return "".join(ours)


def contents(steps: Sequence[Step], box: Box) -> str:
    """How many operators a box has, and the kinds that do the most of its work."""
    faces = Counter(step.face for step in steps[box.start : box.stop])
    if all(face.family == "task" for face in faces):
        return counted(len(span(box)), "node")
    kinds: Counter[tuple[bool, str]] = Counter()
    for face, count in faces.items():
        kinds[face.family in ("matrix", "attention", "foreign", "parallel"), re.split("[ ,]", face.operator)[0]] += (
            count
        )
    ranked = sorted(kinds, key=lambda kind: (not kind[0], -kinds[kind]))
    named = [f"{kinds[kind]:,} {kind[1]}" for kind in ranked[:_NAMED_OPERATORS]]
    others = sum(kinds[kind] for kind in ranked[_NAMED_OPERATORS:])
    return ", ".join(named) + (f", {others:,} more" if others else "")
