"""Data types: their names, widths and kinds."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ffcli.errors import Error, unknown
from ffcli.ir.dim import Dim, ceil_divide
from ffcli.lazy import np
from ffcli.text import quote

CONTAINERS = ("sequence", "optional", "map")
#: Bits per element, or None where there is no fixed width.
BITS: dict[str, int | None] = {
    "bool": 8,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": bits for bits in (16, 32, 64)},
    "bfloat16": 16,
    **{f"float8_{kind}": 8 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{f"float6_{kind}": 6 for kind in ("e2m3fn", "e3m2fn")},
    "float4_e2m1fn": 4,
    "complex64": 64,
    "complex128": 128,
    **dict.fromkeys(("string", *CONTAINERS)),
}

_SPELLINGS = {name.replace("_", ""): name for name in BITS} | {
    "half": "float16",
    "fp16": "float16",
    "f16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "f32": "float32",
    "double": "float64",
    "fp64": "float64",
    "f64": "float64",
    "long": "int64",
    "boolean": "bool",
}


def to_dtype(name: object) -> str:
    """The canonical name for a type in any of its usual spellings."""
    if not isinstance(name, str):
        raise Error(f'expected a data type such as "float32", found {quote(name)}')
    spelling = "".join(name.lower().split()).removeprefix("torch.").replace("_", "")
    if spelling not in _SPELLINGS:
        raise unknown("data type", name, BITS)
    return _SPELLINGS[spelling]


def is_float(dtype: str | None) -> bool:
    """Whether a type is a real floating-point one. False for an unknown type."""
    return dtype is not None and "float" in dtype


def is_integer(dtype: str | None) -> bool:
    """Whether a type is a signed or unsigned integer. False for an unknown type."""
    return dtype is not None and "int" in dtype


def byte_count(elements: Dim, dtype: str) -> Dim:
    """The bytes that so many elements take. Those narrower than a byte are packed."""
    if (bits := BITS[dtype]) is None:
        raise Error(f"the type {dtype} has no fixed size")
    return ceil_divide(elements * bits, 8)


@lru_cache
def numpy_dtype(dtype: str) -> Any:
    """NumPy's type of that name, or ml_dtypes'. Text and containers are objects."""
    if BITS[dtype] is None:
        return np.dtype(object)
    if hasattr(np, dtype):
        return np.dtype(dtype)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, dtype))
