"""Complex numbers and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ffcli.formats.pytorch.aten.movement import roll, unfold
from ffcli.formats.pytorch.aten.table import always, aten
from ffcli.formats.pytorch.lowering import Lowering, axes_of
from ffcli.ir.dim import Dim
from ffcli.ir.tensor import Tensor
from ffcli.ops.complex import PARTS

#: The power of the length by which each `norm` scales a forward transform. An inverse gets the opposite.
_SCALING = {None: 0, "backward": 0, "ortho": -0.5, "forward": -1}


def _as_complex(c: Lowering, x: Tensor) -> Tensor:
    return c.cast(x, "complex128" if x.dtype in ("float64", "complex128") else "complex64")


@aten("complex")
def from_parts(c: Lowering, real: Tensor, imaginary: Tensor) -> Tensor:
    return c.op("complex", real, imaginary)


@aten("polar")
def polar(c: Lowering, length: Tensor, angle: Tensor) -> Tensor:
    return c.op("complex", c.mul(length, c.op("cos", angle)), c.mul(length, c.op("sin", angle)))


@aten("real imag", view=always)
def part(c: Lowering, x: Tensor) -> Tensor:
    return c.op(c.name, x) if x.dtype in PARTS else x


@aten("angle")
def angle(c: Lowering, x: Tensor) -> Tensor:
    x = _as_complex(c, x)
    return c.op("atan2", c.op("imag", x), c.op("real", x))


@aten("conj _conj conj_physical")
def conjugate(c: Lowering, x: Tensor) -> Tensor:
    return c.op("complex", c.op("real", x), c.op("neg", c.op("imag", x))) if x.dtype in PARTS else x


@aten("adjoint mH")
def adjoint(c: Lowering, x: Tensor) -> Tensor:
    return conjugate(c, c.move(x, [-1], [-2]))


@aten("view_as_complex")
def view_as_complex(c: Lowering, x: Tensor) -> Tensor:
    return c.op("complex", c.select(x, -1, 0), c.select(x, -1, 1))


@aten("view_as_real")
def view_as_real(c: Lowering, x: Tensor) -> Tensor:
    return c.stack([c.op("real", x), c.op("imag", x)], -1)


def _fitted(c: Lowering, x: Tensor, axis: int, length: Dim | None) -> Tensor:
    """Cut short or padded with zeros."""
    return x if length in (None, -1) else c.pad(x, {axis: (0, length - x.shape[axis])})


def _transform(c: Lowering, x: Tensor, axis: int, inverse: bool, norm: str | None) -> Tensor:
    y = c.op("fft", _as_complex(c, x), axis=axis, inverse=inverse)
    if power := _SCALING[norm]:
        scale = c.binary("pow", c.cast(x.shape[axis], PARTS[y.dtype]), -power if inverse else power)
        return c.mul(y, c.cast(scale, y.dtype))
    return y


def _from_real(c: Lowering, x: Tensor, axis: int, length: Dim | None, norm: str | None) -> Tensor:
    x = _fitted(c, x, axis, length)
    return _fitted(c, _transform(c, x, axis, False, norm), axis, x.shape[axis] // 2 + 1)


def _to_real(c: Lowering, x: Tensor, axis: int, length: Dim | None, norm: str | None) -> Tensor:
    """The frequencies past the middle are the conjugates of those before it, in reverse."""
    length = 2 * (x.shape[axis] - 1) if length is None or length == -1 else length
    x = _fitted(c, _as_complex(c, x), axis, length // 2 + 1)
    mirrored = c.op("take", x, c.op("arange", start=(length - 1) // 2, end=0, step=-1), axis=axis)
    return c.op("real", _transform(c, c.concat([x, conjugate(c, mirrored)], axis), axis, True, norm))


@aten("fft_fftn fft_ifftn fft_rfftn fft_irfftn")
def along_axes(c: Lowering, x: Tensor, lengths: Any = None, dims: Any = None, norm: str | None = None) -> Tensor:
    axes = axes_of(x, dims) if dims or not lengths else list(range(-len(lengths), 0))
    steps = list(zip(axes, lengths or [None] * len(axes), strict=True))
    inverse, real = c.name.startswith("fft_i"), "rfft" in c.name
    if real and not inverse:
        x = _from_real(c, x, *steps[-1], norm)
    for axis, length in steps[:-1] if real else steps:
        x = _transform(c, _fitted(c, x, axis, length), axis, inverse, norm)
    return _to_real(c, x, *steps[-1], norm) if real and inverse else x


@aten("fft_fft fft_ifft fft_rfft fft_irfft")
def along_one(c: Lowering, x: Tensor, length: Dim | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return along_axes(c, x, [length], [dim], norm)


@aten("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2")
def along_two(c: Lowering, x: Tensor, lengths: Any = None, dims: Sequence[int] = (-2, -1), norm: Any = None) -> Tensor:
    return along_axes(c, x, lengths, dims, norm)


@aten("fft_fftshift fft_ifftshift")
def shifted(c: Lowering, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    axes, sign = axes_of(x, dims), 1 if c.name == "fft_fftshift" else -1
    return roll(c, x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


@aten("fft_fftfreq fft_rfftfreq")
def frequencies(c: Lowering, length: Dim, spacing: float = 1.0) -> Tensor:
    if c.name == "fft_rfftfreq":
        steps = c.arange(length // 2 + 1)
    else:  # those past the middle are negative
        steps = c.sub(c.binary("mod", c.add(c.arange(length), length // 2), length), length // 2)
    return c.div(c.cast(steps), c.mul(c.cast(length), spacing))


@aten("stft.default")
def stft(
    c: Lowering,
    x: Tensor,
    length: int,
    hop: int | None = None,
    window_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    window = window or c.full([window_length or length], 1, x.dtype)
    spare = length - window.shape[0]
    frames = c.mul(unfold(c, x, -1, length, hop or length // 4), c.pad(window, {0: (spare // 2, spare - spare // 2)}))
    norm = "ortho" if normalized else None
    if onesided is False or x.dtype in PARTS:
        spectra = _transform(c, frames, -1, False, norm)
    else:
        spectra = _from_real(c, frames, -1, None, norm)
    y = c.move(spectra, [-1], [-2])
    return y if c.dtype in PARTS else view_as_real(c, y)
