"""Finding attention in its products and its softmax, however the scale and the masks are arranged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, cases
from ffcli.rewrite.rules.cleanup import RESHAPE

#: The most scalings and masks that may stand between the first product and the softmax.
MAX_STEPS = 12
#: A score that is added to a number below this leaves no trace, so adding it is the same as overwriting with it.
_ABSORBING = -1e30


class _Step(NamedTuple):
    """A node between the first product and the softmax. Its operand at `place` is the scores."""

    result: Value
    place: int


class _Scores(NamedTuple):
    product: Value
    #: What the product is multiplied by on its way to the softmax.
    scale: float
    steps: tuple[_Step, ...] = ()


def _operands(x: Value) -> list[Value]:
    return [x.builder.value(name) for name in x.node.operands]


def _factor(x: Value) -> float | None:
    """What the node that makes `x` multiplies its operand by, if that is all it does."""
    if x.op not in ("scalar_mul", "scalar_div") or not (value := vars(x.node.op)["value"]):
        return None
    return float(value if x.op == "scalar_mul" else 1 / value)


def _unscaled(x: Value) -> tuple[Value, float]:
    scale = 1.0
    while factor := _factor(x):
        x, scale = _operands(x)[0], scale * factor
    return x, scale


def _read_scores(x: Value, scale: float = 1.0, steps: int = MAX_STEPS) -> _Scores | None:
    """Walk back from the softmax to the product. `scale` is what `x` is multiplied by on the way there."""
    if x.op == "matmul":
        return _Scores(x, scale)
    operands = _operands(x)
    places: list[int] = []
    if factor := _factor(x):
        places, scale = [0], scale * factor
    elif x.op == "add":
        places = [0, 1]
    elif x.op == "where":
        places = [place for place, fill in ((1, 2), (2, 1)) if _absorbs(operands[fill], scale)]
    for place in places if steps else ():
        if operands[place].uses == 1 and (found := _read_scores(operands[place], scale, steps - 1)):
            return found._replace(steps=(*found.steps, _Step(x, place)))
    return None


def _absorbs(fill: Value, scale: float) -> bool:
    match fill.type.value:
        case [float() as number]:
            return number * scale < _ABSORBING
    return False


def _mask(b: Builder, steps: Sequence[_Step]) -> Value | None:
    """What the steps add to the scaled product: the same steps, in the same order, on scores of zero.

    A sum of one term for each step would not do. Where two steps hide one key, the second overwrites the first, so
    that key weighs as much as one that is hidden once, and it matters to a query that sees no key at all.
    """
    mask = None
    for result, place in steps:
        operands: list[Value | None] = list(_operands(result))
        if mask is None and result.op == "add":
            mask = operands[1 - place]
        elif mask is not None or result.op == "where":
            operands[place] = mask or b.number(0, result.dtype)
            (mask,) = b.apply(result.node.op, operands)
    return mask


def _attention(b: Builder, scores: Value, value: Value, rate: float | None) -> Replacement:
    if (found := _read_scores(scores)) is None:
        return None
    (query, query_scale), (keys, key_scale) = map(_unscaled, _operands(found.product))
    # Matmul would repeat a single query head, and would take a vector for a row.
    if min(query.rank, keys.rank, value.rank) < 3 or query.shape[-3] != found.product.shape[-3]:
        return None
    scale, features = found.scale * query_scale * key_scale, query.shape[-1]
    usual = isinstance(features, int) and math.isclose(scale * math.sqrt(features), 1, rel_tol=1e-6)
    mask = _mask(b, found.steps)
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
