"""Pools: the maximum or the mean over a sliding window."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors
from ffcli.ir.fields import Activation
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, F, np, torch
from ffcli.ops.unary import activate
from ffcli.ops.window import Counts, Naturals, Windowed


class _Pool(Windowed):
    family = "reduction"

    kernel: Counts
    #: By default, the kernel.
    stride: Counts | None = None
    padding: Naturals = (0,)
    dilation: Counts = (1,)
    ceil_mode: bool = False
    activation: Activation | None = None
    #: The padding at the end of each dimension, where it differs from that at the start.
    padding_end: Naturals | None = None
    #: Pad so that each output size is ceil(size / stride), in place of `padding`.
    same_padding: bool = False

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        space = self.space(x, self.ceil_mode)
        return (*x[:2], *space)

    def _factors(self, x: TensorType, linear: bool) -> Factors:
        before, after, sizes = self.space_factors(x.dims)
        return Factors(f"b c {before} -> b c {after}", [[0]] if linear else (), sizes=sizes, then=self.activation)

    def _seen(self, at: LocalShards, x: Array, fill: float, beyond: float | None = None) -> list[Array]:
        """What each point of the kernel sees."""
        space = at.output.size[2:]
        padded = self.padded(x, space, fill, beyond)
        return [padded[touched] for _, touched in self.taps(tuple(x.shape), space)]

    def _native(self, kind: str, x: Array, **options: bool) -> Array:
        """PyTorch's own pool, or None for a window that it does not take."""
        sweeps = self.sweeps(tuple(x.shape))
        plain = all(s.dilation == 1 and s.before == s.after <= s.kernel // 2 and s.kernel <= s.size for s in sweeps)
        if not plain or self.same_padding or not x.is_floating_point():
            return None
        _, kernel, stride, _, padding, _ = zip(*sweeps, strict=True)
        return getattr(F, f"{kind}_pool{x.ndim - 2}d")(x, kernel, stride, padding, ceil_mode=self.ceil_mode, **options)


class MaxPool(_Pool):
    """The largest element in each window."""

    name = "max_pool"
    aliases = ("max_pool1d", "max_pool2d", "max_pool3d", "max_pooling")

    def factors(self, x: TensorType) -> Factors:
        return self._factors(x, linear=False)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
        return activate(self.activation, at, reduce(np.maximum, self._seen(at, x, lowest)))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        if (y := self._native("max", x)) is None:
            _, kernel, stride, dilation, _, _ = zip(*self.sweeps(tuple(x.shape)), strict=True)
            padded = self.padded(x, space := at.output.size[2:], -math.inf)
            y = getattr(F, f"max_pool{x.ndim - 2}d")(padded, kernel, stride, 0, dilation)[..., *map(slice, space)]
        return activate(self.activation, at, y, pytorch=True)


class AvgPool(_Pool):
    """The mean of each window."""

    name = "avg_pool"
    aliases = ("avg_pool1d", "avg_pool2d", "avg_pool3d", "average_pool", "average_pooling")
    saves = "nothing"

    count_include_pad: bool = True

    def factors(self, x: TensorType) -> Factors:
        return self._factors(x, linear=is_float(x.dtype))

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return activate(self.activation, at, self._mean(at, x, np))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        y = self._native("avg", x, count_include_pad=self.count_include_pad)
        return activate(self.activation, at, self._mean(at, x, torch) if y is None else y, pytorch=True)

    def _mean(self, at: LocalShards, x: Array, library: Any) -> Array:
        counts = self._seen(at, library.ones_like(x[:1, :1]), int(self.count_include_pad), beyond=0)
        return sum(self._seen(at, x, 0)) / sum(counts)
