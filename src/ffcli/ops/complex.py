"""Complex numbers and the Fourier transform, which rotary embeddings and audio models are written with."""

from __future__ import annotations

from typing import Any

from ffcli.errors import Error
from ffcli.ir.factors import Factors, aligned
from ffcli.ir.fields import Integer
from ffcli.ir.op import Op, same_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index
from ffcli.lazy import Array, np, torch
from ffcli.ops.binary import Binary
from ffcli.ops.pointwise import Pointwise, row

#: The type of each complex type's two parts.
PARTS = {"complex64": "float32", "complex128": "float64"}


def _part_dtype(dtype: str) -> str:
    if dtype not in PARTS:
        raise Error(f"it needs complex numbers, but is given {dtype}", hint='cast them to "complex64"')
    return PARTS[dtype]


def _whole_dtype(*dtypes: str) -> str:
    part = same_dtype(*dtypes)
    for whole, its_part in PARTS.items():
        if part == its_part:
            return whole
    raise Error(f"the parts must be float32 or float64, but are {part}")


_PART: dict[str, Any] = {"linear": [[0]], "saves": "nothing", "infer_dtype": lambda self, x: _part_dtype(x)}

# fmt: off
row(Binary, "complex", "left + right * i", lambda a, b: a + 1j * b, lambda a, b: torch.complex(a, b),
    linear=[[0, 1]], saves="nothing", infer_dtype=lambda self, *dtypes: _whole_dtype(*dtypes))
row(Pointwise, "real", "The real part.", lambda x: x.real, lambda x: x.real, **_PART)
row(Pointwise, "imag", "The imaginary part.", lambda x: x.imag, lambda x: x.imag, **_PART)
# fmt: on


class Fft(Op):
    """The discrete Fourier transform of complex numbers along an axis. The inverse divides by the length."""

    name = "fft"
    family = "reduction"
    saves = "nothing"

    axis: Integer = -1
    inverse: bool = False

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        axis_index(self.axis, len(x))
        return x

    def infer_dtype(self, x: str) -> str:
        _part_dtype(x)
        return x

    def factors(self, x: TensorType) -> Factors:
        return Factors(aligned(len(x.dims), [axis_index(self.axis, len(x.dims))]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return (np.fft.ifft if self.inverse else np.fft.fft)(x, axis=self.axis)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return (torch.fft.ifft if self.inverse else torch.fft.fft)(x, dim=self.axis)
