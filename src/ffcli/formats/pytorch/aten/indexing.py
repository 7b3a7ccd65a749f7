"""Reading and writing by tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Operand, Unsupported, promoted
from ffcli.ir.dim import Dim, product
from ffcli.ir.dtype import is_float
from ffcli.ir.tensor import Shape, Tensor, axis_index, with_size
from ffcli.ops.reshaping import Reshaping
from ffcli.ops.source import Arange

_REDUCTIONS = {"add": "sum", "sum": "sum", "multiply": "prod", "prod": "prod", "amax": "max", "amin": "min"}
_MASKS = ("bool", "uint8")


class _Advanced(NamedTuple):
    """An index such as `x[:, rows, columns]`, with each mask replaced by the positions at which it is true."""

    axes: list[int]
    indices: list[Tensor]
    #: The shape that the indices broadcast to.
    shape: Shape

    @classmethod
    def of(cls, c: Lowering, given: Sequence[Tensor | None]) -> _Advanced:
        expanded: list[Tensor | None] = []
        for index in given:
            expanded += nonzero_numpy(c, index) if index and index.dtype in _MASKS else [index]
        axes = [axis for axis, index in enumerate(expanded) if index]
        indices = [c.cast(index, "int64") for index in expanded if index]
        return cls(axes, indices, c.common_shape(*(index.shape for index in indices)))

    @property
    def place(self) -> int:
        """Where the indices' dimensions go in the result: in place of adjacent axes, and otherwise first."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def coordinates(self, c: Lowering, skipped: int = 0) -> Tensor:
        return c.stack([c.broadcast(index, self.shape) for index in self.indices[skipped:]], -1)


def _counts_along_batch(c: Lowering, index: Tensor, size: Dim, shape: Shape) -> bool:
    """Whether `index` is `arange(size)` along the first axis of `shape`, as in `x[arange(len(x)), positions]`."""
    if not shape or index.shape != (size, *[1] * (len(shape) - 1)) or shape[0] != size:
        return False
    node = c.producers[index.name]
    while isinstance(node.op, Reshaping):
        node = c.producers[node.inputs[0]]
    return isinstance(node.op, Arange) and (node.op.start, node.op.step) == (0, 1)


@aten("index _unsafe_index")
def index(c: Lowering, x: Tensor, given: Sequence[Tensor | None]) -> Tensor:
    found = _Advanced.of(c, given)
    if len(found.axes) == 1:
        return c.op("take", x, found.indices[0], axis=found.axes[0])
    x = c.move(x, found.axes, range(len(found.axes)))
    batch_axes = int(_counts_along_batch(c, found.indices[0], x.shape[0], found.shape))
    y = c.op("gather_nd", x, found.coordinates(c, skipped=batch_axes), batch_axes=batch_axes)
    return c.move(y, range(len(found.shape)), range(found.place, found.place + len(found.shape)))


@aten("index_put _unsafe_index_put")
def index_put(
    c: Lowering, x: Tensor, given: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values = c.cast(values, x.dtype)
    *whole, last = given
    if last and last.dtype in _MASKS and not any(whole):
        after = len(x.shape) - len(whole) - len(last.shape)
        if product(values.shape[: max(len(values.shape) - after, 0)]) == 1:  # every position gets the same values
            values = c.reshape(values, values.shape[len(values.shape) - after :] if after else ())
            mask = c.unsqueeze(last, *range(-after, 0))
            return c.where(mask, c.add(x, values) if accumulate else values, x, x.dtype)

    found = _Advanced.of(c, given)
    front, rank = range(len(found.axes)), len(found.shape)
    table = c.move(x, found.axes, front)
    rest = table.shape[len(found.axes) :]
    shape = (*rest[: found.place], *found.shape, *rest[found.place :])
    values = c.broadcast(c.squeeze(values, *range(len(values.shape) - len(shape))), shape)
    updates = c.move(values, range(found.place, found.place + rank), range(rank))
    written = c.op("scatter_nd", table, found.coordinates(c), updates, reduce="sum" if accumulate else None)
    return c.move(written, front, found.axes)


@aten("index_select")
def index_select(c: Lowering, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return c.op("take", x, c.reshape(indices, [product(indices.shape)]), axis=dim)


@aten("take")
def take(c: Lowering, x: Tensor, indices: Tensor) -> Tensor:
    return c.op("take", c.reshape(x, [product(x.shape)]), indices)


@aten("gather")
def gather(c: Lowering, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    return c.op("gather", x, indices, axis=dim)


@aten("take_along_dim")
def take_along_dim(c: Lowering, x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return take(c, x, c.reshape(indices, [product(indices.shape)]))
    shape = c.common_shape(with_size(x.shape, dim, 1), indices.shape)
    return gather(c, c.broadcast(x, with_size(shape, dim, x.shape[dim])), dim, c.broadcast(indices, shape))


@aten("scatter")
def scatter(c: Lowering, x: Tensor, dim: int, indices: Tensor, source: Operand, reduce: str | None = None) -> Tensor:
    if isinstance(source, Tensor) and source.shape:
        for axis, size in enumerate(indices.shape):  # PyTorch reads as much of the source as there are indices
            source = c.slice(source, axis, None, size)
    updates = c.full(indices.shape, source, x.dtype)
    return c.op("scatter", x, indices, updates, axis=dim, reduce=reduce and _REDUCTIONS[reduce])


@aten("scatter_add")
def scatter_add(c: Lowering, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(c, x, dim, indices, source, "sum")


@aten("scatter_reduce")
def scatter_reduce(
    c: Lowering, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if not include_self:  # start from what changes nothing: any one of the updates will do for an extreme
        x = scatter(c, x, dim, indices, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    if reduce != "mean":
        return scatter(c, x, dim, indices, source, reduce)
    if not is_float(x.dtype):
        raise Unsupported("it takes the mean of integers")
    counts = scatter(c, c.full(x.shape, int(include_self)), dim, indices, 1, "sum")
    return c.div(scatter(c, x, dim, indices, source, "sum"), c.op("clip", counts, min=1))


def _slices_at(x: Tensor, dim: int, indices: Tensor) -> list[Tensor | None]:
    return [*[None] * axis_index(dim, len(x.shape)), indices]


@aten("index_add")
def index_add(c: Lowering, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Operand = 1) -> Tensor:
    return index_put(c, x, _slices_at(x, dim, indices), c.mul(source, alpha), accumulate=True)


@aten("index_copy index_fill")
def index_copy(c: Lowering, x: Tensor, dim: int, indices: Tensor, source: Operand) -> Tensor:
    return index_put(c, x, _slices_at(x, dim, indices), c.cast(source))


@aten("index_reduce")
def index_reduce(c: Lowering, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, **how: bool) -> Tensor:
    along = c.reshape(indices, with_size((1,) * len(x.shape), dim, -1))
    return scatter_reduce(c, x, dim, c.broadcast(along, source.shape), source, reduce, **how)


@aten("nonzero argwhere")
def nonzero(c: Lowering, x: Tensor) -> Tensor:
    return c.op("nonzero", x)


@aten("nonzero_numpy where.default")
def nonzero_numpy(c: Lowering, x: Tensor) -> list[Tensor]:
    positions = c.op("nonzero", x)
    return [c.select(positions, 1, axis) for axis in range(len(x.shape))]


@aten("masked_select")
def masked_select(c: Lowering, x: Tensor, mask: Tensor) -> Tensor:
    shape = c.common_shape(x.shape, mask.shape)
    return index(c, c.broadcast(x, shape), [c.broadcast(mask, shape)])


@aten("masked_scatter")
def masked_scatter(c: Lowering, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The nth true position takes the nth element of the source."""
    shape = c.common_shape(x.shape, mask.shape)
    flat = c.reshape(c.cast(c.broadcast(mask, shape), "int64"), [product(shape)])
    ranks = c.reshape(c.sub(c.op("cumsum", flat, axis=0), 1), shape)
    return c.where(mask, take(c, source, ranks), x)


@aten("one_hot")
def one_hot(c: Lowering, x: Tensor, classes: Dim = -1) -> Tensor:
    if classes == -1:
        raise Unsupported("the number of classes depends on data")
    return c.cast(c.op("equal", c.unsqueeze(x, -1), c.arange(classes)))


@aten("histc")
def histc(c: Lowering, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high:
        raise Unsupported("its range depends on data")
    x = c.cast(c.reshape(x, [product(x.shape)]), promoted(x, 1.0))
    inside = c.op("logical_and", c.binary("greater_equal", x, low), c.binary("less_equal", x, high))
    places = c.op("clip", c.div(c.mul(c.sub(x, low), bins), high - low), min=0, max=bins - 1)
    return c.op("scatter", c.full([bins], 0), c.cast(places, "int64"), c.cast(inside), reduce="sum")


@aten("searchsorted")
def searchsorted(
    c: Lowering, ordered: Tensor, x: Operand, right: bool = False, side: str | None = None, out_int32: bool = False
) -> Tensor:
    dtype = promoted(ordered, x)
    ordered = c.unsqueeze(ordered, -2) if len(ordered.shape) > 1 else ordered
    relation = "less_equal" if right or side == "right" else "less"
    before = c.op(relation, c.cast(ordered, dtype), c.unsqueeze(c.cast(x, dtype), -1))
    return c.reduce("sum", c.cast(before), [-1])


@aten("bucketize")
def bucketize(c: Lowering, x: Operand, boundaries: Tensor, **how: Any) -> Tensor:
    return searchsorted(c, boundaries, x, **how)


@aten("embedding")
def embedding(
    c: Lowering, table: Tensor, indices: Tensor, *of_gradients: Any, aggregation: str | None = None
) -> Tensor:
    rows, features = table.shape
    attrs = {"num_embeddings": rows, "embedding_dim": features, "dtype": table.dtype, "aggregation": aggregation}
    return c.op("embedding", indices, table, **attrs)


@aten("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    c: Lowering,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
) -> Tensor:
    reduce = ("sum", "mean", "amax")[mode]
    if padding_index not in (None, -1):
        raise Unsupported("it has a padding index")
    starts = c.producers[offsets.name].op
    if isinstance(starts, Arange) and weights is None and reduce != "amax" and not include_last_offset:
        return embedding(c, table, c.reshape(indices, [-1, starts.step]), aggregation=reduce)  # bags of one length

    rows = embedding(c, table, indices)
    if weights is not None:
        rows = c.mul(rows, c.unsqueeze(c.cast(weights), -1))
    offsets = c.slice(offsets, 0, None, -1 if include_last_offset else None)
    opened = scatter(c, c.full([indices.shape[0] + 1], 0, "int64"), 0, offsets, 1, "sum")
    bags = c.sub(c.op("cumsum", c.slice(opened, 0, None, indices.shape[0]), axis=0), 1)
    empty = c.full([offsets.shape[0], table.shape[1]], 0)
    return scatter_reduce(c, empty, 0, c.broadcast(c.unsqueeze(bags, 1), rows.shape), rows, reduce, include_self=False)
