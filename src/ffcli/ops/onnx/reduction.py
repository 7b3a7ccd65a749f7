"""Operators that combine or rank the elements along axes."""

from __future__ import annotations

from ffcli.ir.factors import Factors, aligned, spec, words
from ffcli.ir.op import Op, make_op
from ffcli.ir.tensor import TensorType, axis_indices, with_size
from ffcli.ops.onnx.call import Call, Unknown, equivalent, factor_rule, shape_rule
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.reduction import ReduceSum, TopK

_OURS = "ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin"
_OTHERS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare"

declare_operands(f"{_OURS} {_OTHERS}", "x axes")
declare_operands("CumSum CumProd", "x axis")
declare_operands("ArgMax ArgMin", "x")
declare_operands("TopK", "x k")


def _axes(n: Call) -> tuple[int, ...] | None:
    """The axes that are reduced, or None for all."""
    axes = n.ints(1, "axes") if n.given(1, "axes") else ()
    return axes if axes or n.get("noop_with_empty_axes") else None


@equivalent(_OURS)
def _reduce(n: Call) -> Op:
    return make_op(n.type, {"axes": _axes(n), "keepdims": bool(n.get("keepdims", 1))})


@shape_rule(f"{_OURS} {_OTHERS}")
def _reduced(n: Call) -> TensorType:
    keep = bool(n.get("keepdims", 1))
    try:
        axes = _axes(n)
    except Unknown:
        return n.like(n.filled([None] * (n.rank() - (0 if keep else len(n.elements(1))))))
    return n.like(ReduceSum(axes=axes, keepdims=keep).infer_shape(n.sizes, n.shape()))


@factor_rule(_OTHERS)
def _reduced_factors(n: Call) -> Factors:
    axes = _axes(n)
    x = words(n.rank(), range(n.rank()) if axes is None else axis_indices(axes, n.rank()))
    return Factors(spec([x, ["_"]], [[word for word in x if word != "_" or n.get("keepdims", 1)]]))


@equivalent("ArgMax ArgMin")
def _argmax(n: Call) -> Op | None:
    attributes = {"axis": n.get("axis", 0), "keepdims": bool(n.get("keepdims", 1))}
    return None if n.get("select_last_index") else make_op(n.type, attributes)


@equivalent("CumSum CumProd")
def _cumulative(n: Call) -> Op | None:
    return None if n.get("exclusive") or n.get("reverse") else make_op(n.type, {"axis": n.ints(1)[0]})


@shape_rule("CumSum CumProd")
def _running(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@factor_rule("CumSum CumProd")
def _running_factors(n: Call) -> Factors:
    x = words(n.rank(), axis_indices(n.ints(1), n.rank()))
    return Factors(spec([x, ["_"] * n.rank(1)], [x]))


@factor_rule("Hardmax LpNormalization")
def _along_axis_factors(n: Call) -> Factors | None:
    return Factors(aligned(n.rank(), [n.axis(-1)])) if n.type != "Hardmax" or n.opset >= 13 else None


@equivalent("TopK")
def _topk(n: Call) -> Op:
    largest, ordered = bool(n.get("largest", 1)), bool(n.get("sorted", 1))
    return TopK(k=n.dims(1, "k")[0], axis=n.get("axis", -1), largest=largest, sorted=ordered)


@shape_rule("TopK")
def _topk_shape(n: Call) -> list[TensorType]:
    shape = with_size(n.shape(), n.axis(-1), n.sizes_in(1, "k")[0])
    return [n.like(shape), TensorType(shape, "int64")]
