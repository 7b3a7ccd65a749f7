"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, np
from ffcli.ops.onnx.call import (
    Call,
    along_batch,
    equivalent,
    factor_rule,
    kernel,
    mac_rule,
    shape_rule,
)
from ffcli.ops.onnx.onnxruntime import Unsupported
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
def _recurrent(n: Call) -> Op | None:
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
def _recurrent_shape(n: Call) -> list[TensorType]:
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
def _recurrent_macs(n: Call, y: Shape) -> Dim:
    """Each step of each sample uses each element of the two weights once."""
    return product(n.shape()[:2]) * (product(n.shape(1)) + product(n.shape(2)))


@factor_rule("RNN GRU LSTM")
def _recurrent_factors(n: Call) -> Factors:
    axis = 0 if n.get("layout") else 1
    return along_batch(n, {0: axis, 4: 0, 5: axis, 6: axis}, [(4, 2 * axis), (3, axis), (3, axis)])


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": lambda x: np.tanh(x),
    "relu": lambda x: np.maximum(x, 0),
}


@kernel("RNN GRU LSTM")
def _recurrent_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """The reference ignores `sequence_lens`, `clip` and the activations."""
    padded: list[Array] = [*arrays, *[None] * 5]
    x, w, r, bias, lengths, *states, peepholes = padded[:8]
    usual = _ACTIVATIONS[n.type]
    names = [name.lower() for name in n.get("activations") or usual * 2]
    if unusual := set(names) - set(_FUNCTIONS):
        raise Unsupported(f"the onnx package cannot run {n.kind} with the activation {min(unusual)}")
    if n.get("layout"):
        x, states = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in states]
    (steps, batch, _), directions, hidden = x.shape, len(w), r.shape[-1]
    h, c = (np.zeros((directions, batch, hidden)) if state is None else state.astype(float) for state in states)
    bias = np.zeros((directions, 2 * w.shape[1])) if bias is None else bias
    peepholes = np.zeros((directions, 3 * hidden)) if peepholes is None else peepholes
    lengths = np.full(batch, steps) if lengths is None else lengths
    y = np.zeros((steps, directions, batch, hidden))
    for d in range(directions):
        input_bias, state_bias = np.split(bias[d].astype(float), 2)
        fed, recurrence = x.astype(float) @ w[d].T.astype(float) + input_bias, r[d].T.astype(float)
        activations = [_FUNCTIONS[name] for name in names[d * len(usual) :][: len(usual)]]
        for t in reversed(range(steps)) if d or n.get("direction") == "reverse" else range(steps):
            new_h, new_c = _cell(n, activations, fed[t], h[d], c[d], recurrence, state_bias, peepholes[d])
            live = t < lengths
            h[d, live], c[d, live], y[t, d, live] = new_h[live], new_c[live], new_h[live]
    h[:, lengths == 0] = c[:, lengths == 0] = 0
    results = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)] if n.get("layout") else [y, h, c]
    return [array.astype(x.dtype) for array in results]


def _cell(
    n: Call, activations: Sequence[Any], fed: Array, h: Array, c: Array, r: Array, bias: Array, peepholes: Array
) -> tuple[Array, Array]:
    """One step: the new hidden and cell states. `fed` is the input's part of the gates."""

    def gate(which: int, x: Array) -> Array:
        return activations[which](np.clip(x, -n.get("clip", math.inf), n.get("clip", math.inf)))

    recurred, size = h @ r + bias, h.shape[-1]
    if n.type == "RNN":
        return gate(0, fed + recurred), c
    if n.type == "GRU":
        update, reset = np.split(gate(0, (fed + recurred)[:, : 2 * size]), 2, -1)
        reset_last = n.get("linear_before_reset")
        past = reset * recurred[:, -size:] if reset_last else (reset * h) @ r[:, -size:] + bias[-size:]
        return (1 - update) * gate(1, fed[:, -size:] + past) + update * h, c
    (i, o, f, candidate), (peep_i, peep_o, peep_f) = np.split(fed + recurred, 4, -1), np.split(peepholes, 3)
    i = gate(0, i + peep_i * c)
    c = (1 - i if n.get("input_forget") else gate(0, f + peep_f * c)) * c + i * gate(1, candidate)
    return gate(0, o + peep_o * c) * activations[2](c), c
