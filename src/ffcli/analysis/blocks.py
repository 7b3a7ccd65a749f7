"""Cutting a model into blocks, such as its layers: the units of recomputation and of pipeline stages.

A block may end where few tensors cross, since those are what a checkpoint keeps and what a stage sends. Among such
cuts, one is taken for each repeat where the model repeats, and elsewhere about the square root of them (Chen et al.,
"Training deep nets with sublinear memory cost", 2016).

These are not the series cuts of `ffcli.sp`, which say that all of one side precedes all of the other. That holds
in the middle of a residual block too, where two tensors cross.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from itertools import pairwise

from ffcli.analysis.repeats import Listing, Repeat, periodic_runs
from ffcli.ir.graph import Node

#: A stretch with no narrow place is cut where least crosses, if it is longer than this and than an eighth of all.
_LONG = 48
_WIDEST = 8


def narrow_cuts(nodes: Sequence[Node], activations: Container[str]) -> list[int]:
    """The positions, 0 and the end among them, that at most one of the tensors in `activations` crosses.

    A long stretch with no such place, as in a U-Net, is cut at its narrowest ones. A cut follows a node that makes
    an activation, so what merely prepares a weight or a mask stays with its reader.
    """
    widths = Listing.of_nodes(nodes, [None] * len(nodes), activations).widths
    longest = max(_LONG, len(nodes) // 8)
    cuts = {0, len(nodes)}
    for width in range(1, _WIDEST + 1):
        for start, stop in pairwise(sorted(cuts)):
            if width > 1 and stop - start <= longest:
                continue
            for position in range(start + 1, stop):
                if widths[position] <= width and nodes[position - 1].outputs[0].name in activations:
                    cuts.add(position)
    return sorted(cuts)


def block_bounds(cuts: Sequence[int], kinds: Sequence[Hashable], heavy: Sequence[bool]) -> list[int]:
    """The cuts at which blocks begin and end. `kinds` and `heavy` (a product, say) have an entry for each node."""
    repeat = longest_repeat(cuts, kinds)
    if repeat is not None:
        start, stop, period = repeat
        is_most_of_the_model = cuts[stop] - cuts[start] >= cuts[-1] / 2
        if is_most_of_the_model and sum(heavy[cuts[start] : cuts[start + period]]) > 1:
            before, after = _thinned(cuts[: start + 1], heavy), _thinned(cuts[stop:], heavy)
            return sorted({*before, *cuts[start : stop + 1 : period], *after})
    return _thinned(cuts, heavy)


def longest_repeat(cuts: Sequence[int], kinds: Sequence[Hashable]) -> Repeat | None:
    """The run of like blocks with most nodes, counted in indices of `cuts`. Wiring is not compared."""
    segments = [tuple(kinds[start:stop]) for start, stop in pairwise(cuts)]
    runs = [run.blocks(0, run.copies) for run in periodic_runs(segments)]
    return max(runs, key=lambda run: cuts[run.stop] - cuts[run.start], default=None)


def _thinned(cuts: Sequence[int], heavy: Sequence[bool]) -> list[int]:
    """The ends, and cuts between them such that each block has about the square root of the heavy nodes."""
    enough = max(2, math.isqrt(sum(heavy[cuts[0] : cuts[-1]])))
    kept, count = [cuts[0]], 0
    for start, stop in pairwise(cuts):
        if count >= enough and any(heavy[start:stop]):
            kept.append(start)
            count = 0
        count += sum(heavy[start:stop])
    return sorted({*kept, cuts[-1]})
