"""Normalizations, and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from ffcli.ir.factors import Factors, aligned, spec, words
from ffcli.ir.fields import ANY_CASE, Activation, Axes, Count, Integer, NonNegative, Probability
from ffcli.ir.initializer import Constant, Zero
from ffcli.ir.op import Op, WeightSpec, need_rank
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index, axis_indices
from ffcli.lazy import Array, F, np, torch
from ffcli.ops.unary import activate

_FIRST_VALUES = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


class _Norm(Op):
    family = "norm"

    def affine_axes(self, rank: int) -> Sequence[int]:
        """The input's axes that the weights run along."""
        return (1,)

    def weights(self, x: Shape) -> list[WeightSpec]:
        shape = tuple(x[axis_index(axis, len(x))] for axis in self.affine_axes(len(x)))
        return [
            WeightSpec(name, shape, Constant(value=_FIRST_VALUES[name]), statistic=name.startswith("running"))
            for name in self.weight_names()
        ]

    def infer_shape(self, sizes: Sizes, x: Shape, *weights: Shape) -> Shape | list[Shape]:
        return x

    def infer_dtype(self, x: str, *weights: str) -> str:
        return x

    def _factors(self, dimensions: list[str], *more_outputs: list[str]) -> Factors:
        weight = [dimensions[axis] for axis in self.affine_axes(len(dimensions))]
        return Factors(spec([dimensions, *[weight] * 4], [dimensions, *more_outputs]))

    def _spread(self, weight: Array, x: Array) -> Array:
        axes = self.affine_axes(x.ndim)
        return weight.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)])

    def _affine(self, y: Array, weight: Array = None, bias: Array = None) -> Array:
        y = y if weight is None else y * self._spread(weight, y)
        return y if bias is None else y + self._spread(bias, y)


def _moments(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array]:
    """The mean and the reciprocal of the standard deviation."""
    return x.mean(tuple(axes), keepdims=True), 1 / np.sqrt(x.var(tuple(axes), keepdims=True) + eps)


def _standardized(x: Array, axes: Sequence[int], eps: float) -> Array:
    mean, rstd = _moments(x, axes, eps)
    return (x - mean) * rstd


class _AcrossAxes(_Norm):
    axes: Axes = (-1,)
    eps: NonNegative = 1e-5
    affine: bool = True

    def affine_axes(self, rank: int) -> Sequence[int]:
        return sorted(axis_indices(self.axes, rank))

    def factors(self, x: TensorType, *weights: TensorType) -> Factors:
        return self._factors(words(len(x.dims), self.affine_axes(len(x.dims))))

    def _on_last_axes(self, function: Array, x: Array, weights: Sequence[Array]) -> Array:
        axes = tuple(self.affine_axes(x.ndim))
        last = tuple(range(x.ndim - len(axes), x.ndim))
        y = function(x.movedim(axes, last), [x.shape[axis] for axis in axes], *weights, eps=self.eps)
        return y.movedim(last, axes)


class LayerNorm(_AcrossAxes):
    """Zero mean and unit variance across `axes`, then a scale and a shift along them."""

    name = "layer_norm"
    aliases = ("layer_normalization",)

    use_bias: bool = True

    def weight_names(self) -> Sequence[str]:
        return ("weight", "bias")[: self.affine * (1 + self.use_bias)]

    def numpy(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        return self._affine(_standardized(x, self.axes, self.eps), *weights)

    def pytorch(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        return self._on_last_axes(F.layer_norm, x, weights)


class RmsNorm(_AcrossAxes):
    """Unit root mean square across `axes`, then a scale along them."""

    name = "rms_norm"
    aliases = ("rms_normalization",)

    #: The scale is 1 + weight, as in Gemma.
    zero_centered: bool = False

    def weight_names(self) -> Sequence[str]:
        return ("weight",) * self.affine

    def weights(self, x: Shape) -> list[WeightSpec]:
        specs = super().weights(x)
        return [spec._replace(initializer=Zero()) for spec in specs] if self.zero_centered else specs

    def numpy(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        return self._affine(x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.eps), *self._scales(weights))

    def pytorch(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        return self._on_last_axes(F.rms_norm, x, self._scales(weights))

    def _scales(self, weights: Sequence[Array]) -> Sequence[Array]:
        return [1 + weight for weight in weights] if self.zero_centered else weights


class BatchNorm(_Norm):
    """Normalizes each channel by the batch's statistics, or by running ones that it takes as weights."""

    name = "batch_norm"
    aliases = ("batch_norm1d", "batch_norm2d", "batch_norm3d", "batch_normalization")

    eps: NonNegative = 1e-5
    momentum: Probability | None = 0.1
    affine: bool = True
    activation: Activation | None = None
    statistics: Annotated[Literal["batch", "running"], ANY_CASE] = "batch"

    def weight_names(self) -> Sequence[str]:
        return ("weight", "bias") * self.affine + ("running_mean", "running_var") * (self.statistics == "running")

    def attrs(self) -> dict[str, object]:
        return super().attrs() | {"momentum": self.momentum}  # null is not its default

    def factors(self, x: TensorType, *weights: TensorType) -> Factors:
        pooled = self._pooled(len(x.dims)) if self.statistics == "batch" else ()
        return self._factors(words(len(x.dims), pooled))

    def numpy(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        if self.statistics == "batch":
            y = _standardized(x, self._pooled(x.ndim), self.eps)
        else:
            y = (x - self._spread(weights[-2], x)) / np.sqrt(self._spread(weights[-1], x) + self.eps)
        return activate(self.activation, at, self._affine(y, *weights[: 2 * self.affine]))

    def pytorch(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        named = zip(self.weight_names(), weights, strict=True)
        given = {name: weight.detach() if name.startswith("running") else weight for name, weight in named}
        operands = map(given.get, ("weight", "bias", "running_mean", "running_var"))
        y = torch.batch_norm(x, *operands, self.statistics == "batch", 0.0, self.eps, True)
        return activate(self.activation, at, y, pytorch=True)

    @staticmethod
    def _pooled(rank: int) -> tuple[int, ...]:
        return (0, *range(2, rank))


class InstanceNorm(_Norm):
    """Normalizes each channel of each sample across its space."""

    name = "instance_norm"
    aliases = ("instance_norm1d", "instance_norm2d", "instance_norm3d", "instance_normalization")

    eps: NonNegative = 1e-5
    affine: bool = False

    def weight_names(self) -> Sequence[str]:
        return ("weight", "bias") * self.affine

    def infer_shape(self, sizes: Sizes, x: Shape, *weights: Shape) -> Shape:
        need_rank(x, 3)
        return x

    def factors(self, x: TensorType, *weights: TensorType) -> Factors:
        return self._factors(words(len(x.dims), range(2, len(x.dims))))

    def numpy(self, at: LocalShards, x: Array, *weights: Array) -> Array:
        return self._affine(_standardized(x, range(2, x.ndim), self.eps), *weights)

    def pytorch(self, at: LocalShards, x: Array, weight: Array = None, bias: Array = None) -> Array:
        return torch.group_norm(x, x.shape[1], weight, bias, self.eps)


class GroupNorm(_Norm):
    """Normalizes each sample across its space and each group of channels."""

    name = "group_norm"
    aliases: ClassVar[tuple[str, ...]] = ("group_normalization",)

    num_groups: Count
    eps: NonNegative = 1e-5
    affine: bool = True

    def weight_names(self) -> Sequence[str]:
        return ("weight", "bias") * self.affine

    def infer_shape(self, sizes: Sizes, x: Shape, *weights: Shape) -> list[Shape]:
        need_rank(x, 2)
        sizes.divide(x[1], self.num_groups, f"{self.num_groups} groups do not divide {x[1]} channels")
        return [x, (x[0], self.num_groups), (x[0], self.num_groups)][: self.output_count]

    def factors(self, x: TensorType, *weights: TensorType) -> Factors:
        rule = self._factors(["b", "(g _)", *"_" * (len(x.dims) - 2)], ["b", "g"], ["b", "g"])
        return Factors(rule.spec, sizes={"g": self.num_groups})

    def numpy(self, at: LocalShards, x: Array, *weights: Array) -> tuple[Array, ...]:
        groups = self._groups_in(at)
        grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
        mean, rstd = _moments(grouped, [2], self.eps)
        y = self._affine(((grouped - mean) * rstd).reshape(x.shape), *weights)
        return (y, mean[..., 0], rstd[..., 0])[: self.output_count]

    def pytorch(self, at: LocalShards, x: Array, weight: Array = None, bias: Array = None) -> tuple[Array, ...]:
        sizes = (*x.shape[:2], math.prod(x.shape[2:]), self._groups_in(at))
        y, mean, rstd = torch.native_group_norm(x.contiguous(), weight, bias, *sizes, self.eps)
        return (y, mean.detach(), rstd.detach())[: self.output_count]

    def _groups_in(self, at: LocalShards) -> int:
        return self.num_groups * at.output.size[1] // at.output.logical[1]


class NativeGroupNorm(GroupNorm):
    """`group_norm`, which also gives each group's mean and reciprocal standard deviation."""

    name = "native_group_norm"
    aliases = ()

    @property
    def output_count(self) -> int:
        return 3


class Softmax(Op):
    """exp(x), scaled to add up to 1 along an axis."""

    name = "softmax"
    family = "norm"
    saves = "output"

    axis: Integer = -1

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        axis_index(self.axis, len(x))
        return x

    def factors(self, x: TensorType) -> Factors:
        return Factors(aligned(len(x.dims), [axis_index(self.axis, len(x.dims))]))

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return softmax(x, self.axis)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.softmax(self.axis)


class LogSoftmax(Softmax):
    """The logarithm of `softmax`."""

    name = "log_softmax"

    def numpy(self, at: LocalShards, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.log_softmax(self.axis)


def softmax(x: Array, axis: int = -1) -> Array:
    """Softmax in NumPy, with the maximum taken off first so that it cannot overflow."""
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)
