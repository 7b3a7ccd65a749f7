"""Finding attention in its products and its softmax, however the scale and the masks are arranged."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import NamedTuple

from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, cases
from ffcli.rewrite.rules.cleanup import RESHAPE

#: The most scalings and masks that may stand between the first product and the softmax.
MAX_STEPS = 6
#: A score that is added to a number below this leaves no trace, so adding it is the same as overwriting with it.
_ABSORBING = -1e30


class _Mask(NamedTuple):
    """A term that is added to the scores: `tensor` times `factor`, or else `factor` where `tensor` is `hides`."""

    tensor: Value
    factor: float
    hides: bool | None = None

    def added(self, b: Builder, dtype: str) -> Value:
        if self.hides is None:
            return self.tensor if self.factor == 1 else self.tensor * self.factor
        hidden = b.number(self.factor, dtype)
        return b.where(self.tensor, hidden, 0) if self.hides else b.where(self.tensor, 0, hidden)


class _Scores(NamedTuple):
    product: Value
    scale: float = 1.0
    masks: tuple[_Mask, ...] = ()


def _operands(x: Value) -> list[Value]:
    return [x.builder.value(name) for name in x.node.operands]


def _unscaled(x: Value) -> tuple[Value, float]:
    scale = 1.0
    while x.op in ("scalar_mul", "scalar_div") and (factor := vars(x.node.op)["value"]):
        x, scale = _operands(x)[0], scale * factor if x.op == "scalar_mul" else scale / factor
    return x, scale


def _read_scores(x: Value, outer: float = 1.0, steps: int = MAX_STEPS) -> _Scores | None:
    """Walk back from the softmax to the product. `outer` is what `x` is multiplied by on the way there."""
    x, scale = _unscaled(x)
    scale *= outer
    if x.op == "matmul":
        return _Scores(x, scale)
    ways: list[tuple[Value, _Mask]] = []
    if x.op == "add":
        left, right = _operands(x)
        ways = [(left, _Mask(right, scale)), (right, _Mask(left, scale))]
    elif x.op == "where":
        condition, left, right = _operands(x)
        for scores, fill, hides in ((left, right, False), (right, left, True)):
            match fill.type.value:
                case [float() as number] if number * scale < _ABSORBING:
                    ways.append((scores, _Mask(condition, number * scale, hides)))
    for scores, mask in ways if steps else ():
        if scores.uses == 1 and (found := _read_scores(scores, scale, steps - 1)):
            return found._replace(masks=(*found.masks, mask))
    return None


def _attention(b: Builder, scores: Value, value: Value, rate: float | None) -> Replacement:
    if (found := _read_scores(scores)) is None:
        return None
    (query, query_scale), (keys, key_scale) = map(_unscaled, _operands(found.product))
    # Matmul would repeat a single query head, and would take a vector for a row.
    if min(query.rank, keys.rank, value.rank) < 3 or query.shape[-3] != found.product.shape[-3]:
        return None
    scale, features = found.scale * query_scale * key_scale, query.shape[-1]
    usual = isinstance(features, int) and math.isclose(scale * math.sqrt(features), 1, rel_tol=1e-6)
    mask = reduce(operator.add, (mask.added(b, query.dtype) for mask in found.masks)) if found.masks else None
    return b.attention(query, keys.swap(), value, mask, scale=None if usual else scale, dropout=rate or 0)


def _repeated(name: str) -> list[str]:
    return [f"{name}_alone = {RESHAPE}({name})", f"{name}_copies = broadcast({name}_alone)"]


def _is_grouped(name: str) -> list[str]:
    return [
        f"{name}_alone.shape == [*{name}.shape[:-2], 1, *{name}.shape[-2:]]",
        f"{name}_copies.shape == [*{name}.shape[:-2], {name}_copies.shape[-3], *{name}.shape[-2:]]",
        f"{name}s.shape == [*{name}.shape[:-3], query.shape[-3], *{name}.shape[-2:]]",
    ]


ATTENTION = cases(
    "recognize-attention",
    "Find attention, with its scale, masks, guard against NaN, dropout and repeated key heads.",
    {
        "match": [
            "p = softmax(scores, axis=axis)",
            "guarded = where(isnan(p) | equal(reduce_max(scores, axes=-1, keepdims=True), -inf), 0, p)",
            "weights = p | guarded | dropout(p | guarded, rate=rate)",
            "weights @ value",
        ],
        "where": ["axis in [-1, p.rank - 1]", "weights.uses == 1"],
        "replace": _attention,
        "assumes": True,
    },
    {
        "match": [
            *_repeated("key"),
            *_repeated("value"),
            f"keys = {RESHAPE}(key_copies)",
            f"values = {RESHAPE}(value_copies)",
            "attention(query, keys, values, *mask, **attrs)",
        ],
        "where": [*_is_grouped("key"), *_is_grouped("value")],
        "replace": "attention(query, key, value, *mask, **attrs)",
    },
    {
        "match": "attention(query, key, value, where(mask, 0, -inf), **attrs)",
        "replace": "attention(query, key, value, mask, **attrs)",
    },
)
