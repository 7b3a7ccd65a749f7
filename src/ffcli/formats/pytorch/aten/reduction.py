"""Sums, extremes, statistics, norms and orderings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from ffcli.formats.pytorch.aten.elementwise import absolute
from ffcli.formats.pytorch.aten.movement import diagonal
from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Unsupported, axes_of
from ffcli.ir.dim import Dim, product
from ffcli.ir.tensor import MAX_RANK, Tensor, axis_index

Dims: TypeAlias = int | Sequence[int] | None

_KINDS = {"amax": "max", "amin": "min", "any": "max", "all": "min"}


@aten("sum mean prod amax amin any all max.default min.default")
def reduce(c: Lowering, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if c.name in ("any", "all"):
        x = c.cast(x, "bool")
    return c.reduce(_KINDS.get(c.name, c.name), c.cast(x), axes_of(x, dims), keepdim)


@aten("nansum")
def nansum(c: Lowering, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return c.reduce("sum", c.where(c.op("isnan", x), 0, x), axes_of(x, dims), keepdim)


@aten("nanmean")
def nanmean(c: Lowering, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return c.div(nansum(c, x, dims, keepdim), c.reduce("sum", c.cast(c.op("equal", x, x)), axes_of(x, dims), keepdim))


@aten("count_nonzero")
def count_nonzero(c: Lowering, x: Tensor, dims: Dims = None) -> Tensor:
    return c.reduce("sum", c.cast(c.cast(x, "bool")), axes_of(x, dims))


@aten("trace")
def trace(c: Lowering, x: Tensor) -> Tensor:
    return c.reduce("sum", c.cast(diagonal(c, x)), [0])


@aten("max.dim min.dim")
def extreme(c: Lowering, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    ordered = c.cast(x, "int32") if x.dtype == "bool" else x
    return [c.reduce(c.name, x, [dim], keepdim), c.op(f"arg{c.name}", ordered, axis=dim, keepdims=keepdim)]


@aten("aminmax")
def aminmax(c: Lowering, x: Tensor, dim: Dims = None, keepdim: bool = False) -> list[Tensor]:
    return [c.reduce(kind, x, axes_of(x, dim), keepdim) for kind in ("min", "max")]


@aten("argmax argmin")
def place_of_extreme(c: Lowering, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is not None:
        return c.op(c.name, x, axis=dim, keepdims=keepdim)
    return c.reshape(c.op(c.name, c.reshape(x, [product(x.shape)])), [1] * len(x.shape) * keepdim)


@aten("cumsum cumprod")
def running(c: Lowering, x: Tensor, dim: int) -> Tensor:
    return c.op(c.name, c.cast(x), axis=dim)


@aten("cummax cummin logcumsumexp")
def running_by_prefixes(c: Lowering, x: Tensor, dim: int) -> Tensor:
    """Each prefix is reduced by itself, which takes the square of the length."""
    last = c.move(x, [dim], [-1])
    in_prefix = c.op("greater_equal", c.arange(last.shape[-1], rank=2), c.arange(last.shape[-1]))
    outside = -math.inf if c.name == "logcumsumexp" else c.unsqueeze(last, -1)
    prefixes = c.where(in_prefix, c.unsqueeze(last, -2), outside)
    y = logsumexp(c, prefixes, -1) if c.name == "logcumsumexp" else c.reduce(c.name[3:], prefixes, [-1])
    return c.move(y, [-1], [dim])


@aten("diff")
def diff(c: Lowering, x: Tensor, times: int = 1, dim: int = -1, before: Any = None, after: Any = None) -> Tensor:
    x = c.concat([c.cast(part) for part in (before, x, after) if part], dim)
    if times > MAX_RANK:
        raise Unsupported(f"it takes more than {MAX_RANK} differences")
    for _ in range(times):
        later, earlier = c.slice(x, dim, 1), c.slice(x, dim, None, -1)
        x = c.op("bitwise_xor" if x.dtype == "bool" else "sub", later, earlier)
    return x


@aten("logsumexp special_logsumexp")
def logsumexp(c: Lowering, x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    x, axes = c.cast(x), axes_of(x, dims)
    largest = c.op("nan_to_num", c.detach(c.reduce("max", x, axes, True)), posinf=0, neginf=0)
    y = c.add(c.op("log", c.reduce("sum", c.op("exp", c.sub(x, largest)), axes, True)), largest)
    return y if keepdim else c.squeeze(y, *axes)


@aten("var std var_mean std_mean")
def spread(
    c: Lowering, x: Tensor, dims: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> list[Tensor]:
    if isinstance(dims, bool):  # the overload that takes only `unbiased`
        return spread(c, x, None, dims)
    x, axes = c.cast(x), axes_of(x, dims)
    lost = int(unbiased) if correction is None else correction
    mean = c.reduce("mean", x, axes, True)
    squares = c.binary("pow", c.sub(x, mean), 2)
    if lost:
        count = product(x.shape[axis] for axis in axes)
        freedom = count - lost if isinstance(count, int) else c.sub(c.cast(count), lost)
        y = c.div(c.reduce("sum", squares, axes, keepdim), freedom)
    else:
        y = c.reduce("mean", squares, axes, keepdim)
    y = c.op("sqrt", y) if c.name.startswith("std") else y
    return [y, mean if keepdim else c.squeeze(mean, *axes)][: c.output_count]


@aten("linalg_vector_norm norm")
def vector_norm(c: Lowering, x: Tensor, order: float | None = 2, dims: Dims = None, keepdim: bool = False) -> Tensor:
    order, axes = 2 if order is None else order, axes_of(x, dims)
    x = c.cast(x if order == 2 and "complex" not in x.dtype else absolute(c, x))
    if math.isinf(order):
        return c.reduce("max" if order > 0 else "min", x, axes, keepdim)
    if order == 0:
        return c.reduce("sum", c.cast(c.cast(x, "bool")), axes, keepdim)
    total = c.reduce("sum", c.binary("pow", x, order), axes, keepdim)
    return c.op("sqrt", total) if order == 2 else c.binary("pow", total, 1 / order)


@aten("linalg_norm")
def norm(c: Lowering, x: Tensor, order: Any = None, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if order not in (None, "fro") and len(axes_of(x, dims)) > 1:
        raise Unsupported("it is a matrix norm")
    return vector_norm(c, x, 2 if order == "fro" else order, dims, keepdim)


@aten("linalg_matrix_norm.str_ord")
def matrix_norm(c: Lowering, x: Tensor, order: str = "fro", dims: Dims = (-2, -1), keepdim: bool = False) -> Tensor:
    return norm(c, x, order, dims, keepdim)


@aten("frobenius_norm")
def frobenius_norm(c: Lowering, x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    return vector_norm(c, x, 2, dims, keepdim)


@aten("_weight_norm")
def weight_norm(c: Lowering, direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [
        axis for axis in range(len(direction.shape)) if dim == -1 or axis != axis_index(dim, len(direction.shape))
    ]
    return c.mul(direction, c.div(length, vector_norm(c, direction, 2, others, keepdim=True)))


@aten("cosine_similarity")
def cosine_similarity(c: Lowering, a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = c.common_shape(a.shape, b.shape)
    a, b = (c.broadcast(c.cast(x), shape) for x in (a, b))
    a, b = (c.div(x, c.op("clip", vector_norm(c, x, 2, dim, keepdim=True), min=eps)) for x in (a, b))
    return c.reduce("sum", c.mul(a, b), [dim])


@aten("pairwise_distance")
def distance(c: Lowering, a: Tensor, b: Tensor, order: float = 2, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(c, c.add(c.sub(a, b), eps), order, -1, keepdim)


@aten("dist")
def whole_distance(c: Lowering, a: Tensor, b: Tensor, order: float = 2) -> Tensor:
    return vector_norm(c, c.sub(c.cast(a), c.cast(b)), order)


@aten("cdist _cdist_forward")
def cdist(c: Lowering, a: Tensor, b: Tensor, order: float = 2, compute_mode: int | None = None) -> Tensor:
    return vector_norm(c, c.sub(c.unsqueeze(a, -2), c.unsqueeze(b, -3)), order, -1)


@aten("softmax _softmax special_softmax log_softmax _log_softmax special_log_softmax")
def softmax(c: Lowering, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return c.op("log_softmax" if "log" in c.name else "softmax", c.cast(x), axis=dim)


@aten("_safe_softmax")
def safe_softmax(c: Lowering, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    sees_nothing = c.reduce("min", c.binary("equal", x, -math.inf), [dim], keepdims=True)
    return c.where(sees_nothing, 0, softmax(c, x, dim))


@aten("sort")
def sort(c: Lowering, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Sequence[Tensor]:
    return c.outputs("sort", x, axis=dim, descending=descending)


@aten("argsort")
def argsort(c: Lowering, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Tensor:
    return sort(c, x, dim, descending)[1]


@aten("topk")
def topk(c: Lowering, x: Tensor, k: Dim, dim: int = -1, largest: bool = True, ordered: bool = True) -> Sequence[Tensor]:
    return c.outputs("topk", x, k=k, axis=dim, largest=largest, sorted=ordered)


@aten("kthvalue")
def kthvalue(c: Lowering, x: Tensor, k: Dim, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    picked = [c.select(part, dim, k - 1) for part in sort(c, x, dim)]
    return [c.unsqueeze(part, dim) for part in picked] if keepdim else picked


@aten("median")
def median(c: Lowering, x: Tensor, dim: int | None = None, keepdim: bool = False) -> list[Tensor]:
    if dim is None:
        x, dim = c.reshape(x, [product(x.shape)]), 0
    return kthvalue(c, x, (x.shape[dim] + 1) // 2, dim, keepdim)[: c.output_count]


@aten("quantile")
def quantile(
    c: Lowering, x: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, **how: str
) -> Tensor:
    if how.get("interpolation", "linear") != "linear":
        raise Unsupported("its interpolation is not linear")
    axes, share = axes_of(x, dim), c.cast(q)
    rows = c.move(x, [dim], [0]) if dim is not None else c.reshape(x, [product(x.shape)])
    ordered = sort(c, rows, 0)[0]
    place = c.mul(share, rows.shape[0] - 1)
    below, above = (c.op("take", ordered, c.cast(c.op(way, place), "int64"), axis=0) for way in ("floor", "ceil"))
    fraction = c.reshape(c.sub(place, c.op("floor", place)), [*share.shape, *[1] * (len(rows.shape) - 1)])
    y = c.add(below, c.mul(c.sub(above, below), fraction))
    y = c.where(c.reduce("max", c.op("isnan", rows), [0]), math.nan, y)
    return c.unsqueeze(y, *(axis + len(share.shape) for axis in axes)) if keepdim else y
