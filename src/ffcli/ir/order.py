"""Putting the nodes of a file, which may come in any order, in an order that can be built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ffcli.errors import Error
from ffcli.text import quote


def topological_order(needs: Sequence[Iterable[int]], name: Callable[[int], str]) -> list[int]:
    """Each index after those that it needs. An order that is already right is kept."""
    order: list[int] = []
    done = [False] * len(needs)
    for root in range(len(needs)):
        path = {} if done[root] else {root: iter(needs[root])}  # the search's stack, in insertion order
        while path:
            index = next(reversed(path))
            need = next((other for other in path[index] if not done[other]), None)
            if need is None:
                done[index] = True
                order.append(path.popitem()[0])
            elif need in path:
                stack = list(path)
                raise _cycle([name(other) for other in reversed(stack[stack.index(need) :])])
            else:
                path[need] = iter(needs[need])
    return order


def _cycle(names: list[str]) -> Error:
    shown = list(map(quote, names[:12]))
    if len(names) > 12:
        shown.append("...")
    return Error(
        f"the graph has a cycle: {' -> '.join([*shown, shown[0]])}",
        hint="a node cannot read what is computed from its own output",
    )
