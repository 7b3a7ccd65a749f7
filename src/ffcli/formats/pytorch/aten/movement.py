"""Views, and the operators that move or repeat elements."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from ffcli.formats.pytorch.aten.table import always, aten
from ffcli.formats.pytorch.lowering import Lowering, Operand, Unsupported, axes_of
from ffcli.formats.pytorch.program import Instruction, TensorMeta
from ffcli.ir.dim import Dim, ceil_divide, product
from ffcli.ir.tensor import Tensor, axis_index, with_size

#: An index from here on means the end, as Python's `sys.maxsize` does.
_FAR = 2**62
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def if_viewable(instruction: Instruction, operand: TensorMeta, result: TensorMeta) -> bool:
    """A reshape is a view unless it merges dimensions that do not lie end to end in memory."""
    layout: list[tuple[Any, Any]] = list(zip(operand.example_shape, operand.strides, strict=False))
    layout = [(size, stride) for size, stride in reversed(layout) if size != 1]
    if any(None in pair for pair in layout) or None in result.example_shape:
        return True
    boundaries = set(itertools.accumulate(reversed(result.example_shape), operator.mul))
    inside = 1
    for (size, stride), (_, outer_stride) in itertools.pairwise(layout):
        inside *= size
        if size * stride != outer_stride and inside not in boundaries:
            return False
    return True


# Reshaping


@aten("view.default _unsafe_view reshape _reshape_alias", view=if_viewable)
def reshape(c: Lowering, x: Tensor, shape: Sequence[Dim], strides: Sequence[Dim] = ()) -> Tensor:
    return c.reshape(x, shape)


@aten("view_as reshape_as", view=if_viewable)
def reshape_as(c: Lowering, x: Tensor, other: Tensor) -> Tensor:
    return c.reshape(x, other.shape)


@aten("flatten ravel", view=if_viewable)
def flatten(c: Lowering, x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    if x.shape and axis_index(start, len(x.shape)) == axis_index(end, len(x.shape)):
        return x
    return c.op("flatten", x, start_axis=start, end_axis=end)


@aten("unflatten", view=always)
def unflatten(c: Lowering, x: Tensor, dim: int, sizes: Sequence[Dim]) -> Tensor:
    axis = axis_index(dim, len(x.shape))
    return c.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@aten("unsqueeze", view=always)
def unsqueeze(c: Lowering, x: Tensor, dim: int) -> Tensor:
    return c.unsqueeze(x, dim)


@aten("squeeze", view=always)
def squeeze(c: Lowering, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """A symbolic size is squeezed if it was 1 for the example, as the rest of the program then assumes."""
    assert c.operand_meta is not None
    return c.squeeze(x, *(axis for axis in axes_of(x, dims) if dims != [] and c.operand_meta.example_shape[axis] == 1))


@aten("atleast_1d.default atleast_2d.default", view=always)
def at_least(c: Lowering, x: Tensor) -> Tensor:
    return c.unsqueeze(x, *range(int(c.name[-2]) - len(x.shape)))


# Reordering


@aten("permute", view=always)
def permute(c: Lowering, x: Tensor, order: Sequence[int]) -> Tensor:
    return c.permute(x, order)


@aten("transpose swapaxes swapdims mT", view=always)
def transpose(c: Lowering, x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return c.permute(x, order)


@aten("t numpy_T", view=always)
def reverse_axes(c: Lowering, x: Tensor) -> Tensor:
    return c.permute(x, range(len(x.shape))[::-1])


@aten("movedim moveaxis", view=always)
def movedim(c: Lowering, x: Tensor, sources: int | Sequence[int], places: int | Sequence[int]) -> Tensor:
    return c.move(x, axes_of(x, sources), axes_of(x, places))


@aten("flip")
def flip(c: Lowering, x: Tensor, dims: Sequence[int]) -> Tensor:
    for axis in dims:
        x = c.op("reverse", x, axis=axis)
    return x


@aten("fliplr flipud")
def flip_one(c: Lowering, x: Tensor) -> Tensor:
    return flip(c, x, [1 if c.name == "fliplr" else 0])


@aten("rot90")
def rot90(c: Lowering, x: Tensor, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    for _ in range(turns % 4):
        x = transpose(c, flip(c, x, dims[1:]), *dims)
    return x


@aten("roll")
def roll(c: Lowering, x: Tensor, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return c.reshape(roll(c, flatten(c, x), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        size = x.shape[axis]
        if not isinstance(size, int) or not isinstance(shift, int):
            x = c.op("take", x, c.binary("mod", c.sub(c.arange(size), shift), size), axis=axis)
        elif size and (cut := -shift % size):
            x = c.concat(c.outputs("split", x, sizes=[cut, size - cut], axis=axis)[::-1], axis)
    return x


@aten("pixel_shuffle")
def pixel_shuffle(c: Lowering, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = c.reshape(x, [*batch, channels, factor, factor, height, width])
    return c.reshape(c.move(blocks, [-4, -3], [-3, -1]), [*batch, channels, height * factor, width * factor])


@aten("pixel_unshuffle")
def pixel_unshuffle(c: Lowering, x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = c.reshape(x, [*batch, channels, height // factor, factor, width // factor, factor])
    shape = [*batch, channels * factor**2, height // factor, width // factor]
    return c.reshape(c.move(blocks, [-3, -1], [-4, -3]), shape)


@aten("channel_shuffle native_channel_shuffle")
def channel_shuffle(c: Lowering, x: Tensor, groups: int) -> Tensor:
    return c.reshape(transpose(c, unflatten(c, x, 1, [groups, -1]), 1, 2), x.shape)


# Parts


def _bound(index: Dim | None) -> Dim | None:
    return None if isinstance(index, int) and abs(index) >= _FAR else index


@aten("slice", view=always)
def slice_(c: Lowering, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return c.slice(x, dim, _bound(start), _bound(end), step)


@aten("narrow.default", view=always)
def narrow(c: Lowering, x: Tensor, dim: int, start: Dim, length: Dim) -> Tensor:
    if isinstance(start, int) and start < 0:
        start = x.shape[dim] + start
    return c.slice(x, dim, start, start + length)


@aten("select", view=always)
def select(c: Lowering, x: Tensor, dim: int, index: Dim) -> Tensor:
    return c.select(x, dim, index)


@aten("slice_scatter")
def slice_scatter(
    c: Lowering, x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if start in (None, 0) and _bound(end) is None and step == 1:
        return c.cast(part)
    return c.op("slice_scatter", x, c.cast(part), axes=[dim], starts=[_bound(start)], ends=[_bound(end)], steps=[step])


@aten("select_scatter")
def select_scatter(c: Lowering, x: Tensor, part: Tensor, dim: int, index: Dim) -> Tensor:
    return slice_scatter(c, x, c.unsqueeze(part, dim), dim, index, None if index == -1 else index + 1)


def _split(c: Lowering, x: Tensor, sizes: Sequence[Dim], dim: int) -> Sequence[Tensor]:
    return [x] if len(sizes) == 1 else c.outputs("split", x, sizes=sizes, axis=dim)


@aten("split split_with_sizes unsafe_split unsafe_split_with_sizes", view=always)
def split(c: Lowering, x: Tensor, size: Dim | list[Dim], dim: int = 0) -> Sequence[Tensor]:
    if isinstance(size, list):
        return _split(c, x, size, dim)
    return _split(c, x, [*[size] * (c.output_count - 1), x.shape[dim] - size * (c.output_count - 1)], dim)


@aten("chunk unsafe_chunk", view=always)
def chunk(c: Lowering, x: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    return split(c, x, ceil_divide(x.shape[dim], chunks), dim)


@aten("tensor_split.sections tensor_split.indices", view=always)
def tensor_split(c: Lowering, x: Tensor, cuts: int | list[Dim], dim: int = 0) -> Sequence[Tensor]:
    if isinstance(cuts, list):
        return [c.slice(x, dim, start, end) for start, end in itertools.pairwise([None, *cuts, None])]
    return _split(c, x, [(x.shape[dim] + cuts - 1 - part) // cuts for part in range(c.output_count)], dim)


@aten("hsplit vsplit dsplit", view=always)
def split_along_named_axis(c: Lowering, x: Tensor, cuts: int | list[Dim]) -> Sequence[Tensor]:
    axis = {"vsplit": 0, "hsplit": min(1, len(x.shape) - 1), "dsplit": 2}[c.name]
    return tensor_split(c, x, cuts, axis)


@aten("unbind", view=always)
def unbind(c: Lowering, x: Tensor, dim: int = 0) -> Sequence[Tensor]:
    return [c.squeeze(part, dim) for part in _split(c, x, [1] * c.output_count, dim)]


@aten("unfold", view=always)
def unfold(c: Lowering, x: Tensor, dim: int, size: Dim, step: Dim, dilation: int = 1) -> Tensor:
    axis = axis_index(dim, len(x.shape))
    windows = (x.shape[axis] - (size - 1) * dilation - 1) // step + 1
    positions = c.add(c.mul(c.arange(windows, rank=2), step), c.mul(c.arange(size), dilation))
    return c.move(c.op("take", x, positions, axis=axis), [axis + 1], [-1])


@aten("as_strided", view=always)
def as_strided(c: Lowering, x: Tensor, shape: Sequence[Dim], strides: Sequence[Dim], offset: Any = None) -> Tensor:
    assert c.operand_meta is not None
    recorded: Any = c.operand_meta
    in_memory = sorted(range(len(x.shape)), key=lambda axis: -recorded.strides[axis])
    extent = 1 + sum((size - 1) * stride for size, stride in zip(recorded.example_shape, recorded.strides, strict=True))
    if extent != product(recorded.example_shape) or (offset is not None and recorded.offset != 0):
        raise Unsupported("its operand does not fill its memory")
    positions = c.cast(offset or 0, "int64")
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        positions = c.add(positions, c.mul(c.arange(size, rank=len(shape) - axis), stride))
    return c.op("take", flatten(c, c.permute(x, in_memory)), positions)


@aten("diagonal", view=always)
def diagonal(c: Lowering, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    rows, columns, sizes = x.shape[first], x.shape[second], c.assembler.sizes
    length = sizes.maximum(0, sizes.minimum(rows - max(-offset, 0), columns - max(offset, 0)))
    positions = c.add(c.mul(c.arange(length), columns + 1), offset if offset >= 0 else -offset * columns)
    return c.op("take", flatten(c, c.move(x, [first, second], [-2, -1]), -2), positions, axis=-1)


@aten("linalg_diagonal", view=always)
def last_diagonal(c: Lowering, x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return diagonal(c, x, offset, dim1, dim2)


@aten("diagonal_scatter as_strided_scatter")
def view_scatter(c: Lowering, x: Tensor, part: Tensor, *view: Any) -> Tensor:
    numbers = c.reshape(c.arange(product(x.shape)), x.shape)
    places = (diagonal if c.name == "diagonal_scatter" else as_strided)(c, numbers, *view)
    return c.reshape(c.op("scatter", flatten(c, x), flatten(c, places), flatten(c, c.cast(part))), x.shape)


@aten("diag_embed")
def diag_embed(c: Lowering, x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    on_diagonal = c.op("equal", c.arange(x.shape[-1], rank=2), c.arange(x.shape[-1]))
    above, below = max(offset, 0), max(-offset, 0)
    square = c.pad(c.where(on_diagonal, c.unsqueeze(x, -1), 0), {-2: (below, above), -1: (above, below)})
    return c.move(square, [-2, -1], [first, second])


@aten("diag")
def diag(c: Lowering, x: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(c, x, offset) if len(x.shape) == 1 else diagonal(c, x, offset)


@aten("fill_diagonal")
def fill_diagonal(c: Lowering, x: Tensor, value: Operand) -> Tensor:
    rows, columns = x.shape
    return c.where(c.op("equal", c.arange(rows, rank=2), c.arange(columns)), value, x)


@aten("triu tril")
def triangle(c: Lowering, x: Tensor, offset: Dim = 0) -> Tensor:
    return c.op(c.name, x, diagonal=offset)


# Joining and repeating


@aten("cat concat concatenate")
def cat(c: Lowering, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """PyTorch passes over an empty vector, whatever the rank of the others."""
    parts = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
    return c.concat([c.cast(part) for part in parts], dim)


@aten("stack")
def stack(c: Lowering, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return c.stack([c.cast(tensor) for tensor in tensors], dim)


@aten("hstack")
def hstack(c: Lowering, tensors: Sequence[Tensor]) -> Tensor:
    return cat(c, [x if x.shape else c.unsqueeze(x, 0) for x in tensors], int(len(tensors[0].shape) > 1))


@aten("vstack row_stack")
def vstack(c: Lowering, tensors: Sequence[Tensor]) -> Tensor:
    return cat(c, [c.unsqueeze(x, *range(2 - len(x.shape))) for x in tensors])


@aten("column_stack")
def column_stack(c: Lowering, tensors: Sequence[Tensor]) -> Tensor:
    return cat(c, [x if len(x.shape) > 1 else c.reshape(x, [-1, 1]) for x in tensors], 1)


@aten("dstack")
def dstack(c: Lowering, tensors: Sequence[Tensor]) -> Tensor:
    matrices = [c.unsqueeze(x, *range(2 - len(x.shape))) for x in tensors]
    return cat(c, [c.unsqueeze(x, 2) if len(x.shape) == 2 else x for x in matrices], 2)


@aten("block_diag")
def block_diag(c: Lowering, tensors: Sequence[Tensor]) -> Tensor:
    blocks = [c.unsqueeze(c.cast(x), *range(2 - len(x.shape))) for x in tensors]
    widths = [block.shape[1] for block in blocks]
    return c.concat([c.pad(x, {1: (sum(widths[:n]), sum(widths[n + 1 :]))}) for n, x in enumerate(blocks)], 0)


@aten("expand broadcast_to", view=always)
def expand(c: Lowering, x: Tensor, shape: Sequence[Dim], implicit: bool = False) -> Tensor:
    return c.broadcast(x, [x.shape[axis] if size == -1 else size for axis, size in enumerate(shape, -len(shape))])


@aten("expand_as", view=always)
def expand_as(c: Lowering, x: Tensor, other: Tensor) -> Tensor:
    return c.broadcast(x, other.shape)


@aten("broadcast_tensors")
def broadcast_tensors(c: Lowering, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    shape = c.common_shape(*(tensor.shape for tensor in tensors))
    return [c.broadcast(tensor, shape) for tensor in tensors]


@aten("meshgrid")
def meshgrid(c: Lowering, tensors: Sequence[Tensor], indexing: str = "ij") -> Sequence[Tensor]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    columns = [c.reshape(x, with_size((1,) * len(axes), axis, -1)) for x, axis in zip(tensors, axes, strict=True)]
    return broadcast_tensors(c, columns)


def _repeated(c: Lowering, x: Tensor, axis: int, times: Dim, *, interleaved: bool) -> Tensor:
    if times == 1:
        return x
    shape = with_size(x.shape, axis, x.shape[axis] * times)
    if x.shape[axis] == 1:
        return c.broadcast(x, shape)
    spread = c.unsqueeze(x, axis + interleaved)
    return c.reshape(c.broadcast(spread, with_size(spread.shape, axis + interleaved, times)), shape)


@aten("repeat tile")
def repeat(c: Lowering, x: Tensor, times: Sequence[Dim]) -> Tensor:
    x = c.unsqueeze(x, *range(len(times) - len(x.shape)))
    for axis, count in enumerate(times, len(x.shape) - len(times)):
        x = _repeated(c, x, axis, count, interleaved=False)
    return x


@aten("repeat_interleave.self_int repeat_interleave.self_Tensor")
def repeat_interleave(c: Lowering, x: Tensor, times: Any, dim: int | None = None, output_size: Any = None) -> Tensor:
    if dim is None:
        x, dim = flatten(c, x), 0
    if not isinstance(times, Tensor):
        return _repeated(c, x, axis_index(dim, len(x.shape)), times, interleaved=True)
    if output_size is None:
        raise Unsupported("the size of its result depends on data")
    ends = c.op("cumsum", c.broadcast(c.cast(times, "int64"), [x.shape[dim]]), axis=0)
    passed = c.cast(c.op("greater_equal", c.arange(output_size, rank=2), ends), "int64")
    return c.op("take", x, c.reduce("sum", passed, [1]), axis=dim)


@aten("pad")
def pad(c: Lowering, x: Tensor, widths: Sequence[Dim], mode: str = "constant", value: float | None = None) -> Tensor:
    """The widths are listed from the last axis to the first."""
    pairs = {-1 - number: (widths[2 * number], widths[2 * number + 1]) for number in range(len(widths) // 2)}
    return c.pad(x, pairs, _PAD_MODES[mode], +(value or 0))


@aten("constant_pad_nd")
def constant_pad(c: Lowering, x: Tensor, widths: Sequence[Dim], value: float = 0) -> Tensor:
    return pad(c, x, widths, value=value)


@aten("reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d")
def edge_pad(c: Lowering, x: Tensor, widths: Sequence[Dim]) -> Tensor:
    return pad(c, x, widths, "reflect" if c.name.startswith("reflection") else "replicate")
