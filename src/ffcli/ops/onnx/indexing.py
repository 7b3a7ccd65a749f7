"""Operators that look elements up, put them in place, or pick them by their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.tensor import Shape, TensorType, axis_index, with_size
from ffcli.ir.values import is_symbolic, to_array
from ffcli.lazy import Array, np
from ffcli.ops.indexing import GatherNd, Take
from ffcli.ops.onnx.call import (
    Call,
    Unknown,
    equivalent,
    factor_rule,
    kernel,
    packing_rule,
    shape_rule,
)
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.onnx.running import by_reference
from ffcli.ops.scatter import Combination, Scatter, ScatterNd

_REDUCTIONS: dict[str, Combination | None] = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}

declare_operands("Gather", "table indices")
declare_operands("GatherElements GatherND", "x indices")
declare_operands("Scatter ScatterElements ScatterND", "x indices updates")
declare_operands("Compress", "x condition")
declare_operands("ReverseSequence", "x lengths")
declare_operands("NonZero", "condition")
declare_operands("Unique", "x")
declare_operands("OneHot", "indices depth values")
declare_operands("NonMaxSuppression", "box_region score_values count overlap_threshold score_threshold")
declare_operands("ms.GatherBlockQuantized", "weight indices weight_scale weight_zero")


def _unpacked(attributes: Mapping[str, Any], table: Shape, dtype: str | None) -> Shape:
    """The shape of a quantized table. One of bytes has several numbers in each."""
    return with_size(table, -1, table[-1] * (8 // attributes.get("bits", 4))) if dtype == "uint8" else table


@packing_rule("ms.GatherBlockQuantized")
def _packed_count(attributes: Mapping[str, Any], stored: Shape, dtype: str) -> Dim:
    return product(_unpacked(attributes, stored, dtype))


@shape_rule("ms.GatherBlockQuantized")
def _gather_quantized(n: Call) -> TensorType:
    table = _unpacked(n.attributes, n.shape(), n.dtype())
    return n.like(Take(axis=n.get("gather_axis", 0)).infer_shape(n.sizes, table, n.shape(1)), 2)


@factor_rule("ms.GatherBlockQuantized")
def _gather_quantized_factors(n: Call) -> Factors:
    table, picks, axis = ["_"] * n.rank(), words(n.rank(1)), axis_index(n.get("gather_axis", 0), n.rank())
    return Factors(spec([table, picks, table, table], [[*table[:axis], *picks, *table[axis + 1 :]]]))


def _has_coordinates(n: Call) -> bool:
    """Whether the indices are known to have some fixed number of coordinates each."""
    count = n.shape(1)[-1]
    return isinstance(count, int) and count > 0


@equivalent("GatherND")
def _gather_nd(n: Call) -> Op | None:
    return GatherNd(batch_axes=n.get("batch_dims", 0)) if _has_coordinates(n) else None


def _reduction(n: Call) -> Combination | None:
    """Ours have no `mean`, which came with opset 29."""
    if (name := n.get("reduction", "none")) not in _REDUCTIONS:
        raise Unknown
    return _REDUCTIONS[name]


@equivalent("Scatter ScatterElements")
def _scatter(n: Call) -> Op:
    return Scatter(axis=n.get("axis", 0), reduce=_reduction(n))


@equivalent("ScatterND")
def _scatter_nd(n: Call) -> Op | None:
    """PyTorch writes `shape[i] = size` as a ScatterND. That one is left to the rule below, which keeps formulas."""
    on_sizes = any(is_symbolic(tensor.value or ()) for tensor in n.operands[::2])
    return ScatterNd(reduce=_reduction(n)) if _has_coordinates(n) and not on_sizes else None


@shape_rule("ScatterElements TensorScatter ReverseSequence Trilu")
def _same_shape(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@shape_rule("ScatterND")
def _scatter_sizes(n: Call) -> TensorType:
    result, values = n.like(n.operand(0).shape), [tensor.value for tensor in n.operands]
    if None in values or n.get("reduction", "none") != "none":
        return result
    if is_symbolic(values[1] or ()):
        return result
    data, indices = to_array(n.operand(0), symbolic=True), to_array(n.operand(1))
    updates = to_array(n.operand(2), symbolic=True)
    data[tuple(np.moveaxis(indices, -1, 0))] = updates if updates.ndim else updates.item()
    return result._replace(value=tuple(data.flat))


@shape_rule("NonZero")
def _nonzero(n: Call) -> TensorType:
    return TensorType((max(n.rank(), 1), n.sizes.fresh()), "int64")


@shape_rule("Compress")
def _compress(n: Call) -> TensorType:
    x, axis = (n.shape(), n.axis()) if "axis" in n.attributes else ((product(n.shape()),), 0)
    chosen, size = n.operand(1).value, x[axis]
    if chosen is None or is_symbolic(chosen):
        return n.like(with_size(x, axis, n.sizes.fresh()))
    return n.like(with_size(x, axis, sum(map(bool, chosen[:size] if isinstance(size, int) else chosen))))


@shape_rule("Unique")
def _unique(n: Call) -> list[TensorType]:
    x, axis = (n.shape(), n.axis()) if "axis" in n.attributes else ((product(n.shape()),), 0)
    count = n.sizes.fresh()
    indices = [TensorType((size,), "int64") for size in (count, x[axis], count)]
    return [n.like(with_size(x, axis, count)), *indices]


@shape_rule("OneHot")
def _one_hot(n: Call) -> TensorType:
    x, depth = n.shape(), n.elements(1)[0]
    axis = axis_index(n.get("axis", -1), len(x) + 1)
    return n.like(n.filled([*x[:axis], int(depth) if isinstance(depth, float) else depth, *x[axis:]]), 2)


@factor_rule("OneHot")
def _one_hot_factors(n: Call) -> Factors:
    x, axis = words(n.rank()), axis_index(n.get("axis", -1), n.rank() + 1)
    return Factors(spec([x, ["_"] * n.rank(1), ["_"]], [[*x[:axis], "_", *x[axis:]]]))


@shape_rule("NonMaxSuppression")
def _suppress(n: Call) -> TensorType:
    return TensorType((n.sizes.fresh(), 3), "int64")


@kernel("Scatter")
def _scatter_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    return by_reference(replace(n, type="ScatterElements", opset=11), arrays)
