"""Where the arrays that an operator is run on lie within their whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ffcli.errors import Error
from ffcli.ir.tensor import TensorType, integer_shape, spell_shape
from ffcli.lazy import Array, np


class Region(NamedTuple):
    """A box of `size` at `start`, within a tensor whose whole shape is `logical`."""

    logical: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, tensor: TensorType, slices: Sequence[int] | None = None) -> Region:
        """The whole of a tensor, or the piece with the given slice number along each dimension."""
        logical = integer_shape(tensor.shape)
        if logical is None or tensor.dtype is None:
            raise Error(f"a tensor of shape {spell_shape(tensor.shape)} has no definite size")
        if slices is None:
            return cls.whole(logical, tensor.dtype)
        size = tuple(whole // degree for whole, degree in zip(logical, tensor.degrees.shard, strict=True))
        return cls(logical, tuple(i * n for i, n in zip(slices, size, strict=True)), size, tensor.dtype)

    @classmethod
    def whole(cls, shape: tuple[int, ...], dtype: str) -> Region:
        """All of a tensor of this shape."""
        return cls(shape, (0,) * len(shape), shape, dtype)

    @property
    def box(self) -> tuple[Any, ...]:
        """The index that takes this region from the whole array."""
        return (..., *(slice(*self.span(axis)) for axis in range(len(self.size))))

    def span(self, axis: int) -> tuple[int, int]:
        """The first logical index along an axis, and the one past the last."""
        return self.start[axis], self.start[axis] + self.size[axis]


#: The region of an operand that is left out.
LEFT_OUT = Region.whole((), "")


class LocalShards(NamedTuple):
    """What one device has of a node: the region of each operand that it reads, and of each output that it makes.

    Most operators ignore it. Those that depend on positions, as a causal mask does, need to know where they are.
    """

    operands: Sequence[Region]
    outputs: Sequence[Region]
    #: Makes the node's generator, in the same state for each of its tasks. With None, dropout is the identity.
    random: Callable[[], np.random.Generator] | None = None

    @classmethod
    def whole(cls, operands: Sequence[TensorType], outputs: Sequence[TensorType]) -> LocalShards:
        """What a single device has: every operand and output whole."""
        return cls([Region.of(tensor) for tensor in operands], [Region.of(tensor) for tensor in outputs])

    @property
    def output(self) -> Region:
        """The region of the first output."""
        return self.outputs[0]

    def kept(self, rate: float, region: Region) -> Array:
        """A region of dropout's mask, which is drawn for the whole tensor so that all its pieces agree."""
        if self.random is None or not rate:
            return np.ones(region.size, bool)
        return self.random().random(region.logical, np.float32)[region.box] >= rate

    def dropout(self, x: Array, rate: float, region: Region) -> Array:
        """Dropout on a NumPy array, which is that region of its tensor."""
        if self.random is None or not rate:
            return x
        return np.where(self.kept(rate, region), x, 0) / (1 - rate if rate < 1 else 1)
