"""Operators that combine or rank the elements along axes."""

# Annotations are not postponed here: pydantic would evaluate those of a base again for each subclass.
import math
from collections.abc import Callable
from typing import ClassVar

from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr, maximum, minimum
from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors, aligned, spec, words
from ffcli.ir.fields import Axes, Integer, Size
from ffcli.ir.op import Op, Saves
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index, axis_indices, with_size
from ffcli.lazy import Array, np


class Reduce(Op):
    """The base of the operators that take axes away."""

    family = "reduction"
    folded_inputs = 1

    #: Whether it has no value for an empty axis.
    needs_elements: ClassVar[bool] = False

    def reduced(self, rank: int) -> tuple[int, ...]:
        raise NotImplementedError

    def _after(self, items: tuple[object, ...], one: object) -> Array:
        axes, keep = self.reduced(len(items)), vars(self)["keepdims"]
        return tuple(one if axis in axes else item for axis, item in enumerate(items) if keep or axis not in axes)

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        if self.needs_elements and any(x[axis] == 0 for axis in self.reduced(len(x))):
            raise Error("an axis that is reduced has no elements")
        shape: Shape = self._after(x, 1)
        return shape

    def is_additive(self, x: TensorType) -> bool:
        """Whether the results for slices add up to the result for the whole."""
        return False

    def factors(self, x: TensorType) -> Factors:
        additive, rank = self.is_additive(x), len(x.dims)
        names = words(rank, () if additive else self.reduced(rank))
        return Factors(spec([names], [self._after(tuple(names), "_")]), linear=[[0]] if additive else ())


class _OverAxes(Reduce):
    #: By default, all of them.
    axes: Axes | None = None
    keepdims: bool = False

    def reduced(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank)) if self.axes is None else axis_indices(self.axes, rank)

    def _in_pytorch(self, x: Array, method: str) -> Array:
        axes = self.reduced(x.ndim)  # given none, PyTorch would reduce all
        return getattr(x, method)(axes, keepdim=self.keepdims) if axes else x


def _value_range(x: Array) -> tuple[Array, Array]:
    """The least and the greatest value of an array's type: the maximum and the minimum of no elements, as in ONNX."""
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


def _all_sizes(x: Array) -> bool:
    return all(isinstance(item, int | Expr) for item in x.flat)


def _extreme(pick: Callable[..., Dim], at: LocalShards, x: Array) -> Array:
    to_one = math.prod(at.output.size) == 1
    return np.array(pick(*x.flat), dtype=object) if to_one and _all_sizes(x) else None


class ReduceSum(_OverAxes):
    """The sum over `axes`."""

    name = "reduce_sum"
    aliases = ("sum",)
    saves = "nothing"

    def is_additive(self, x: TensorType) -> bool:
        return True

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.sum(x, self.reduced(x.ndim), keepdims=self.keepdims)

    def on_sizes(self, at: LocalShards, x: Array) -> Array:
        return self.numpy(at, x) if _all_sizes(x) else None

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return self._in_pytorch(x, "sum")


class ReduceMean(_OverAxes):
    """The mean over `axes`."""

    name = "reduce_mean"
    aliases = ("mean",)
    saves = "nothing"

    def is_additive(self, x: TensorType) -> bool:
        return is_float(x.dtype)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.sum(x, self.reduced(x.ndim), keepdims=self.keepdims) / self._count(at)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return self._in_pytorch(x, "sum") / self._count(at)

    def _count(self, at: LocalShards) -> int:
        whole = at.operands[0].logical
        return math.prod(whole[axis] for axis in self.reduced(len(whole)))


class ReduceProd(_OverAxes):
    """The product over `axes`."""

    name = "reduce_prod"
    aliases = ("prod",)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.prod(x, self.reduced(x.ndim), keepdims=self.keepdims)

    def on_sizes(self, at: LocalShards, x: Array) -> Array:
        return self.numpy(at, x) if _all_sizes(x) else None

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        for axis in self.reduced(x.ndim):  # PyTorch takes one at a time
            x = x.prod(axis, keepdim=True)
        return x.reshape(at.output.size)


class ReduceMax(_OverAxes):
    """The largest element over `axes`."""

    name = "reduce_max"
    aliases = ("amax",)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.max(x, self.reduced(x.ndim), keepdims=self.keepdims, initial=_value_range(x)[0])

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return self._in_pytorch(x, "amax")

    def on_sizes(self, at: LocalShards, x: Array) -> Array:
        return _extreme(maximum, at, x)


class ReduceMin(_OverAxes):
    """The smallest element over `axes`."""

    name = "reduce_min"
    aliases = ("amin",)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.min(x, self.reduced(x.ndim), keepdims=self.keepdims, initial=_value_range(x)[1])

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return self._in_pytorch(x, "amin")

    def on_sizes(self, at: LocalShards, x: Array) -> Array:
        return _extreme(minimum, at, x)


class Argmax(Reduce):
    """The index of the first largest element along an axis."""

    name = "argmax"
    needs_elements = True
    saves = "nothing"

    axis: Integer = -1
    keepdims: bool = False

    def reduced(self, rank: int) -> tuple[int, ...]:
        return (axis_index(self.axis, rank),)

    def infer_dtype(self, x: str) -> str:
        return "int64"

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return getattr(np, self.name)(x, self.axis, keepdims=self.keepdims)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return getattr(x, self.name)(self.axis, keepdim=self.keepdims)


class Argmin(Argmax):
    """The index of the first smallest element along an axis."""

    name = "argmin"


class Cumsum(Op):
    """Running totals along an axis."""

    name = "cumsum"
    family = "reduction"
    folded_inputs = 1
    saves: ClassVar[Saves] = "nothing"

    axis: Integer

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        axis_index(self.axis, len(x))
        return x

    def factors(self, x: TensorType) -> Factors:
        return Factors(aligned(len(x.dims), [axis_index(self.axis, len(x.dims))]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return x.cumsum(self.axis)

    pytorch = numpy


class Cumprod(Cumsum):
    """Running products along an axis."""

    name = "cumprod"
    saves: ClassVar[Saves] = "operands"

    def factors(self, x: TensorType) -> Factors:
        return Factors(super().factors(x).spec)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return x.cumprod(self.axis)

    pytorch = numpy


def _ranking(x: Array, axis: int, descending: bool) -> Array:
    """The indices that sort `x`, with equal elements in their first order."""
    keys = x if not descending else ~x if x.dtype.kind in "iub" else -x
    return np.argsort(keys, axis, stable=True)


class Sort(Op):
    """The elements in order along an axis, and the index that each had. Equal ones keep their order."""

    name = "sort"
    family = "reduction"
    saves = "output"

    axis: Integer = -1
    descending: bool = False

    @property
    def output_count(self) -> int:
        return 2

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        axis_index(self.axis, len(x))
        return x

    def infer_dtype(self, x: str) -> list[str]:
        return [x, "int64"]

    def factors(self, x: TensorType) -> Factors:
        return Factors(aligned(len(x.dims), [axis_index(self.axis, len(x.dims))], outputs=2))

    def numpy(self, at: LocalShards, x: Array) -> tuple[Array, Array]:
        indices = _ranking(x, self.axis, self.descending)
        return np.take_along_axis(x, indices, self.axis), indices

    def pytorch(self, at: LocalShards, x: Array) -> tuple[Array, ...]:
        return tuple(x.sort(dim=self.axis, descending=self.descending, stable=True))


class TopK(Op):
    """The `k` largest elements along an axis, and their indices. Of equal ones, the first comes first."""

    name = "topk"
    family = "reduction"
    folded_inputs = 1
    saves = "output"

    k: Size
    axis: Integer = -1
    largest: bool = True
    #: Whether the order matters. The references sort in either case.
    sorted: bool = True

    @property
    def output_count(self) -> int:
        return 2

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        size = x[axis_index(self.axis, len(x))]
        sizes.at_least(size, self.k, f"k is {self.k}, but axis {self.axis} has only {size} elements")
        return with_size(x, self.axis, self.k)

    def infer_dtype(self, x: str) -> list[str]:
        return [x, "int64"]

    def factors(self, x: TensorType) -> Factors:
        return Factors(aligned(len(x.dims), [axis_index(self.axis, len(x.dims))], outputs=2))

    def numpy(self, at: LocalShards, x: Array) -> tuple[Array, Array]:
        indices = _ranking(x, self.axis, self.largest).take(np.arange(at.output.size[self.axis]), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def pytorch(self, at: LocalShards, x: Array) -> tuple[Array, ...]:
        ranked = x.sort(dim=self.axis, descending=self.largest, stable=True)
        return tuple(part.narrow(self.axis, 0, self.k) for part in ranked)
