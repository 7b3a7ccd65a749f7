"""The boxes that a model comes with: its scopes, or the compositions of its series-parallel tree."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from ffcli.errors import Notice
from ffcli.render.picture.boxes import MAX_NESTING, Box, Item, Kind, around
from ffcli.render.picture.steps import Step, reordered
from ffcli.sp import Node, Tree
from ffcli.sp.tree import pruned, walk


@dataclass
class _Scope:
    path: tuple[str, ...]
    kind: Kind = "scope"
    inner: dict[str | int, _Scope] = field(default_factory=dict)
    own: list[int] = field(default_factory=list)
    every: list[int] = field(default_factory=list)


def by_scope(steps: Sequence[Step]) -> tuple[list[Step], Box]:
    """The steps with each scope's side by side, and a box for each stage and each scope of several things."""
    root = _Scope(())
    for index, step in enumerate(steps):
        scope = root
        if step.stage is not None:
            scope = root.inner.setdefault(step.stage, _Scope((), "stage"))
            scope.every.append(index)
        for part in step.scope[:MAX_NESTING]:
            scope = scope.inner.get(part) or scope.inner.setdefault(part, _Scope((*scope.path, part)))
            scope.every.append(index)
        scope.own.append(index)
    order: list[int] = []
    box = _boxed(root, order)
    return reordered(steps, order), box


def _boxed(scope: _Scope, order: list[int]) -> Box:
    # A scope goes where its middle step is, since a few of its steps may come far earlier or later than the rest.
    places: dict[int, _Scope | None] = dict.fromkeys(scope.own)
    places.update((inner.every[len(inner.every) // 2], inner) for inner in scope.inner.values())
    start = len(order)
    children: list[Item] = []
    for place in sorted(places):
        if (inner := places[place]) is None:
            children.append(len(order))
            order.append(place)
        else:
            box = _boxed(inner, order)
            children.append(box.children[0] if len(box.children) == 1 and box.kind == "scope" else box)
    return Box(scope.kind, start, len(order), tuple(children), scope.path)


def by_composition(steps: Sequence[Step], tree: Tree[Node] | None) -> tuple[list[Step], Box]:
    """The steps in the tree's order, and a box for each composition."""
    order: list[int] = []
    stack: list[list[Item]] = [[]]
    level = deepest = 0
    index = {step.name: place for place, step in enumerate(steps)}  # a node that is drawn inside another has none
    of_steps = None if tree is None else pruned(tree, lambda name: index.get(str(name)))
    for event, item in walk(of_steps) if of_steps is not None else ():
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
    return reordered(steps, order), Box("scope", 0, len(order), tuple(stack[0]))
