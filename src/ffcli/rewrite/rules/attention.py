"""Finding attention in its products and its softmax, however the scale and the masks are arranged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ffcli.ir.dim import Dim, at_most
from ffcli.ops.attention import Attention
from ffcli.ops.reshaping import Reshaping
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Declined, Replacement, cases
from ffcli.rewrite.rules.cleanup import RESHAPE
from ffcli.rewrite.rules.positions import (
    Band,
    band_of_array,
    last_two_axes,
    operands_of,
    read_array,
    read_band,
    read_number,
)

#: The most scalings and masks that may stand between the first product and the softmax.
MAX_STEPS = 12
#: A score that is added to a number below this leaves no trace, so adding it is the same as overwriting with it.
_ABSORBING = -1e30
#: A key whose score has this much added gets no weight beside one that has not. It is about the lowest float16.
_HIDING = -6e4


class _Step(NamedTuple):
    """A node between the first product and the softmax. Its operand at `place` is the scores."""

    result: Value
    place: int


class _Scores(NamedTuple):
    product: Value
    #: What the product is multiplied by on its way to the softmax.
    scale: float
    steps: tuple[_Step, ...] = ()
    softcap: float | None = None


def _factor(x: Value) -> float | None:
    """What the node that makes `x` multiplies its operand by, if that is all it does."""
    if x.op not in ("scalar_mul", "scalar_div") or not (value := vars(x.node.op)["value"]):
        return None
    return float(value if x.op == "scalar_mul" else 1 / value)


def _unscaled(x: Value) -> tuple[Value, float]:
    scale = 1.0
    while factor := _factor(x):
        x, scale = operands_of(x)[0], scale * factor
    return x, scale


def _read_scores(x: Value, scale: float = 1.0, steps: int = MAX_STEPS) -> _Scores | None:
    """Walk back from the softmax to the product. `scale` is what `x` is multiplied by on the way there."""
    if x.op == "matmul":
        return _Scores(x, scale)
    operands = operands_of(x)
    if x.op == "tanh":
        capped, inner = _unscaled(operands[0])
        return _Scores(capped, inner * scale, softcap=scale) if capped.op == "matmul" and scale > 0 else None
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
        operands: list[Value | None] = list(operands_of(result))
        if mask is None and result.op == "add":
            mask = operands[1 - place]
        elif mask is not None or result.op == "where":
            operands[place] = mask or b.number(0, result.dtype)
            (mask,) = b.apply(result.node.op, operands)
    return mask


def _attention(b: Builder, scores: Value, value: Value, rate: float | None, sinks: Value | None = None) -> Replacement:
    if (found := _read_scores(scores)) is None:
        return None
    (query, query_scale), (keys, key_scale) = map(_unscaled, operands_of(found.product))
    # Matmul would repeat a single query head, and would take a vector for a row.
    if min(query.rank, keys.rank, value.rank) < 3 or query.shape[-3] != found.product.shape[-3]:
        return None
    scale, features = found.scale * query_scale * key_scale, query.shape[-1]
    usual = isinstance(features, int) and math.isclose(scale * math.sqrt(features), 1, rel_tol=1e-6)
    attrs = {"scale": None if usual else scale, "dropout": rate or 0, "softcap": found.softcap}
    return b.attention(query, keys.swap(), value, sinks, _mask(b, found.steps), use_sinks=sinks is not None, **attrs)


def _with_sinks(b: Builder, scores: Value, column: Value, kept: Value, value: Value, rate: float | None) -> Replacement:
    """gpt-oss joins one more column to the scores, and drops it after the softmax."""
    cut = vars(kept.node.op)
    from_the_start = cut["starts"][0] in (0, None) and (cut["steps"] or [1])[0] == 1
    if not (from_the_start and len(cut["axes"]) == 1 and kept.shape == scores.shape and column.shape[-1] == 1):
        return None
    sinks = operands_of(column)[0] if column.op == "broadcast" else column
    if sinks.shape[-3:] != (scores.shape[-3], 1, 1) or any(size != 1 for size in sinks.shape[:-3]):
        return None
    while isinstance(sinks.node.op, Reshaping):
        sinks = operands_of(sinks)[0]
    return _attention(b, scores, value, rate, sinks.reshape(scores.shape[-3]))


def _with_band(b: Builder, query: Value, key: Value, value: Value, rest: Sequence[Value]) -> Replacement:
    """What a mask says of positions alone becomes `causal` and `window`. Any padding mask stays."""
    op = b.node.op
    assert isinstance(op, Attention)
    sinks, mask = op.sinks_and_mask(rest)
    if mask is None:
        return None
    queries, keys = query.shape[-2], key.shape[-2]
    if mask.dtype == "bool":
        band, mask = _split_off_band(b, mask, queries, keys)
    else:
        band, mask = _band_of_addend(mask, queries, keys), None
    band &= Band(0 if op.causal else -math.inf, op.window - 1 if op.window else math.inf)
    if band != Band() and (band.low != 0 or band.high < 0):
        return None
    attrs = {"causal": band.low == 0, "window": int(band.high) + 1 if band.high < math.inf else None}
    return b.attention(query, key, value, sinks, mask, **op.attrs() | attrs)


def _split_off_band(b: Builder, mask: Value, queries: Dim, keys: Dim) -> tuple[Band, Value | None]:
    """The band, and the rest, of a mask that is their conjunction."""
    band, others, pending = Band(), [], [mask]
    seen = set()
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        if part.op in ("logical_and", "broadcast"):
            pending += operands_of(part)
            continue
        try:
            band &= read_band(part, last_two_axes(part, queries, keys))
        except Declined:
            others.append(part)
    if others and band == Band():
        raise Declined("no part of the mask follows from positions alone")
    return band, reduce(b.logical_and, others) if others else None


def _band_of_addend(mask: Value, queries: Dim, keys: Dim) -> Band:
    """The band in which a mask adds zero, where it hides all else, and leaves every query a key."""
    while mask.op in ("broadcast", "unsqueeze", "reshape") and operands_of(mask)[0].shape[-2:] == mask.shape[-2:]:
        mask = operands_of(mask)[0]
    axes = last_two_axes(mask, queries, keys)
    numbers = [read_number(operand) for operand in operands_of(mask)]
    if (array := read_array(mask, axes)) is not None and ((array == 0) | (array < _HIDING)).all():
        band = band_of_array(array == 0, axes)
    elif mask.op == "where" and 0 in numbers[1:] and min(number or 0 for number in numbers[1:]) < _HIDING:
        condition = operands_of(mask)[0]
        band = read_band(condition, last_two_axes(condition, queries, keys), negated=numbers[2] == 0)
    elif mask.op == "triu" and axes == (-2, -1) and (numbers[0] or 0) < _HIDING:
        band = Band(low=1 - vars(mask.node.op)["diagonal"])
    else:
        raise Declined("the mask is no band")
    # A query whose keys are all hidden by a finite number weighs them all alike, which no band does.
    if band.high < math.inf and not at_most(queries, keys):
        raise Declined("a query may see no key")
    return band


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
    "Find attention, with its scale, soft cap, sinks, masks, guard against NaN, dropout and repeated key heads.",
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
            "joined = concat(scores, column, axis=along)",
            "p = softmax(joined - reduce_max(joined, axes=axes, keepdims=True) | joined, axis=axis)",
            "kept = slice(p)",
            "(kept | dropout(kept, rate=rate)) @ value",
        ],
        "where": ["axis in [-1, p.rank - 1]", "along in [-1, p.rank - 1]", "axes in [None, [-1], [p.rank - 1]]"],
        "replace": _with_sinks,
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
    {"match": "attention(query, key, value, *rest)", "replace": _with_band},
)
