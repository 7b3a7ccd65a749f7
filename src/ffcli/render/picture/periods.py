"""Finding the stretches of a sequence that repeat back to back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Run(NamedTuple):
    """Between `start` and `stop`, which span two periods or more, each token equals the one a period on."""

    start: int
    stop: int
    period: int


def runs(tokens: list[int]) -> Iterator[Run]:
    """Runs that cannot be made longer, shortest period first.

    A run of period p holds two neighbouring multiples of p, so only those are compared: n/p pairs for each p,
    and n log n in all. A pair within a run that is already known is passed over.
    """
    size = len(tokens)
    reach = [0] * size
    for period in range(1, size // 2 + 1):
        anchor = 0
        while anchor + period < size:
            if reach[anchor] > anchor + period:
                anchor = (reach[anchor] - 1) // period * period
            elif tokens[anchor] != tokens[anchor + period]:
                anchor += period
            else:
                start, stop = _extent(tokens, anchor, period)
                if stop - start >= 2 * period:
                    reach[start:stop] = [max(known, stop) for known in reach[start:stop]]
                    yield Run(start, stop, period)
                anchor = (stop - 1) // period * period


def _extent(tokens: list[int], anchor: int, period: int) -> tuple[int, int]:
    twin = anchor + period
    behind = _longest(anchor, lambda i, j: tokens[anchor - j : anchor - i] == tokens[twin - j : twin - i])
    ahead = _longest(len(tokens) - twin, lambda i, j: tokens[anchor + i : anchor + j] == tokens[twin + i : twin + j])
    return anchor - behind, twin + ahead


def _longest(most: int, agree: Callable[[int, int], bool]) -> int:
    """How far two sequences agree, by comparing slices that grow while they do and shrink when they do not."""
    length, stride = 0, 1
    while stride:
        if length + stride <= most and agree(length, length + stride):
            length, stride = length + stride, stride * 2
        else:
            stride //= 2
    return length
