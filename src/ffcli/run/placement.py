"""Where a tensor's pieces lie: cutting an array into them, and putting one together from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ffcli.ir.graph import Mesh
from ffcli.ir.piece import Region
from ffcli.ir.tensor import TensorType, spell_shape
from ffcli.lazy import Array

#: A piece's slice number along each dimension, then its number among the partial sums and among the copies.
Index: TypeAlias = tuple[int, ...]
#: A device's coordinates on the mesh. With no mesh, each piece has a place of its own: its index.
Place: TypeAlias = tuple[int, ...]
Pieces: TypeAlias = Mapping[Place, Array]


class Misplaced(Exception):
    """A piece is not where a mapping or a layout says that it is."""


class Assembled(NamedTuple):
    array: Array
    #: The sum of the sizes of each element's partial sums, which bounds the error of adding them.
    bulk: Array


def devices(mesh: Mesh, axes: Sequence[str], start: Place | None = None) -> Iterator[Place]:
    """The devices that differ from `start`, by default the first, only along `axes`. Earlier axes are outer."""
    size, origin = dict(mesh), dict(zip(dict(mesh), start or (0,) * len(mesh), strict=True))
    for point in itertools.product(*(range(size[axis]) for axis in axes)):
        yield tuple((origin | dict(zip(axes, point, strict=True))).values())


def position(mesh: Mesh, axes: Sequence[str], device: Place) -> int:
    """A device's number along `axes` taken together."""
    size, at, number = dict(mesh), dict(zip(dict(mesh), device, strict=True)), 0
    for axis in axes:
        number = number * size[axis] + at[axis]
    return number


def places(tensor: TensorType, mesh: Mesh) -> Iterator[tuple[Place, Index]]:
    """Where each piece is. The first copy of a piece comes ahead of the others."""
    parallel = tensor.degrees
    if not mesh:
        yield from ((index, index) for index in itertools.product(*(range(parallel.degree(r)) for r in parallel.roles)))
        return
    axes = [parallel.axes(role) for role in parallel.roles]
    for device in devices(mesh, [axis for group in axes for axis in group]):
        yield device, tuple(position(mesh, group, device) for group in axes)


def scatter(array: Array, tensor: TensorType, mesh: Mesh, random: np.random.Generator) -> Pieces:
    """An array in pieces. Partial sums are uneven and of both signs, so that only linear operators pass them."""
    summands = _summands(array, tensor.degrees.sum, random)
    return {place: summands[index[-2]][Region.of(tensor, index[:-2]).box] for place, index in places(tensor, mesh)}


def fetch(pieces: Pieces, place: Place, what: str) -> Array:
    if place not in pieces:
        raise Misplaced(f"there is no piece of {what} at {list(place)}")
    return pieces[place]


def assemble(pieces: Pieces, tensor: TensorType, mesh: Mesh) -> Assembled:
    """The array that some pieces stand for. Copies must be the same to the last bit."""
    first: dict[Index, Array] = {}
    for place, index in places(tensor, mesh):
        piece, size = fetch(pieces, place, "it"), Region.of(tensor, index[:-2]).size
        if piece.shape != size:
            raise Misplaced(f"the piece at {list(place)} is {spell_shape(piece.shape)}, not {spell_shape(size)}")
        original: Array = first.setdefault(index[:-1], piece)
        if original is not piece and not np.array_equal(original, piece, equal_nan=piece.dtype.kind in "fc"):
            raise Misplaced(f"the piece at {list(place)} differs from the one that it should be a copy of")
    total = np.zeros(Region.of(tensor).size, piece.dtype)
    bulk = np.zeros(total.shape if tensor.degrees.sum > 1 and total.dtype.kind in "fc" else ())
    with np.errstate(all="ignore"):
        for index, piece in first.items():
            box = Region.of(tensor, index[:-1]).box
            total[box] = total[box] + piece if index[-1] else piece
            if bulk.shape == total.shape and total.dtype.kind in "fc":
                bulk[box] += np.abs(piece)
    return Assembled(total, bulk)


def _summands(array: Array, count: int, random: np.random.Generator) -> list[Array]:
    if count == 1:
        return [array]
    shape = (count - 1, *array.shape)
    if array.dtype.kind in "fc":
        # Each element's own size sets its noise, so that a mask's huge numbers do not drown the rest.
        sizes = np.nan_to_num(np.abs(array), posinf=0.0)
        floor = np.minimum(sizes, 1).mean() if sizes.any() else 1.0
        noise = random.standard_normal(shape) * (np.minimum(sizes, 1e300) + floor) * (2 / math.sqrt(count))
    else:
        noise = random.integers(-9, 10, shape)
    with np.errstate(all="ignore"):
        return [np.asarray(part).astype(array.dtype, copy=False) for part in (array - _total(noise, array), *noise)]


def _total(noise: Array, like: Array) -> Array:
    return np.asarray(noise.sum(0)).astype(like.dtype, copy=False)
