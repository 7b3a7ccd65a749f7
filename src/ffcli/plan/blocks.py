"""Cutting a model into blocks, such as its layers: the units of recomputation and of pipeline stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Sequence

from ffcli.ir.graph import Node

#: A stretch with no series cut is cut where least crosses, if it is longer than this and than an eighth of all.
_LONG = 48
_LONGEST_PERIOD = 12


def series_cuts(tasks: Sequence[Node], trunk: Collection[str]) -> list[int]:
    """The places, 0 and the end among them, that at most one tensor of the trunk crosses."""
    last_read = {name: place for place, node in enumerate(tasks) for name in node.operands}
    change = [0] * (len(tasks) + 2)
    for place, node in enumerate(tasks):
        for tensor in node.outputs:
            if tensor.name in trunk and tensor.name in last_read:
                change[place + 1] += 1
                change[last_read[tensor.name] + 1] -= 1
    crossing = list(itertools.accumulate(change))
    # A cut follows a node of the trunk, so what merely prepares a weight or a mask stays with its reader.
    places = [place for place in range(1, len(tasks)) if tasks[place - 1].outputs[0].name in trunk]
    cuts = {0, len(tasks)}
    for most in range(1, 9):
        bounds = sorted(cuts)
        long = [
            most == 1 or b - a > max(_LONG, len(tasks) // 8) for a, b in itertools.pairwise(bounds) for _ in range(a, b)
        ]
        cuts.update(place for place in places if long[place] and crossing[place] <= most)
    return sorted(cuts)


def block_bounds(cuts: Sequence[int], kinds: Sequence[Hashable], heavy: Sequence[bool]) -> list[int]:
    """Some of the cuts: one for each repeat where the model repeats, and else about the square root of them."""
    segments = [tuple(kinds[a:b]) for a, b in itertools.pairwise(cuts)]
    start, end, period = _longest_repeat(segments, cuts)
    if end > start and cuts[end] - cuts[start] >= cuts[-1] / 2 and sum(heavy[cuts[start] : cuts[start + period]]) > 1:
        inner = list(cuts[start : end + 1 : period])
        return sorted({*_thinned(cuts[: start + 1], heavy), *inner, *_thinned(cuts[end:], heavy)})
    return _thinned(cuts, heavy)


def _longest_repeat(segments: Sequence[Hashable], cuts: Sequence[int]) -> tuple[int, int, int]:
    """The first segment, the one past the last, and the period of the run of repeats with most nodes."""
    best = 0, 0, 1
    for period in range(1, _LONGEST_PERIOD + 1):
        start = 0
        for same, group in itertools.groupby(a == b for a, b in zip(segments, segments[period:], strict=False)):
            length = len(list(group))
            end = start + (length + period) // period * period
            if same and length >= period and cuts[end] - cuts[start] > cuts[best[1]] - cuts[best[0]]:
                best = start, end, period
            start += length
    return best


def _thinned(cuts: Sequence[int], heavy: Sequence[bool]) -> list[int]:
    """The ends, and cuts between them such that each block has about the square root of the heavy nodes."""
    enough = max(2, math.isqrt(sum(heavy[cuts[0] : cuts[-1]])))
    kept, count = [cuts[0]], 0
    for a, b in itertools.pairwise(cuts):
        if count >= enough and any(heavy[a:b]):
            kept.append(a)
            count = 0
        count += sum(heavy[a:b])
    return sorted({*kept, cuts[-1]})
