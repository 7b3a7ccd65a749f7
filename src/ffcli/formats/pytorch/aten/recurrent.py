"""Recurrent layers, and their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Unsupported
from ffcli.ir.tensor import Tensor

#: For each of PyTorch's layers: our operator, its attributes, and where PyTorch has each of our gates.
_KINDS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "lstm": ("lstm", {}, [0, 3, 1, 2]),
    "gru": ("gru", {"linear_before_reset": True}, [1, 0, 2]),
    "rnn_tanh": ("rnn", {}, [0]),
    "rnn_relu": ("rnn", {"nonlinearity": "relu"}, [0]),
}


def _layer(c: Lowering, x: Tensor, states: Sequence[Tensor], sides: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """One layer. `sides` has the two matrices, and perhaps the two biases, of each direction."""
    op, attrs, order = _KINDS[c.name.removesuffix("_cell")]

    def stacked(place: int) -> Tensor:
        weights = c.stack([c.cast(side[place]) for side in sides], 0)
        gates = c.outputs("split", weights, sizes=[weights.shape[1] // len(order)] * len(order), axis=1)
        return c.concat([gates[gate] for gate in order], 1) if len(order) > 1 else weights

    bias = c.concat([stacked(2), stacked(3)], 1) if len(sides[0]) > 2 else None
    direction = "bidirectional" if len(sides) == 2 else "forward"
    return c.outputs(
        op, c.cast(x), stacked(0), stacked(1), bias, None, *map(c.cast, states), direction=direction, **attrs
    )


@aten("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def layers(
    c: Lowering,
    x: Tensor,
    initial: Tensor | list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    states = initial if isinstance(initial, list) else [initial]
    directions, per_side = 1 + bidirectional, 4 if has_biases else 2
    if len(weights) != count * directions * per_side:
        raise Unsupported("it projects its state")
    sides = [weights[start : start + per_side] for start in range(0, len(weights), per_side)]

    x = c.move(x, [int(batch_first)], [0])
    last = []
    for first in range(0, len(sides), directions):
        if first and dropout and train:
            x = c.op("dropout", x, rate=dropout)
        own = [c.slice(state, 0, first, first + directions) for state in states]
        y, *ends = _layer(c, x, own, sides[first : first + directions])
        x = c.op("flatten", c.move(y, [1], [2]), start_axis=2)
        last.append(ends)
    return [c.move(x, [0], [int(batch_first)]), *(c.concat(ends, 0) for ends in zip(*last, strict=True))]


@aten("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(c: Lowering, x: Tensor, initial: Tensor | list[Tensor], *weights: Tensor | None) -> list[Tensor]:
    states = [c.unsqueeze(state, 0) for state in (initial if isinstance(initial, list) else [initial])]
    _, *ends = _layer(c, c.unsqueeze(x, 0), states, [[weight for weight in weights if weight]])
    return [c.squeeze(end, 0) for end in ends]
