"""Seeded values for the tensors that a graph has none for.

They are chosen to make errors show, not to be a model's first weights: an initializer's zeros and ones
would hide a bias that is added twice.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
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
from ffcli.run.uses import Kind, Use, uses
from ffcli.run.whole import is_supplied, narrowed, widened
from ffcli.text import quote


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

    It follows from the seed, the tensor's name and what the first graph to have that name uses it as.
    Floating-point values are float64 arrays of numbers that float32 can hold.
    """

    def __init__(self, *graphs: Graph, seed: int = 0) -> None:
        self._seed = seed
        self._tensors = {
            node.outputs[0].name: node for graph in reversed(graphs) for node in graph.nodes if is_supplied(node.op)
        }
        self._uses: dict[str, Use] = {}
        for graph in graphs:
            for name, use in uses(graph).items():
                if name in self._tensors and (name not in self._uses or use.kind == Kind.INDEX):
                    self._uses[name] = use.merged(self._uses.get(name, use))

    def __getitem__(self, name: str) -> Array:
        recipe, random = self._recipe(name), generator(self._seed, name)
        if recipe.dtype == "bool" or recipe.use.kind == Kind.MASK:
            array = _mask(random, recipe.shape)
        elif recipe.use.kind == Kind.INDEX or is_integer(recipe.dtype):
            array = _integers(random, recipe)
        elif is_float(recipe.dtype):
            array = _reals(random, recipe).astype(np.float32)
        else:
            array = _reals(random, recipe) + 1j * _reals(random, recipe)
        return widened(array, recipe.dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _recipe(self, name: str) -> _Recipe:
        node = self._tensors[name]
        tensor, use = node.outputs[0], self._uses.get(name, Use())
        if (shape := integer_shape(tensor.type.shape)) is None:
            cause = f"no values can be drawn for {quote(name)}, whose shape is {spell_shape(tensor.type.shape)}"
            raise CannotRun(cause, hint="give it a shape, in the file or with --input-shape")
        if BITS[tensor.dtype] is None:
            raise CannotRun(f"no values can be drawn for {quote(name)}, which is of type {tensor.dtype}")
        if isinstance(node.op, Input) and is_mask_name(name):
            use = use.merged(Use(Kind.MASK))
        return _Recipe(shape, tensor.dtype, isinstance(node.op, Input), use)


def is_mask_name(name: str) -> bool:
    """Exporters turn a mask of 0 and 1 into scores by plain arithmetic, so only its name gives it away."""
    return "mask" in name.lower()


def generator(seed: int, name: str) -> np.random.Generator:
    digest = hashlib.sha256(f"{seed} {name}".encode(errors="backslashreplace")).digest()
    return np.random.default_rng(int.from_bytes(digest))


def _mask(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Mostly true, and true at the start of every row, so that each query has a key to look at."""
    mask = np.asarray(random.random(shape) < 0.65)
    if mask.ndim and shape[-1] > 1:
        mask[..., 0] = True
        if mask.size and mask.all():
            mask.flat[-1] = False
    return mask


def _integers(random: np.random.Generator, recipe: _Recipe) -> Array:
    bits, kind = BITS[recipe.dtype] or 0, recipe.use.kind
    low = 0 if recipe.dtype.startswith("u") else -(1 << bits - 1)
    high = low + (1 << bits)
    if kind == Kind.INDEX:
        low, high = 0, min(high, max(int(recipe.use.size), 1))
    elif kind == Kind.POSITIVE:
        low, high = 1, min(high, 4)
    elif bits > 8:  # narrower ones are quantized numbers, and take their whole range
        low, high = (0, 2) if kind == Kind.OPAQUE else (max(low, -9), 10)
    numbers = random.integers(low, high, recipe.shape)
    return np.where(numbers == 0, 1, numbers) if kind == Kind.DIVISOR else numbers


def _reals(random: np.random.Generator, recipe: _Recipe) -> Array:
    shape, (kind, size) = recipe.shape, recipe.use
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
