"""Rules that take complex tensors apart, since ONNX has the types but next to no operator on them.

Each rule moves a `complex` node past the operator that reads it, until `real` and `imag` cancel it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ffcli.ops.complex import PARTS
from ffcli.ops.foreign import Onnx
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule, cases


def _parts(b: Builder, x: Value) -> tuple[Value, Value]:
    return (b.real(x), b.imag(x)) if x.dtype in PARTS else (x, b.full(shape=x.shape, dtype=x.dtype))


def _linear(b: Builder, operands: Sequence[Value]) -> Replacement:
    """An operator that is linear in its complex operands acts on the two parts alike."""
    op = b.node.op
    places = {place for place, x in enumerate(operands) if x and x.type.dtype in PARTS}
    if not places or op.name in ("real", "imag", "complex", "cast", "fft"):
        return None
    factors = op.factors(*(x.type for x in operands))
    if factors is None or places not in map(set, factors.linear):
        return None
    real, imaginary = (
        b.apply(op, [b.call(part, x) if place in places else x for place, x in enumerate(operands)])
        for part in ("real", "imag")
    )
    return [b.complex(*pair) for pair in zip(real, imaginary, strict=True)]


def _product(b: Builder, x: Value, y: Value) -> Replacement:
    if x.type.dtype not in PARTS:
        return None
    (p, q), (r, s), name = _parts(b, x), _parts(b, y), b.node.op.name
    if name == "div":
        squared = r * r + s * s
        return b.complex((p * r + q * s) / squared, (q * r - p * s) / squared)
    return b.complex(b.call(name, p, r) - b.call(name, q, s), b.call(name, p, s) + b.call(name, q, r))


def _function(b: Builder, x: Value) -> Replacement:
    if x.type.dtype not in PARTS:
        return None
    op: Any = b.node.op
    real, imaginary = _parts(b, x)
    if op.name == "abs":
        return b.sqrt(real * real + imaginary * imaginary).cast(b.node.outputs[0].dtype)
    if op.name == "exp":
        return b.complex(b.exp(real) * b.cos(imaginary), b.exp(real) * b.sin(imaginary))
    if op.name in ("scalar_mul", "scalar_div"):
        return b.complex(*b.apply(op, [real]), *b.apply(op, [imaginary]))
    return b.complex(*b.apply(op, [real]), imaginary)


def _cast(b: Builder, x: Value, dtype: str) -> Replacement:
    if dtype in PARTS:
        return b.complex(*(part.cast(PARTS[dtype]) for part in _parts(b, x)))
    return b.real(x).cast(dtype) if x.type.dtype in PARTS else None


def _transform(b: Builder, x: Value, axis: int, inverse: bool) -> Replacement:
    """ONNX's DFT has a batch first, and the two parts along the last axis."""
    packed = b.concat(*(part.unsqueeze(0, -1) for part in _parts(b, x)), axis=-1)
    attributes = {"axis": axis % x.rank + 1, "inverse": int(inverse)}
    (y,) = b.apply(Onnx.parse({"type": "DFT", "opset": 17, "attributes": attributes}, "field"), [packed])
    return b.complex(*(part.reshape(*x.shape) for part in y.split([1, 1], -1)))


RULES: list[Rule] = cases(
    "split-complex",
    "Compute on the real and the imaginary parts.",
    {"match": "y = real(complex(x, _)) | imag(complex(_, x))", "replace": lambda b, x, y: x.broadcast(*y.shape)},
    {"match": "(mul | matmul | div)(x, y)", "replace": _product},
    {"match": "(abs | exp | scalar_add | scalar_sub | scalar_mul | scalar_div)(x)", "replace": _function},
    {"match": "cast(x, dtype=dtype)", "replace": _cast},
    {"match": "fft(x, axis=axis, inverse=inverse)", "replace": _transform},
    {"match": "_(*operands)", "replace": _linear},
)
