"""Seeded values for the tensors that a graph has none for.

They are chosen to make errors show, not to be a model's first weights: an initializer's zeros and ones
would hide a bias that is added twice.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ffcli.errors import CannotRun
from ffcli.ir.arrays import Values
from ffcli.ir.dtype import BITS, is_float, is_integer
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import integer_shape, spell_shape
from ffcli.lazy import Array
from ffcli.ops.source import Input
from ffcli.run.inputs.uses import Kind, Use, uses
from ffcli.run.whole import is_supplied, narrowed, rounded
from ffcli.text import quote

#: An input with no more elements may well be a setting, such as a speed or a sampling rate.
_FEW = 4
#: The trips of a loop, from one draw to the next.
_COUNTS = (1, 3, 0, 2)


class Draw(NamedTuple):
    """Which of several sets of inputs to draw. Weights are the same in all."""

    number: int = 0
    #: What real numbers are multiplied by.
    scale: float = 1.0
    #: Entries that indices should look up.
    rows: tuple[int, ...] = ()
    #: How large integers may be, if they are plain numbers and not indices or sizes.
    reach: int = 0


class _Recipe(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    is_input: bool
    use: Use


def drawn_values(graph: Graph, seed: int = 0) -> Values:
    """The numbers that `verify` draws for the graph's weights and unkept constants, each in its own type."""
    drawn = SeededValues(graph, seed=seed)

    def read(name: str) -> Array:
        return narrowed(drawn[name], graph.tensors[name].dtype)

    stored = [name for name in drawn if not isinstance(graph.producers[name].op, Input)]
    return Values(lambda: {name: partial(read, name) for name in stored})


class SeededValues(Mapping[str, Array]):
    """An array for each input, weight and unkept constant of some graphs, drawn anew each time it is asked for.

    It follows from the seed, the tensor's name and what the graphs use it as.
    Floating-point values are float64 arrays. An input's are numbers that its type in each graph can hold, and a
    weight's are numbers that its own type and float32 can.
    """

    def __init__(self, *graphs: Graph, seed: int = 0, draw: Draw | None = None) -> None:
        self._seed, self._draw = seed, draw or Draw()
        self._tensors = {
            node.outputs[0].name: node for graph in reversed(graphs) for node in graph.nodes if is_supplied(node.op)
        }
        self._sizes_depend_on_data = any(graph.symbols for graph in graphs)
        self._dtypes: defaultdict[str, list[str]] = defaultdict(list)
        for tensor in (node.outputs[0] for graph in graphs for node in graph.nodes if isinstance(node.op, Input)):
            self._dtypes[tensor.name].append(tensor.dtype)
        self._uses: dict[str, Use] = {}
        #: The inputs that one of the graphs takes with either sign.
        self._signed: set[str] = set()
        for graph in graphs:
            for name, use in uses(graph).items():
                if name not in self._tensors or not is_supplied(graph.producers[name].op):
                    continue
                if use.kind < Kind.POSITIVE and is_float(graph.tensors[name].dtype):
                    self._signed.add(name)
                # A weight must come out as `drawn_values` has it, for which the first graph's use is all there is.
                if name not in self._uses or use.kind == Kind.INDEX or isinstance(self._tensors[name].op, Input):
                    self._uses[name] = use.merged(self._uses.get(name, use))

    def __getitem__(self, name: str) -> Array:
        recipe = self._recipe(name)
        draw = self._draw if recipe.is_input else Draw()
        if recipe.use.kind == Kind.POSITIVE and name in self._signed and draw.number % 2:
            recipe = recipe._replace(use=recipe.use._replace(kind=Kind.PLAIN))  # `sqrt(x)` is not `sqrt(abs(x))`
        random, use = generator(self._seed, f"{name} {draw.number}" if draw.number else name), recipe.use
        if recipe.dtype == "bool" or _is_binary(recipe):
            array = _mask(random, recipe.shape, draw.number)
        elif use.kind == Kind.INDEX or is_integer(recipe.dtype):
            array = _integers(random, recipe, draw)
        elif not is_float(recipe.dtype):
            array = _reals(random, recipe) + 1j * _reals(random, recipe)
        elif not recipe.is_input:
            array = _reals(random, recipe).astype(np.float32)
        elif self._sizes_depend_on_data and math.prod(recipe.shape) <= _FEW:
            array = np.float32(random.uniform(0.5, 1.5, recipe.shape))  # a speed near 0 would make a size huge
        else:
            array = _reals(random, recipe) * draw.scale
            if use.tested:
                array = array * _mask(random, recipe.shape, draw.number)
            if draw.number:
                array = _planted(random, array, sorted(use.marks), draw.number)
            for dtype in filter(is_float, self._dtypes[name]):
                array = rounded(array, dtype)
        return rounded(array, recipe.dtype)

    def use(self, name: str) -> Use:
        """What the graphs use a tensor as."""
        return self._uses.get(name, Use())

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _recipe(self, name: str) -> _Recipe:
        node = self._tensors[name]
        tensor, use = node.outputs[0], self.use(name)
        if (shape := integer_shape(tensor.type.shape)) is None:
            cause = f"no values can be drawn for {quote(name)}, whose shape is {spell_shape(tensor.type.shape)}"
            raise CannotRun(cause, hint="give it a shape, in the file or with --input-shape")
        if BITS[tensor.dtype] is None:
            raise CannotRun(f"no values can be drawn for {quote(name)}, which is of type {tensor.dtype}")
        return _Recipe(shape, tensor.dtype, isinstance(node.op, Input), use)


def generator(seed: int, name: str) -> np.random.Generator:
    """Random numbers that depend on the seed and a name alone, and so not on the order of a graph's nodes."""
    digest = hashlib.sha256(f"{seed} {name}".encode(errors="backslashreplace")).digest()
    return np.random.default_rng(int.from_bytes(digest))


def _is_binary(recipe: _Recipe) -> bool:
    """Whether a tensor is a mask by its use. A wide integer that is tested is one, whatever else it is used for."""
    kind, wide = recipe.use.kind, is_integer(recipe.dtype) and (BITS[recipe.dtype] or 0) > 8
    if wide and kind < Kind.POSITIVE and (recipe.use.tested or kind == Kind.OPAQUE):
        return not recipe.use.marks - {0, 1}
    return kind in (Kind.MASK, Kind.TRUTH)


def _mask(random: np.random.Generator, shape: tuple[int, ...], number: int) -> Array:
    """Mostly true, and true at the start of every row, so that each query has a key to look at.

    A single flag alternates from one draw to the next. Every third draw of a longer mask hides nothing.
    """
    if math.prod(shape) == 1:
        return np.full(shape, number % 2 == 0)
    mask = random.random(shape) < (1 if number % 3 == 2 else 0.65)
    if shape[-1] > 1 and number % 3 != 2:
        mask[..., 0] = True
        if mask.size and mask.all():
            mask.flat[-1] = False
    return mask


def _integers(random: np.random.Generator, recipe: _Recipe, draw: Draw) -> Array:
    bits, (kind, size, marks, _) = BITS[recipe.dtype] or 0, recipe.use
    least = 0 if recipe.dtype.startswith("u") else -(1 << bits - 1)
    limit = least + (1 << bits)
    if kind == Kind.INDEX:
        low, high = least, limit = 0, min(limit, max(int(size), 1))
    elif kind == Kind.LENGTH:
        low, high = least, limit = (int(size) + 1) // 2, int(size) + 1
    elif kind == Kind.COUNT:
        return np.full(recipe.shape, _COUNTS[draw.number % len(_COUNTS)])
    elif kind == Kind.POSITIVE:
        low, high = 1, min(limit, 4)
    elif bits > 8:
        reach = 0 if kind == Kind.OPAQUE else draw.reach or 9 * math.ceil(draw.scale)
        low, high = max(least, -reach), min(limit, max(reach, 1) + 1)
    else:  # these are quantized numbers, and take their whole range
        low, high = least, limit
    numbers = random.integers(low, high, recipe.shape)
    if recipe.is_input:
        exact = sorted({int(mark) for mark in marks})
        near = [*exact, *(mark + step for mark in exact for step in (1, -1))]
        if kind == Kind.INDEX:
            near += draw.rows
        in_range = [n for n in near if max(least, -(2**62)) <= n < min(limit, 2**62)]
        numbers = _planted(random, numbers, in_range, draw.number)
    return np.where(numbers == 0, 1, numbers) if kind == Kind.DIVISOR else numbers


def _planted(random: np.random.Generator, array: Array, marks: Sequence[float], number: int) -> Array:
    """The array with a quarter of its elements replaced by the marks in turn. Each draw starts at the next one."""
    array = np.array(array)
    if marks and array.size:
        places = random.choice(array.size, math.ceil(array.size / 4), replace=False)
        array.flat[places] = np.resize(np.roll(marks, -number), len(places))
    return array


def _reals(random: np.random.Generator, recipe: _Recipe) -> Array:
    shape, kind, size = recipe.shape, recipe.use.kind, recipe.use.size
    if kind == Kind.STEP:
        return random.uniform(0.5, 1.5, shape) / 1024
    if kind == Kind.POSITIVE or (kind in (Kind.GAIN, Kind.DIVISOR) and not recipe.is_input):
        return random.uniform(0.5, 1.5, shape)
    if kind == Kind.EXTREME:
        odd = random.choice([np.nan, np.inf, -np.inf], shape)
        return np.where(random.random(shape) < 0.4, odd, random.laplace(size=shape))
    if recipe.is_input:  # long tails reach the far parts of activations and clips
        return random.laplace(size=shape)
    if kind == Kind.PLAIN and len(shape) < 2:
        return random.uniform(0.5, 1.5, shape)  # it may be a scale or a variance
    # A matrix keeps the variance of what passes through it. Small shifts leave the input's part visible.
    fan_in = {Kind.MATRIX: size, Kind.SHIFT: 25, Kind.TABLE: 1}.get(kind, math.prod(shape) / max(1, *shape, 1))
    return random.standard_normal(shape, np.float32) / np.float32(math.sqrt(fan_in or 1))
