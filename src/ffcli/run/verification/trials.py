"""Choosing the runs that a check is made of: their sizes, and how their inputs are drawn.

One run on small, ordinary inputs misses whatever needs a long sequence, a large number, a size of 1 or the other
branch of a condition. So the first run is followed by others, each aimed at one of those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ffcli.errors import CannotRun, Error
from ffcli.ir.dim import Dim, substitute, symbols
from ffcli.ir.dtype import BITS, is_float, is_integer
from ffcli.ir.graph import Graph
from ffcli.ops.source import Input
from ffcli.run.budget import check_budget, effort, elements
from ffcli.run.inputs.drawing import Draw
from ffcli.run.inputs.sizing import USUAL_FLOOR, Sizing
from ffcli.run.verification.thresholds import (
    Magnitude,
    Threshold,
    highest_branch,
    magnitudes,
    position_symbols,
    size_thresholds,
)
from ffcli.text import listing, quote

#: The effort that any one run may take beside the first, which is a few seconds' worth.
ALLOWANCE = 5 * 10**10

#: Lengths for a model that computes with positions, longest first. Relative positions saturate at about 128.
_LONG = (150, 40)
_LARGE, _SMALL = 16.0, 1 / 64
#: Inputs with few elements are drawn again until there have been this many, in at most so many runs.
_ENOUGH_ELEMENTS, _MOST_REPEATS = 64, 12
#: How many more draws look for a difference in stored numbers that no output has shown.
_MOST_DRAWS = 400
#: How many thresholds that switch a branch get runs of their own.
_MOST_SWITCHES = 3


class Trial(NamedTuple):
    """One run of a check."""

    dims: Mapping[str, int]
    draw: Draw = Draw()
    #: Whether no verdict can be given without it.
    needed: bool = False

    def __str__(self) -> str:
        words = [f"{name}={size}" for name, size in self.dims.items()]
        if self.draw.scale != 1:
            words.append(f"inputs scaled by {self.draw.scale:.3g}")
        if self.draw.reach:
            words.append(f"integers up to {self.draw.reach:,}")
        if not words and self.draw.number:
            return "other inputs"
        return ", ".join(words)


class Trials:
    """The trials for one graph, or for two that are compared. `notes` says what they leave untried."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._graphs, self.sizing = graphs, Sizing(graphs)
        self._free = frozenset(self.sizing.names)
        self.first = Trial(self.sizing.smallest())
        self.notes: list[str] = []
        self._chosen = [self.first]
        self._allowance = max(ALLOWANCE, 1.5 * effort(self.sizing.bind(self.first.dims)))
        shapes = [node.op.shape for g in graphs for node in g.nodes if isinstance(node.op, Input) and node.op.shape]
        self._inputs = [
            node.outputs[0].type
            for graph in self.sizing.bind(self.first.dims)
            for node in graph.nodes
            if isinstance(node.op, Input)
        ]
        #: A flag alternates from one run to the next, so a run that is aimed at something is made twice.
        self._has_flags = any(tensor.dtype == "bool" and elements(tensor) == 1 for tensor in self._inputs)
        #: The symbols that are only ever an input's first size, if there are others.
        self._batch = symbols(shape[0] for shape in shapes) - symbols(size for shape in shapes for size in shape[1:])
        if self._batch.issuperset(self.sizing.names):
            self._batch = frozenset()

    def __iter__(self) -> Iterator[Trial]:
        yield self.first
        if self.sizing.names:
            for trial in self._longer():
                yield trial
                if self._has_flags:
                    yield self._next(trial.dims, needed=trial.needed)
            yield from self._at(dict.fromkeys(self.sizing.names, 1))
        if len(self._graphs) > 1:
            yield from self._other_values()

    def aimed_at(self, place: Sequence[int]) -> Iterator[Trial]:
        """Trials that reach one element of a stored tensor, be it looked up by an input or by a position."""
        yield self._next(self.first.dims, Draw(rows=tuple(place)))
        for index in sorted(set(place)):
            floors = {name: 1 if name in self._batch else index + 2 for name in self.sizing.names}
            yield from self._at(floors, allowance=10 * self._allowance, rows=tuple(place))

    def more(self) -> Iterator[Trial]:
        """As many further draws as are cheap, for models that are known to differ inside.

        A unit behind a ReLU, or an expert, may be active for few inputs, and a sum may seldom lie between two bounds.
        """
        bounds = _highest(each.size for each in self._unshared_magnitudes if not each.of_integers)
        scales = itertools.cycle([1.0, 1 / 8, *(bound / 4 for bound in bounds)])
        count = min(_MOST_DRAWS, int(ALLOWANCE / 4 / effort(self.sizing.bind(self.first.dims))))
        for scale in itertools.islice(scales, count):
            yield self._next(self.first.dims, Draw(scale=scale))

    @cached_property
    def _unshared_magnitudes(self) -> set[Magnitude]:
        ours, theirs = map(magnitudes, self._graphs)
        return ours ^ theirs

    def _next(self, dims: Mapping[str, int], draw: Draw | None = None, *, needed: bool = False) -> Trial:
        self._chosen.append(Trial(dims, (draw or Draw())._replace(number=len(self._chosen)), needed))
        return self._chosen[-1]

    def _at(self, floors: Mapping[str, int], allowance: float = 0, rows: tuple[int, ...] = ()) -> list[Trial]:
        """A trial from these floors up, unless its sizes are impossible, tried already, or too much work."""
        dims = self.sizing.from_floors(floors)
        if dims is None or any(trial.dims == dims for trial in self._chosen) or not self._affords(dims, allowance):
            return []
        return [self._next(dims, Draw(rows=rows))]

    def _affords(self, dims: Mapping[str, int], allowance: float = 0) -> bool:
        try:
            check_budget(graphs := self.sizing.bind(dims))
        except CannotRun:
            return False
        return effort(graphs) <= (allowance or self._allowance)

    def _longer(self) -> Iterator[Trial]:
        """Sizes past the models' thresholds, sizes right at those that switch a branch, and a long sequence."""
        each = [size_thresholds(graph) for graph in self._graphs]
        shared = set.intersection(*({threshold.limit for threshold in own} for own in each))
        thresholds = [t for own in each for t in own if t.size != 0 and symbols([t.size]) <= self._free]
        yield from self._past(thresholds, shared)
        switches = sorted((t for t in thresholds if t.switches), key=lambda t: (t.limit in shared, t.limit))
        for threshold in switches[:_MOST_SWITCHES]:
            for length in (threshold.limit, threshold.limit + 1):
                yield from self._at(self._floors(length, symbols([threshold.size])))
        positions = frozenset().union(*(names for g in self._graphs for names in position_symbols(g).values()))
        for length in _LONG if (lengths := (positions - self._batch) & self._free) else ():
            if any(min(trial.dims[name] for name in lengths) >= length for trial in self._chosen):
                break
            yield from self._at(self._floors(length, lengths))

    def _past(self, thresholds: Sequence[Threshold], shared: set[int]) -> Iterator[Trial]:
        """One run past the highest threshold does for the lower ones too. `shared` are the limits of both models."""
        reaches = {threshold: self._floor_past(threshold) for threshold in thresholds}
        skipped = []
        for threshold in sorted(thresholds, key=lambda threshold: -reaches[threshold]):
            if not reaches[threshold] or any(_passes(trial.dims, threshold) for trial in self._chosen):
                continue
            dims = self.sizing.from_floors(self._floors(reaches[threshold], symbols([threshold.size])))
            if dims is None or not _passes(dims, threshold):  # another symbol may have to be at least as large
                dims = self.sizing.from_floors(self._floors(reaches[threshold], self._free))
            if dims is None or not _passes(dims, threshold, margin=0) or any(t.dims == dims for t in self._chosen):
                continue  # the models' constraints keep it out of reach
            if threshold.certain and threshold.limit not in shared:
                yield self._next(dims, needed=not self._affords(dims))
            elif self._affords(dims):
                yield self._next(dims)
            elif threshold.certain:
                skipped.append(threshold)
        if skipped:
            numbers = listing(dict.fromkeys(f"{t.limit:,} in node {quote(t.node)}" for t in skipped), 3)
            self.notes.append(f"No size went past {numbers}, which takes long; --dim sets a size.")

    def _floors(self, length: int, names: frozenset[str]) -> dict[str, int]:
        """`length` for these symbols. A batch is small, to make room, unless there is nothing else to lengthen."""
        long = names - self._batch or names
        others = {
            name: (2 if length < _LONG[0] else 1) if name in self._batch else USUAL_FLOOR for name in self.sizing.names
        }
        return others | dict.fromkeys(long, length)

    def _floor_past(self, threshold: Threshold) -> int:
        """The least value of its symbols that takes a size well past its threshold, or 0 if none does."""

        def passes(length: int) -> bool:
            return _passes(self._floors(length, symbols([threshold.size])), threshold)

        high = next((1 << power for power in range(26) if passes(1 << power)), 0)
        low = high // 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if passes(middle) else (middle, high)
        return high

    def _other_values(self) -> Iterator[Trial]:
        """Large inputs reach clips and the tails of activations, and small ones each `eps`."""
        larger = self.sizing.from_floors({name: size + 1 for name, size in self.first.dims.items()})
        dims = larger if larger is not None and self._affords(larger) else self.first.dims
        graphs = self.sizing.bind(self.first.dims)
        dtypes = {tensor.type.dtype or "" for graph in graphs for tensor in graph.tensors.values()}
        # Large inputs overflow the types with a short range, in models that are right for the inputs that they get.
        short = any(is_float(dtype) and dtype != "bfloat16" and (BITS[dtype] or 0) < 32 for dtype in dtypes)
        fewest = min((max(elements(tensor), 1) for tensor in self._inputs), default=_ENOUGH_ELEMENTS)
        repeats = min(math.ceil(_ENOUGH_ELEMENTS / fewest), _MOST_REPEATS, int(ALLOWANCE / 100 / effort(graphs)))

        yield self._next(dims, Draw(scale=1.0 if short else _LARGE))
        for draw in self._past_magnitudes(with_shared=not short):
            for _ in range(max(repeats, 2 if self._has_flags else 1)):
                yield self._next(self.first.dims, draw)
        if any(is_float(tensor.dtype) for tensor in self._inputs):
            yield self._next(self.first.dims, Draw(scale=_SMALL))
        while sum(trial.draw.scale == 1 for trial in self._chosen) < repeats or len(self._chosen) < 3:
            yield self._next(self.first.dims)

    def _past_magnitudes(self, *, with_shared: bool) -> Iterator[Draw]:
        """Inputs past the bounds that only one model has, and perhaps past the highest comparison in either."""
        if any(is_integer(tensor.dtype) for tensor in self._inputs):
            for size in _highest(each.size for each in self._unshared_magnitudes if each.of_integers):
                yield Draw(reach=4 * int(size))
        if any(is_float(tensor.dtype) for tensor in self._inputs):
            bounds = _highest(each.size for each in self._unshared_magnitudes if not each.of_integers)
            if with_shared and (branch := max(map(highest_branch, self._graphs))) > max([_LARGE, *bounds]):
                bounds.append(2 * branch)
            yield from (Draw(scale=bound if bound > _LARGE else bound**2) for bound in bounds)


def _highest(bounds: Iterable[float]) -> list[float]:
    """The few bounds that get a run each. Ordinary inputs are past the small ones."""
    return sorted(bound for bound in bounds if bound > 2)[-3:]


def _passes(dims: Mapping[str, int], threshold: Threshold, margin: int = 2) -> bool:
    """Whether a size is past its threshold, with a few positions to spare."""
    try:
        size: Dim = substitute(threshold.size, dims)
    except Error:  # a division by zero
        return False
    return isinstance(size, int) and size > threshold.limit + margin
