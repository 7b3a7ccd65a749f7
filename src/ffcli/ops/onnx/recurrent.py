"""Recurrent layers."""

from __future__ import annotations

from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op
from ffcli.ir.tensor import Shape, TensorType
from ffcli.ops.onnx.call import Call, along_batch, equivalent, factor_rule, mac_rule, shape_rule
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.recurrent import Gru, Lstm, Rnn

_LAYERS = "RNN GRU LSTM ms.DynamicQuantizeLSTM"
_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}

declare_operands(
    _LAYERS,
    "x weight recurrent_weight bias lengths state cell peephole_weight "
    "weight_scale weight_zero recurrent_scale recurrent_zero",
)


@equivalent("RNN GRU LSTM")
def recurrent(n: Call) -> Op | None:
    """Ours have the usual activations, with no clipping, no peepholes and no coupled gates."""
    if "clip" in n.attributes or n.get("input_forget"):
        return None
    direction = n.get("direction", "forward")
    options = {"direction": direction, "batch_first": bool(n.get("layout"))}
    directions = 2 if direction == "bidirectional" else 1
    activations = [name.lower() for name in n.get("activations", ())]
    if n.type == "RNN" and activations[:directions] == ["relu"] * directions:
        return Rnn(nonlinearity="relu", **options)
    usual = _ACTIVATIONS[n.type] * directions
    if activations[: len(usual)] not in ([], usual):
        return None
    if n.type == "GRU":
        return Gru(linear_before_reset=bool(n.get("linear_before_reset")), **options)
    return Rnn(**options) if n.type == "RNN" else Lstm(**options)


@shape_rule(_LAYERS)
def recurrent_shape(n: Call) -> list[TensorType]:
    first, second, features = n.shape()
    directions = 2 if n.get("direction") == "bidirectional" else 1
    hidden = n.get("hidden_size") or n.shape(2)[2]
    if weight := n.operand(1).shape:
        expected = weight[1 if n.domain else 2]
        n.sizes.equal(features, expected, f"the input has {features} features but the weight expects {expected}")
    if n.get("layout"):
        return [n.like([first, second, directions, hidden]), *[n.like([first, directions, hidden])] * 2]
    return [n.like([first, directions, second, hidden]), *[n.like([directions, second, hidden])] * 2]


@mac_rule(_LAYERS)
def recurrent_macs(n: Call, y: Shape) -> Dim:
    """Each step of each sample uses each element of the two weights once."""
    return product(n.shape()[:2]) * (product(n.shape(1)) + product(n.shape(2)))


@factor_rule("RNN GRU LSTM")
def recurrent_factors(n: Call) -> Factors:
    axis = 0 if n.get("layout") else 1
    return along_batch(n, {0: axis, 4: 0, 5: axis, 6: axis}, [(4, 2 * axis), (3, axis), (3, axis)])
