"""Where to force a series cut in a knot. Any prefix of a topological order is a legal place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from ffcli.sp.digraph import Digraph


def ranked_cuts(
    graph: Digraph, cost: Sequence[int], least: int = 1
) -> Iterator[tuple[int, list[int], list[int]]]:
    """`(bound, before, after)`, best first. No tree with that cut is shorter than `bound`.

    The orders tried are by earliest and latest start and finish. The bound is the sum of the two sides'
    critical paths, and the more even cut wins a tie. Cuts with under `least` nodes on a side come last.
    """
    size = graph.size
    finish, tail = graph.finishes(cost), graph.tails(cost)
    timings = (
        finish,
        [-time for time in tail],
        [time - own for time, own in zip(finish, cost, strict=True)],
        [own - time for time, own in zip(tail, cost, strict=True)],
    )
    orders = [sorted(range(size), key=timing.__getitem__) for timing in timings]
    cuts = []
    for which, (timing, order) in enumerate(zip(timings, orders, strict=True)):
        before = list(accumulate([finish[node] for node in order], max))
        after = list(accumulate([tail[node] for node in reversed(order)], max))
        cuts += [
            (
                not least <= at <= size - least,
                before[at - 1] + after[size - 1 - at],
                abs(size - 2 * at),
                which,
                at,
            )
            for at in range(1, size)
            if timing[order[at - 1]] != timing[order[at]]
        ]
    seen = []
    for _, bound, _, which, at in sorted(cuts):
        if (prefix := sorted(orders[which][:at])) not in seen:
            seen.append(prefix)
            yield bound, prefix, sorted(orders[which][at:])
