"""Finding rotary embeddings: first the rotation, by any tables, and then tables that follow from positions alone."""

from __future__ import annotations

import math

from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, cases
from ffcli.rewrite.rules.cleanup import RESHAPE
from ffcli.rewrite.rules.positions import read_rotation, read_slice


def _pairs(first: Value, second: Value) -> tuple[Value, bool] | None:
    """The tensor whose features these two are between them, and whether they alternate in it."""
    left, right = read_slice(first), read_slice(second)
    if left is None or right is None or left[0] != right[0]:
        return None
    size = len(left[1]) * 2
    if left[0].shape[-1] != size:
        return None
    if (left[1], right[1]) == (range(size // 2), range(size // 2, size)):
        return left[0], False
    return (left[0], True) if (left[1], right[1]) == (range(0, size, 2), range(1, size, 2)) else None


def _by_halves(b: Builder, x: Value, first: Value, second: Value, cos: Value, sin: Value) -> Replacement:
    return b.apply_rotary(x.cast(cos.dtype), cos, sin) if _pairs(first, second) == (x, False) else None


def _by_neighbours(b: Builder, x: Value, first: Value, second: Value, cos: Value, sin: Value) -> Replacement:
    return b.apply_rotary(x, cos, sin, interleaved=True) if _pairs(first, second) == (x, True) else None


def _half_by_half(b: Builder, first: Value, second: Value, cos: Value, sin: Value) -> Replacement:
    if (found := _pairs(first, second)) is None:
        return None
    # DeepSeek pairs neighbours, but leaves the results in two halves.
    x = b.concat(first, second, axis=-1) if found[1] else found[0]
    return b.apply_rotary(x, b.concat(cos, cos, axis=-1), b.concat(sin, sin, axis=-1))


def _as_complex(b: Builder, pairs: Value, first: Value, second: Value, table: Value) -> Replacement:
    if _pairs(first, second) != (pairs, False):
        return None

    def for_both(half: Value) -> Value:
        return half.unsqueeze(-1).broadcast(*half.shape, 2).reshape(*half.shape[:-1], 2 * half.shape[-1])

    x = pairs.reshape(*pairs.shape[:-2], 2 * pairs.shape[-2])
    rotated: Value = b.apply_rotary(x, for_both(b.real(table)), for_both(b.imag(table)), interleaved=True)
    return rotated.reshape(*pairs.shape)


def _by_position(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Replacement:
    listed, magnitude = read_rotation(cos, sin, *x.shape[-2:])
    half = len(listed) // 2
    first, second = (listed[0::2], listed[1::2]) if interleaved else (listed[:half], listed[half:])
    if first != second or not all(map(math.isfinite, first)):
        return None
    return b.rotary_embedding(x, frequencies=first, magnitude=magnitude, interleaved=interleaved)


ROTARY = cases(
    "recognize-rotary",
    "Find rotary embeddings, and their frequencies where the positions are 0, 1, 2 and so on.",
    {
        "match": [
            "rotated = concat(-second, first, axis=axis)",
            "x * cos + rotated * sin | cast(x) * cos + cast(rotated) * sin",
        ],
        "where": "axis in [-1, x.rank - 1]",
        "replace": _by_halves,
    },
    {
        "match": [
            f"stacked = concat({RESHAPE}(-second), {RESHAPE}(first), axis=axis)",
            f"rotated = {RESHAPE}(stacked)",
            "x * cos + rotated * sin",
        ],
        "where": ["stacked.shape == [*first.shape, 2]", "axis in [-1, x.rank]", "rotated.shape == x.shape"],
        "replace": _by_neighbours,
    },
    {
        "match": "y = concat(first * cos - second * sin, second * cos + first * sin, axis=axis)",
        "where": "axis in [-1, y.rank - 1]",
        "replace": _half_by_half,
    },
    {
        "match": [
            "first = slice(pairs)",
            "second = slice(pairs)",
            f"numbers = complex({RESHAPE}(first), {RESHAPE}(second))",
            "rotated = numbers * table",
            f"y = concat({RESHAPE}(real(rotated)), {RESHAPE}(imag(rotated)), axis=axis)",
        ],
        "where": [
            "pairs.shape == [*numbers.shape, 2]",
            "rotated.shape == numbers.shape",
            "y.shape == pairs.shape",
            "axis in [-1, y.rank - 1]",
        ],
        "replace": _as_complex,
    },
    {"match": "apply_rotary(x, cos, sin, interleaved=interleaved)", "where": "x.rank >= 2", "replace": _by_position},
)
