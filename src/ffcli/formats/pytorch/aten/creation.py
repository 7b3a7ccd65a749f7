"""Operators that make a tensor from sizes and numbers. Memory that PyTorch leaves unset is zeros here."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Operand, Unsupported
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.tensor import Tensor

_MAX_ROWS = 1 << 16


def _filling(c: Lowering) -> int:
    return int("ones" in c.name)


@aten("zeros ones empty empty_strided empty_permuted")
def plain(c: Lowering, shape: Sequence[Dim], layout: Sequence[Dim] = ()) -> Tensor:
    return c.full(shape, _filling(c))


@aten("zeros_like ones_like empty_like zero")
def like(c: Lowering, x: Tensor) -> Tensor:
    return c.full(x.shape, _filling(c))


@aten("new_zeros new_ones new_empty new_empty_strided")
def new(c: Lowering, x: Tensor, shape: Sequence[Dim], strides: Sequence[Dim] = ()) -> Tensor:
    return c.full(shape, _filling(c))


@aten("full")
def full(c: Lowering, shape: Sequence[Dim], value: Operand) -> Tensor:
    return c.full(shape, value)


@aten("full_like")
def full_like(c: Lowering, x: Tensor, value: Operand) -> Tensor:
    return c.full(x.shape, value)


@aten("new_full")
def new_full(c: Lowering, x: Tensor, shape: Sequence[Dim], value: Operand) -> Tensor:
    return c.full(shape, value)


@aten("scalar_tensor")
def scalar_tensor(c: Lowering, value: Operand) -> Tensor:
    return c.cast(value)


@aten("arange")
def arange(c: Lowering, start: Operand, end: Operand | None = None, step: Operand = 1) -> Tensor:
    if end is None:
        start, end = 0, start
    start, end, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step))
    if isinstance(start, int | Expr) and isinstance(end, int | Expr) and isinstance(step, int):
        return c.op("arange", start=start, end=end, step=step, dtype=c.dtype)
    if isinstance(start, int | float) and isinstance(end, int | float) and isinstance(step, int | float):
        count: Dim = math.ceil((end - start) / step)
    elif isinstance(start, int | Expr) and isinstance(end, int | Expr) and isinstance(step, Expr):
        count = -((start - end) // step)
    else:
        raise Unsupported("its length depends on fractions that are not constants")
    return c.cast(c.add(c.mul(c.op("arange", end=count, dtype="float64"), step), start))


@aten("linspace")
def linspace(c: Lowering, start: Operand, end: Operand, steps: Dim) -> Tensor:
    if isinstance(start, int | float) and isinstance(end, int | float):
        return c.op("linspace", start=start, end=end, steps=steps, dtype=c.dtype)
    first, last = c.cast(start, "float64"), c.cast(end, "float64")
    fractions = c.op("linspace", start=0, end=1, steps=steps, dtype="float64")
    return c.cast(c.add(first, c.mul(c.sub(last, first), fractions)))


@aten("logspace")
def logspace(c: Lowering, start: Operand, end: Operand, steps: Dim, base: float = 10) -> Tensor:
    return c.binary("pow", base, linspace(c, start, end, steps))


@aten("eye")
def eye(c: Lowering, rows: Dim, columns: Dim | None = None) -> Tensor:
    return c.cast(c.op("equal", c.arange(rows, rank=2), c.arange(rows if columns is None else columns)))


@aten("hann_window hamming_window")
def window(c: Lowering, length: int, periodic: bool = True) -> Tensor:
    if length == 1:
        return c.full([1], 1)
    level = 0.5 if c.name == "hann_window" else 0.54
    angles = c.mul(c.op("arange", end=length, dtype=c.dtype), 2 * math.pi / (length - (not periodic)))
    return c.add(c.mul(c.op("cos", angles), level - 1), level)


@aten("triu_indices tril_indices")
def triangle_indices(c: Lowering, rows: int, columns: int, offset: int = 0) -> Tensor:
    kind = c.name.removesuffix("_indices")
    if rows > _MAX_ROWS:
        raise Unsupported(f"it has more than {_MAX_ROWS:,} rows")
    lower = offset if kind == "tril" else offset - 1
    count = sum(min(max(row + lower + 1, 0), columns) for row in range(rows))
    inside = c.reshape(c.op(kind, c.full([rows, columns], 1, "int64"), diagonal=offset), [rows * columns])
    _, places = c.outputs("topk", inside, k=count if kind == "tril" else rows * columns - count)
    return c.cast(c.stack([c.div(places, columns), c.binary("mod", places, columns)], 0))
