"""Operators that look elements up, put them in place, or pick them by their values."""

from __future__ import annotations

from ffcli.errors import Error
from ffcli.ir.dim import product
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.tensor import TensorType, axis_index, with_size
from ffcli.ir.values import is_symbolic, to_array
from ffcli.lazy import np
from ffcli.ops.indexing import Gather, Take
from ffcli.ops.onnx.call import Call, equivalent, factor_rule, integers, shape_rule
from ffcli.ops.onnx.uses import DATA, QUANTIZATION, SETTING, TABLE, WEIGHT, declare_uses

declare_uses("Gather", TABLE, SETTING)
declare_uses("GatherElements GatherND Compress ReverseSequence Scatter ScatterElements ScatterND", DATA, SETTING)
declare_uses("NonZero Unique OneHot NonMaxSuppression", *[SETTING] * 5)
declare_uses("ms.GatherBlockQuantized", WEIGHT, SETTING, *QUANTIZATION)


@equivalent("Gather GatherElements")
def gather(n: Call) -> Op:
    return (Take if n.type == "Gather" else Gather)(axis=n.get("axis", 0))


@shape_rule("ms.GatherBlockQuantized")
def gather_quantized(n: Call) -> TensorType:
    table = n.shape()
    if n.dtype() == "uint8":
        table = with_size(table, -1, table[-1] * (8 // n.get("bits", 4)))
    return n.like(Take(axis=n.get("gather_axis", 0)).infer_shape(n.sizes, table, n.shape(1)), 2)


@factor_rule("ms.GatherBlockQuantized")
def gather_quantized_factors(n: Call) -> Factors:
    table, picks, axis = ["_"] * n.rank(), words(n.rank(1)), axis_index(n.get("gather_axis", 0), n.rank())
    return Factors(spec([table, picks, table, table], [[*table[:axis], *picks, *table[axis + 1 :]]]))


def _indexed_axes(n: Call) -> int:
    """How many leading axes of the data GatherND uses up."""
    depth = n.shape(1)[-1]
    count: int = n.get("batch_dims", 0) + integers([depth])[0]
    if count > n.rank():
        raise Error(f"the indices go {count} axes deep, but the data has only {n.rank()}")
    return count


@shape_rule("GatherND")
def gather_nd(n: Call) -> TensorType:
    return n.like([*n.shape(1)[:-1], *n.shape()[_indexed_axes(n) :]])


@factor_rule("GatherND")
def gather_nd_factors(n: Call) -> Factors:
    shared, used = n.get("batch_dims", 0), _indexed_axes(n)
    data = words(n.rank(), range(shared, used))
    picks = [*data[:shared], *(f"i{axis}" for axis in range(shared, n.rank(1) - 1))]
    return Factors(spec([data, [*picks, "_"]], [[*picks, *data[used:]]]), linear=[[0]])


@shape_rule("ScatterND ScatterElements Scatter TensorScatter ReverseSequence Trilu")
def scatter(n: Call) -> TensorType:
    """PyTorch writes `shape[i] = size` as a ScatterND, so that one keeps formulas."""
    result, values = n.like(n.operand(0).shape), [tensor.value for tensor in n.operands]
    if n.type != "ScatterND" or None in values or n.get("reduction", "none") != "none":
        return result
    if is_symbolic(values[1] or ()):
        return result
    data, indices = to_array(n.operand(0), symbolic=True), to_array(n.operand(1))
    updates = to_array(n.operand(2), symbolic=True)
    data[tuple(np.moveaxis(indices, -1, 0))] = updates if updates.ndim else updates.item()
    return result._replace(value=tuple(data.flat))


@factor_rule("ScatterElements Scatter")
def scatter_factors(n: Call) -> Factors:
    differing = [axis for axis, size in enumerate(n.shape()) if size != n.shape(1)[axis]]
    x = words(n.rank(), [n.axis(), *differing])
    return Factors(spec([x] * 3, [x]))


@shape_rule("NonZero")
def nonzero(n: Call) -> TensorType:
    return TensorType((max(n.rank(), 1), n.sizes.fresh()), "int64")


@shape_rule("Compress")
def compress(n: Call) -> TensorType:
    x, axis = (n.shape(), n.axis()) if "axis" in n.attributes else ((product(n.shape()),), 0)
    chosen, size = n.operand(1).value, x[axis]
    if chosen is None or is_symbolic(chosen):
        return n.like(with_size(x, axis, n.sizes.fresh()))
    return n.like(with_size(x, axis, sum(map(bool, chosen[:size] if isinstance(size, int) else chosen))))


@shape_rule("Unique")
def unique(n: Call) -> list[TensorType]:
    x, axis = (n.shape(), n.axis()) if "axis" in n.attributes else ((product(n.shape()),), 0)
    count = n.sizes.fresh()
    indices = [TensorType((size,), "int64") for size in (count, x[axis], count)]
    return [n.like(with_size(x, axis, count)), *indices]


@shape_rule("OneHot")
def one_hot(n: Call) -> TensorType:
    x, depth = n.shape(), n.elements(1)[0]
    axis = axis_index(n.get("axis", -1), len(x) + 1)
    return n.like(n.filled([*x[:axis], int(depth) if isinstance(depth, float) else depth, *x[axis:]]), 2)


@factor_rule("OneHot")
def one_hot_factors(n: Call) -> Factors:
    x, axis = words(n.rank()), axis_index(n.get("axis", -1), n.rank() + 1)
    return Factors(spec([x, ["_"] * n.rank(1), ["_"]], [[*x[:axis], "_", *x[axis:]]]))


@shape_rule("NonMaxSuppression")
def suppress(n: Call) -> TensorType:
    return TensorType((n.sizes.fresh(), 3), "int64")
