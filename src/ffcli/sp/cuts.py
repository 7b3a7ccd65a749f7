"""Where to force a series cut in a knot. Any prefix of a topological order is a legal place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ffcli.sp.digraph import Digraph


class Cut(NamedTuple):
    """No tree with this cut is shorter than `bound`, the sum of its two sides' critical paths."""

    bound: int
    sides: tuple[list[int], list[int]]


def ranked_cuts(graph: Digraph, cost: Sequence[int], least: int = 1) -> Iterator[Cut]:
    """Prefixes by earliest and latest start and finish, and by depth, the most promising first.

    A cut is judged by the time that it loses, over the square root of its smaller side: by loss alone, a wide
    graph would be shaved a few cheap nodes at a time. Cuts with under `least` nodes on a side come last.
    """
    size = graph.size
    finish, tail = graph.finishes(cost), graph.tails(cost)
    longest = max(finish)
    timings = (
        finish,
        [-time for time in tail],
        [time - own for time, own in zip(finish, cost, strict=True)],
        [own - time for time, own in zip(tail, cost, strict=True)],
        graph.depths(),
    )
    orders = [sorted(range(size), key=timing.__getitem__) for timing in timings]
    cuts = []
    for which, (timing, order) in enumerate(zip(timings, orders, strict=True)):
        before = list(accumulate([finish[node] for node in order], max))
        after = list(accumulate([tail[node] for node in reversed(order)], max))
        for at in range(1, size):
            if timing[order[at - 1]] != timing[order[at]]:
                bound, smaller = before[at - 1] + after[size - 1 - at], min(at, size - at)
                loss = (bound - longest) / (longest or 1)
                cuts.append((smaller < least, loss * loss / smaller, -smaller, which, at, bound))
    seen = []
    for *_, which, at, bound in sorted(cuts):
        if (prefix := sorted(orders[which][:at])) not in seen:
            seen.append(prefix)
            yield Cut(bound, (prefix, sorted(orders[which][at:])))
