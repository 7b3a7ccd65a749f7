"""Running a node on each device's local shards, by its mapping alone, and holding the result to the whole run's.

The question is whether a parallel graph computes what its sequential twin does. Each node starts from shards, partial
sums and copies that are cut from the whole run's operands. Its tasks run, and their results are put together and
compared. If every node passes, so does the graph; and since no rounding is handed on, a comparison or a floor never
sees two sides of a tie.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ffcli.errors import CannotRun
from ffcli.ir.graph import Graph, Mesh, Node, TaskAxis
from ffcli.ir.shards import LEFT_OUT, LocalShards, Region
from ffcli.ir.tensor import Role, TensorType, spell_shape
from ffcli.lazy import Array
from ffcli.ops.parallel import ParallelOp
from ffcli.run.compare import FLOAT64_TOLERANCE, RESIDUE, Comparison, compare, tolerance
from ffcli.run.inputs.drawing import generator
from ffcli.run.whole import Evaluation, compute, is_folded
from ffcli.text import quote

#: A piece's slice number along each dimension, then its number among the partial sums and among the copies.
Index: TypeAlias = tuple[int, ...]
#: A device's coordinates on the mesh. With no mesh, each piece has a place of its own: its index.
Place: TypeAlias = tuple[int, ...]
Pieces: TypeAlias = Mapping[Place, Array]


class Misplaced(Exception):
    """A piece is not where a mapping or a layout says that it is."""


class Assembled(NamedTuple):
    """A whole tensor, put together from its pieces."""

    array: Array
    #: The sum of the sizes of each element's partial sums, which bounds the error of adding them.
    magnitude: Array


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
    """The piece at a place. Raises `Misplaced` if there is none."""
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
    magnitude = np.zeros(total.shape if tensor.degrees.sum > 1 and total.dtype.kind in "fc" else ())
    with np.errstate(all="ignore"):
        for index, piece in first.items():
            box = Region.of(tensor, index[:-1]).box
            total[box] = total[box] + piece if index[-1] else piece
            if magnitude.shape == total.shape and total.dtype.kind in "fc":
                magnitude[box] += np.abs(piece)
    return Assembled(total, magnitude)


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


def is_in_pieces(graph: Graph, node: Node) -> bool:
    """Whether any of a node's operands or outputs is on more than one device."""
    return any(t.parallel for t in (*graph.operand_types(node), *(tensor.type for tensor in node.outputs)))


def check_pieces(graph: Graph, step: Evaluation, seed: int) -> Iterator[Comparison]:
    """Compare each output of a step with what its tasks make of the operands' pieces."""
    node, mesh = step.node, graph.mesh
    if not all(isinstance(array, np.ndarray) for array in step.results):
        return  # a sequence has no slices or sums, so its tasks are all the whole run
    _check_divisible(step)
    ins = list(map(_sized, graph.operand_types(node), step.operands))
    outs = [_sized(tensor.type, array) for tensor, array in zip(node.outputs, step.results, strict=True)]
    held = [
        scatter(array, tensor, mesh, generator(seed, name)) if isinstance(array, np.ndarray) else None
        for name, tensor, array in zip(node.operands, ins, step.operands, strict=True)
    ]
    name, allowed, residue = node.outputs[0].name, FLOAT64_TOLERANCE, RESIDUE
    if node.op.family == "foreign" or is_folded(node):  # it computes in its own types, not in float64
        allowed = residue = max(allowed, *(tolerance(tensor.dtype) for tensor in (*ins, *outs)))
    try:
        if isinstance(node.op, ParallelOp):
            made: Sequence[Pieces] = [_moved(node.op, held[0] or {}, outs[0], mesh)]
        else:
            made = _computed(step, held, ins, outs, mesh)
        summed = any(tensor.degrees.sum > 1 for tensor in (*ins, *outs))
        for tensor, pieces, kind, expected in zip(node.outputs, made, outs, step.results, strict=True):
            name = tensor.name
            found, magnitude = assemble(pieces, kind, mesh)
            if summed and expected.dtype.kind == "f":  # infinite summands of both signs add up to NaN
                found = np.where(np.isfinite(expected) | np.isfinite(found), found, expected)
            yield compare(name, found, expected, allowed, RESIDUE + residue * np.nan_to_num(magnitude, posinf=0.0))
    except (Misplaced, CannotRun) as error:
        yield Comparison(name, None, allowed, str(error))


def _check_divisible(step: Evaluation) -> None:
    """Refuse a size that depends on the data, and has come out as one that its slices do not divide."""
    for tensor, array in zip(step.node.outputs, step.results, strict=True):
        for size, slices in zip(array.shape, tensor.type.degrees.shard, strict=False):
            if size % slices:
                cause = f"a size of {quote(tensor.name)} came out as {size}, which {slices} slices do not divide"
                raise CannotRun(cause, hint="it depends on the values: try another --seed")


def _sized(tensor: TensorType, array: Array) -> TensorType:
    if not isinstance(array, np.ndarray):
        return tensor
    parallel = tensor.parallel and tensor.parallel._replace(shard=tensor.parallel.shard or (1,) * array.ndim)
    if parallel and parallel.layout and not parallel.layout.shard:  # its rank was unknown until now
        parallel = parallel._replace(layout=parallel.layout._replace(shard=((),) * array.ndim))
    return TensorType(array.shape, tensor.dtype or "", parallel)


def _computed(
    step: Evaluation, held: Sequence[Pieces | None], ins: Sequence[TensorType], outs: Sequence[TensorType], mesh: Mesh
) -> Sequence[Pieces]:
    """Run each task. On a mesh it reads what its own device holds, whichever pieces those are."""
    node = step.node
    made: list[dict[Place, Array]] = [{} for _ in outs]
    for device, task in _tasks(node.mapping, mesh):
        arrays, regions = list(step.operands), [LEFT_OUT] * len(ins)
        for i, pieces in enumerate(held):
            if pieces is not None:
                index = _index(ins[i], node.mapping, task, [axis.inputs[i] for axis in node.mapping])
                arrays[i] = fetch(pieces, device if mesh else index, quote(node.operands[i]))
                regions[i] = Region.of(ins[i], index[:-2])
        indices = [_index(t, node.mapping, task, [a.outputs[i] for a in node.mapping]) for i, t in enumerate(outs)]
        written = [Region.of(tensor, index[:-2]) for tensor, index in zip(outs, indices, strict=True)]
        at = LocalShards(regions, written, step.random)
        for pieces, index, result in zip(made, indices, compute(node.op, at, arrays), strict=True):
            pieces[device if mesh else index] = result
    return made


def _tasks(mapping: Sequence[TaskAxis], mesh: Mesh) -> Iterator[tuple[Place, tuple[int, ...]]]:
    """Each task's device, and its number along each axis of the mapping."""
    if not mesh:
        return (((), task) for task in itertools.product(*(range(axis.degree) for axis in mapping)))
    used = devices(mesh, [name for axis in mapping for name in axis.mesh_axes])
    return ((device, tuple(position(mesh, axis.mesh_axes, device) for axis in mapping)) for device in used)


def _index(tensor: TensorType, mapping: Sequence[TaskAxis], task: Sequence[int], roles: Sequence[Role]) -> Index:
    """The piece of one tensor that a task has, given the tensor's role along each axis of the mapping."""
    index = dict.fromkeys(tensor.degrees.roles, 0)
    for axis, number, role in zip(mapping, task, roles, strict=True):
        index[role] = index[role] * axis.degree + number
    return tuple(index.values())


def _moved(op: ParallelOp, pieces: Pieces, result: TensorType, mesh: Mesh) -> Pieces:
    """What a parallel operator does, which is the only way for data to leave a device."""
    role = op.role(len(result.dims))
    slot, axes = result.degrees.roles.index(role), op.mesh_axes or ()
    moved = {}
    for place, index in places(result, mesh):
        if mesh:
            group, rank = devices(mesh, axes, place), position(mesh, axes, place)
        else:
            first, rank = divmod(index[slot], op.degree) if op.raises else (index[slot] * op.degree, 0)
            group = ((*index[:slot], first + k, *index[slot + 1 :]) for k in range(op.degree))
        sources = (fetch(pieces, source, "its input") for source in group)
        moved[place] = _share(next(sources), role, rank, op.degree) if op.raises else _joined(list(sources), role)
    return moved


def _share(piece: Array, role: Role, rank: int, degree: int) -> Array:
    if isinstance(role, int):
        size = piece.shape[role] // degree
        return piece[(*[slice(None)] * role, slice(rank * size, (rank + 1) * size))]
    return np.zeros_like(piece) if role == "sum" and rank else piece


def _joined(pieces: list[Array], role: Role) -> Array:
    if isinstance(role, int):
        return np.concatenate(pieces, role)
    with np.errstate(all="ignore"):
        return np.asarray(sum(pieces[1:], pieces[0])) if role == "sum" else pieces[0]
