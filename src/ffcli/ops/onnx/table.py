"""Our operators and ONNX's, side by side. Reading and writing both go by this table.

A plain row says all that there is to say: the operands are the same, and the attributes differ at most in name. In
the other rows ONNX has as operands what we have as attributes, or has more forms than we do. Those are read by an
`equivalent` rule in the file of their family, and written by a function in `formats.onnx.writing.operators`.

An operator with no row is written as what it decomposes or lowers to.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from ffcli.ir.op import Op, make_op
from ffcli.ops.onnx.call import Call, equivalent


class Attribute(NamedTuple):
    """What ONNX calls an attribute of ours, and what it is where a node leaves it out."""

    name: str
    default: Any


class Row(NamedTuple):
    """The ONNX type of an operator of ours. `attributes` are by our names, and are None unless the row is plain."""

    type: str
    attributes: Mapping[str, Attribute] | None = None


def _plain(onnx_type: str, **attributes: tuple[str, Any]) -> Row:
    return Row(onnx_type, {ours: Attribute(*theirs) for ours, theirs in attributes.items()})


_SAME_NAME = (
    "Identity Neg Abs Sign Reciprocal Sqrt Exp Log Sin Cos Erf Floor Ceil Round Relu Sigmoid Tanh Softplus IsNaN "
    "Tan Asin Acos Atan Add Sub Mul Div Pow Equal Less Greater Where MatMul"
)

TABLE: dict[str, Row] = {
    **{name.lower(): _plain(name) for name in _SAME_NAME.split()},
    "hard_swish": _plain("HardSwish"),
    "less_equal": _plain("LessOrEqual"),
    "greater_equal": _plain("GreaterOrEqual"),
    "logical_not": _plain("Not"),
    "logical_and": _plain("And"),
    "logical_or": _plain("Or"),
    "bitwise_and": _plain("BitwiseAnd"),
    "bitwise_or": _plain("BitwiseOr"),
    "bitwise_xor": _plain("BitwiseXor"),
    "leaky_relu": _plain("LeakyRelu", negative_slope=("alpha", 0.01)),
    "gelu": _plain("Gelu", approximate=("approximate", "none")),
    "take": _plain("Gather", axis=("axis", 0)),
    "gather": _plain("GatherElements", axis=("axis", 0)),
    "transpose": _plain("Transpose", perm=("perm", None)),
    "shape": _plain("Shape", start=("start", 0), end=("end", None)),
    # Elementwise
    "max": Row("Max"),
    "min": Row("Min"),
    "mod": Row("Mod"),
    "elu": Row("Elu"),
    "isinf": Row("IsInf"),
    "clip": Row("Clip"),
    "cast": Row("Cast"),
    "dropout": Row("Dropout"),
    # Layers
    "linear": Row("Gemm"),
    "conv": Row("Conv"),
    "conv_transpose": Row("ConvTranspose"),
    "max_pool": Row("MaxPool"),
    "avg_pool": Row("AveragePool"),
    "einsum": Row("Einsum"),
    "rnn": Row("RNN"),
    "gru": Row("GRU"),
    "lstm": Row("LSTM"),
    "attention": Row("Attention"),
    "softmax": Row("Softmax"),
    "log_softmax": Row("LogSoftmax"),
    "layer_norm": Row("LayerNormalization"),
    "rms_norm": Row("RMSNormalization"),
    "batch_norm": Row("BatchNormalization"),
    "instance_norm": Row("InstanceNormalization"),
    "group_norm": Row("GroupNormalization"),
    # Reductions
    "reduce_sum": Row("ReduceSum"),
    "reduce_mean": Row("ReduceMean"),
    "reduce_prod": Row("ReduceProd"),
    "reduce_max": Row("ReduceMax"),
    "reduce_min": Row("ReduceMin"),
    "argmax": Row("ArgMax"),
    "argmin": Row("ArgMin"),
    "cumsum": Row("CumSum"),
    "cumprod": Row("CumProd"),
    "topk": Row("TopK"),
    "sort": Row("TopK"),
    # Movement
    "reshape": Row("Reshape"),
    "flatten": Row("Flatten"),
    "squeeze": Row("Squeeze"),
    "unsqueeze": Row("Unsqueeze"),
    "broadcast": Row("Expand"),
    "concat": Row("Concat"),
    "split": Row("Split"),
    "slice": Row("Slice"),
    "pad": Row("Pad"),
    "triu": Row("Trilu"),
    "tril": Row("Trilu"),
    "upsample": Row("Resize"),
    "resize": Row("Resize"),
    "grid_sample": Row("GridSample"),
    "gather_nd": Row("GatherND"),
    "scatter": Row("ScatterElements"),
    "scatter_nd": Row("ScatterND"),
    "nonzero": Row("NonZero"),
    # Sources
    "full": Row("ConstantOfShape"),
    "arange": Row("Range"),
}


def _read(ours: str, attributes: Mapping[str, Attribute], n: Call) -> Op | None:
    if "broadcast" in n.attributes or n.operand(0).contents:  # before opset 7, operands lined up by an axis
        return None
    return make_op(ours, {name: n.get(*theirs) for name, theirs in attributes.items()})


for _ours, _row in TABLE.items():
    if _row.attributes is not None:
        equivalent(_row.type)(partial(_read, _ours, _row.attributes))
