"""Whether two arrays agree, and how closely they have to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ffcli.ir.dtype import BITS, is_float, numpy_dtype
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import spell_shape
from ffcli.lazy import Array

FLOAT64_TOLERANCE = 1e-9
FLOAT32_TOLERANCE = 3e-5
#: What float64 leaves of numbers of ordinary size that cancel.
RESIDUE = 1e-12
#: Numbers this large stand for infinity, as in masks, and say nothing of a tensor's scale.
_HUGE = 1e30


class Comparison(NamedTuple):
    """How one tensor compares with its reference."""

    tensor: str
    #: The largest error of an element, relative to its size or, if larger, the tensor's median size. None if infinite.
    error: float | None
    tolerance: float
    #: In words, how they differ. None if they agree.
    difference: str | None = None


def tolerance(dtype: str | None) -> float:
    """The relative error that rounding constants to this type may cause. Integers are exact."""
    if dtype in ("float64", "complex128"):
        return FLOAT64_TOLERANCE
    if dtype in ("float32", "complex64"):
        return FLOAT32_TOLERANCE
    if dtype is None or not is_float(dtype):
        return 0.0
    return min(float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) * (4 if BITS[dtype] == 16 else 1), 0.25)


def tolerances(graph: Graph) -> dict[str, float]:
    """Each tensor's tolerance: that of the narrowest type that it is computed from.

    An input or a cast that is only cast again does not count. Nothing is computed in its type, and a run rounds
    there exactly as the model does.
    """
    found: dict[str, float] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        upstream = max((found[name] for name in node.operands if name), default=0.0)
        for tensor in node.outputs:
            passing = (node.op.name == "input" or is_cast(node)) and tensor.name not in outputs
            passing = passing and all(map(is_cast, graph.consumers[tensor.name]))
            found[tensor.name] = upstream if passing else max(upstream, tolerance(tensor.type.dtype))
    return found


def is_cast(node: Node) -> bool:
    """Whether a node is our cast, or ONNX's, which is kept for the 8-bit types."""
    return node.op.title in ("cast", "Cast")


def compare(name: str, found: Array, expected: Array, allowed: float, slack: Array = RESIDUE) -> Comparison:
    """Compare element by element. NaN equals NaN, and `slack` is an absolute error that is not counted."""
    if isinstance(found, list) and isinstance(expected, list):
        return _compare_sequences(name, found, expected, allowed)
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        shapes = f"its shape is {spell_shape(found.shape)}, not {spell_shape(expected.shape)}"
        return Comparison(name, None, allowed, shapes)
    inexact = found.dtype.kind in "fc" and expected.dtype.kind in "fc"
    allowed = allowed if inexact else 0.0
    if np.array_equal(found, expected):
        return Comparison(name, 0.0, allowed)
    errors = _errors(found, expected, slack) if inexact else np.where(found == expected, 0.0, np.inf)
    place = np.unravel_index(errors.argmax(), errors.shape)
    error = float(errors[place]) if np.isfinite(errors[place]) else None
    if errors[place] <= allowed:
        return Comparison(name, error, allowed)
    count = f"{np.count_nonzero(errors > allowed):,} of {errors.size:,} elements differ"
    pair = f"{_spell(found[place])}, not {_spell(expected[place])}"
    return Comparison(name, error, allowed, f"{count}; {list(map(int, place))} is {pair}")


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    """The comparison that is furthest off. One that differs comes before any that agrees."""
    return max(comparisons, key=lambda found: (found.difference is not None, found.error or 0))


def _compare_sequences(name: str, found: list[Array], expected: list[Array], allowed: float) -> Comparison:
    if len(found) != len(expected):
        return Comparison(name, None, allowed, f"it has {len(found)} items, not {len(expected)}")
    items = [compare(name, a, b, allowed) for a, b in zip(found, expected, strict=True)]
    return worst(items) if items else Comparison(name, 0.0, allowed)


def _errors(found: Array, expected: Array, slack: Array) -> Array:
    sizes = np.abs(expected)
    sample = sizes[(sizes > 0) & (sizes < _HUGE)]
    scale = np.median(sample[:: 1 + len(sample) // 10_007]) if len(sample) else 0.0
    with np.errstate(all="ignore"):
        excess = np.abs(found - expected) - slack
        errors = np.nan_to_num(excess / np.maximum(sizes, scale), nan=np.inf, posinf=np.inf)
    return np.where((excess <= 0) | (found == expected) | (np.isnan(found) & np.isnan(expected)), 0.0, errors)


def _spell(element: Array) -> str:
    return f"{element:.7g}" if isinstance(element, np.floating) else str(element)
