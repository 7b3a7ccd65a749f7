"""Convolutions, in any number of dimensions."""

from __future__ import annotations

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.fields import Activation, Count
from ffcli.ir.initializer import bias_default, layer_default
from ffcli.ir.op import WeightSpec
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, F, np
from ffcli.ops.unary import activate
from ffcli.ops.window import Counts, Naturals, Windowed, pad_space, per_axis


class _Convolution(Windowed):
    family = "matrix"

    out_channels: Count
    kernel: Counts
    stride: Counts = (1,)
    padding: Naturals = (0,)
    dilation: Counts = (1,)
    groups: Count = 1
    use_bias: bool = True
    activation: Activation | None = None
    #: The padding at the end of each dimension, where it differs from that at the start.
    padding_end: Naturals | None = None

    def weight_names(self) -> tuple[str, ...]:
        return ("weight", "bias")[: 1 + self.use_bias]

    def _weights(self, x: Shape, transposed: bool) -> list[WeightSpec]:
        kernel = tuple(sweep.kernel for sweep in self.sweeps(x))
        first, second = (x[1], self.out_channels) if transposed else (self.out_channels, x[1])
        shape = (first, second // self.groups, *kernel)
        bias = WeightSpec("bias", (self.out_channels,), bias_default(product(shape[1:])))
        return [WeightSpec("weight", shape, layer_default()), bias][: 1 + self.use_bias]

    def _check_groups(self, sizes: Sizes, x: Shape) -> None:
        for channels, side in ((x[1], "input"), (self.out_channels, "output")):
            sizes.divide(channels, self.groups, f"{self.groups} groups do not divide {channels} {side} channels")

    def _factors(self, x: TensorType, weight: str, before: str, after: str, sizes: dict[str, Dim]) -> Factors:
        spec = f"b (g c) {before}, {weight} {'_ ' * (len(x.dims) - 2)}, (g o) -> b (g o) {after}"
        return Factors(spec, linear=[[0], [1]], bias=[2], sizes={"g": self.groups, **sizes}, then=self.activation)


class Conv(_Convolution):
    """A convolution over `[batch, channels, *space]`."""

    name = "conv"
    aliases = ("conv1d", "conv2d", "conv3d", "convolution")

    #: Pad so that each output size is ceil(size / stride), in place of `padding`.
    same_padding: bool = False

    def weights(self, x: Shape) -> list[WeightSpec]:
        return self._weights(x, transposed=False)

    def infer_shape(self, sizes: Sizes, x: Shape, *weights: Shape) -> Shape:
        self._check_groups(sizes, x)
        return (x[0], self.out_channels, *self.space(x))

    def factors(self, x: TensorType, *weights: TensorType) -> Factors:
        return self._factors(x, "(g o) c", *self.space_factors(x.dims))

    def macs(self, y: Shape, x: Shape, weight: Shape, *bias: Shape) -> Dim:
        return product(y) * product(weight[1:])

    def numpy(self, at: LocalShards, x: Array, weight: Array, bias: Array = 0) -> Array:
        batch, channels, *space = at.output.size
        groups = x.shape[1] // weight.shape[1]  # those in this piece
        padded = self.padded(x, tuple(space), 0)
        y = sum(
            weight[point].reshape(groups, channels // groups, -1)
            @ padded[touched].reshape(batch, groups, weight.shape[1], product(space))
            for point, touched in self.taps(x.shape, tuple(space))
        )
        return activate(self.activation, at, np.reshape(y + _per_channel(bias, groups), at.output.size))

    def pytorch(self, at: LocalShards, x: Array, weight: Array, bias: Array = None) -> Array:
        _, _, stride, dilation, before, after = zip(*self.sweeps(tuple(x.shape)), strict=True)
        x, padding = (x, before) if before == after else (self.padded(x, at.output.size[2:], 0), 0)
        convolve = getattr(F, f"conv{x.ndim - 2}d")
        y = convolve(x, weight, bias, stride, padding, dilation, x.shape[1] // weight.shape[1])
        return activate(self.activation, at, y, pytorch=True)


class ConvTranspose(_Convolution):
    """The transpose of a convolution, which spreads each input point over a window."""

    name = "conv_transpose"
    aliases = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")

    output_padding: Naturals = (0,)

    def weights(self, x: Shape) -> list[WeightSpec]:
        return self._weights(x, transposed=True)

    def infer_shape(self, sizes: Sizes, x: Shape, *weights: Shape) -> Shape:
        self._check_groups(sizes, x)
        extras = per_axis("output_padding", self.output_padding, len(x) - 2)
        space = [
            (s.size - 1) * s.stride + s.reach + extra - s.before - s.after
            for s, extra in zip(self.sweeps(x), extras, strict=True)
        ]
        if any(isinstance(size, int) and size < 1 for size in space):
            raise Error("the padding leaves nothing of the output")
        return (x[0], self.out_channels, *space)

    def factors(self, x: TensorType, *weights: TensorType) -> Factors:
        space = "_ " * (len(x.dims) - 2)
        return self._factors(x, "(g c) o", space, space, {})

    def macs(self, y: Shape, x: Shape, weight: Shape, *bias: Shape) -> Dim:
        return product(x) * product(weight[1:])

    def numpy(self, at: LocalShards, x: Array, weight: Array, bias: Array = 0) -> Array:
        batch, channels = at.output.size[:2]
        groups = channels // weight.shape[1]
        y = np.zeros((batch, channels, *((s.size - 1) * s.stride + s.reach for s in self.sweeps(x.shape))))
        grouped = x.reshape(batch, groups, x.shape[1] // groups, product(x.shape[2:]))
        for point, touched in self.taps(x.shape, x.shape[2:]):
            spread = weight[point].reshape(groups, -1, weight.shape[1]).swapaxes(1, 2) @ grouped
            y[touched] += spread.reshape(batch, channels, *x.shape[2:])
        y = self._cropped(at, y) + np.reshape(bias, (-1, *[1] * (x.ndim - 2)))
        return activate(self.activation, at, y)

    def pytorch(self, at: LocalShards, x: Array, weight: Array, bias: Array = None) -> Array:
        _, _, stride, dilation, _, _ = zip(*self.sweeps(tuple(x.shape)), strict=True)
        convolve = getattr(F, f"conv_transpose{x.ndim - 2}d")
        y = self._cropped(at, convolve(x, weight, None, stride, 0, 0, at.output.size[1] // weight.shape[1], dilation))
        y = y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))
        return activate(self.activation, at, y, pytorch=True)

    def _cropped(self, at: LocalShards, y: Array) -> Array:
        y = pad_space(y, [(0, n) for n in per_axis("output_padding", self.output_padding, y.ndim - 2)], 0)
        sweeps = self.sweeps(at.operands[0].size)
        return y[..., *(slice(s.before, s.before + n) for s, n in zip(sweeps, at.output.size[2:], strict=True))]


def _per_channel(bias: Array, groups: int) -> Array:
    return np.reshape(bias, (groups, -1, 1)) if np.ndim(bias) else bias
