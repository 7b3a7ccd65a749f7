"""Rules that trade one arrangement of layers for another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

from ffcli.ir.dim import Dim
from ffcli.ir.fields import Activation
from ffcli.ir.graph import Node
from ffcli.ir.op import OPERATORS
from ffcli.ops.matrix import Linear
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule, cases

_ACTIVATIONS: tuple[str, ...] = get_args(get_args(Activation)[0])
_LAYERS = [name for name, kind in OPERATORS.items() if "activation" in kind.model_fields and kind.family == "matrix"]

FUSE_ACTIVATION = cases(
    "fuse-activation",
    "Fuse an activation into the linear layer or convolution before it.",
    *(
        {
            "match": [
                f"h = {layer}(*operands, activation=None, **attrs)",
                "gelu(h, approximate='none')" if activation == "gelu" else f"{activation}(h)",
            ],
            "where": "h.uses == 1",
            "replace": f"{layer}(*operands, activation='{activation}', **attrs)",
        }
        for layer in _LAYERS
        for activation in _ACTIVATIONS
    ),
)


def _merged(b: Builder, x: Value) -> Replacement:
    first = b.node
    layers = [node for node in b.draft.readers(x.name) if node.inputs[0] == x.name and _alike(node, first)]
    if len(layers) < 2:
        return None
    outputs = [b.value(node.outputs[0].name) for node in layers]
    sizes = [y.shape[-1] for y in outputs]
    weights = [b.concat(*map(b.value, names), axis=0) for names in zip(*(n.inputs[1:] for n in layers), strict=True)]
    wide = b.linear(x, *weights, **vars(first.op) | {"out_features": sum(sizes)})
    return dict(zip(outputs, wide.split(sizes, axis=-1), strict=True))


def _alike(node: Node, first: Node) -> bool:
    same = vars(node.op) | {"out_features": None} == vars(first.op) | {"out_features": None}
    return isinstance(node.op, Linear) and same and node.stage == first.stage


def _separated(b: Builder, x: Value, weights: Sequence[Value], sizes: Sequence[Dim], h: Value) -> Replacement:
    parts = zip(sizes, *(weight.split(sizes, axis=0) for weight in weights), strict=True)
    return [b.linear(x, *own, **vars(h.node.op) | {"out_features": size}) for size, *own in parts]


MERGE_LINEARS = Rule(
    "merge-linears",
    "Merge linear layers that share an input into one, on their joined weights, and a split.",
    "linear(x, *_)",
    _merged,
)

SPLIT_LINEAR = Rule(
    "split-linear",
    "Turn a linear layer whose features are then split, such as a fused query-key-value one, into separate layers.",
    ["h = linear(x, *weights)", "split(h, sizes=sizes, axis=axis)"],
    _separated,
    where=["axis in [-1, h.rank - 1]", "h.uses == 1"],
)
