"""What a step is made of: kernels and collectives, and the tensors that they read and write on one device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ffcli.ir.dtype import BITS

#: What memory is taken for. `buffers` are the gradients of activations, and `gradients` those of weights.
Use: TypeAlias = Literal["activations", "loss", "buffers", "gradients"]


def element_bytes(dtype: str) -> float:
    """The width of a type. An element of no fixed width, such as a string, counts as a byte."""
    return (BITS.get(dtype) or 8) / 8


class LocalTensor:
    """One device's shard of a tensor, for one microbatch."""

    __slots__ = (
        "base",
        "bytes",
        "dtype",
        "is_weight",
        "name",
        "remake",
        "requires_grad",
        "resident",
        "shape",
        "sources",
        "use",
    )

    def __init__(
        self, name: str, shape: tuple[float, ...], dtype: str, requires_grad: bool = False, use: Use = "activations"
    ) -> None:
        self.name, self.shape, self.dtype, self.requires_grad, self.use = name, shape, dtype, requires_grad, use
        self.bytes = math.prod(shape) * element_bytes(dtype)
        #: The memory that it takes while it is live. It is 0 for what is counted elsewhere, as weights are.
        self.resident = self.bytes
        self.is_weight = False
        #: For a view, the tensor whose memory it shows.
        self.base: LocalTensor | None = None
        #: For what a fused kernel never stores, the tensors that it is computed from.
        self.sources: tuple[LocalTensor, ...] = ()
        #: For what is dropped after the forward pass, the instructions that make it again for the backward pass.
        self.remake: tuple[Instruction, ...] = ()

    @property
    def elements(self) -> float:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(f'{size:g}' for size in self.shape)}]"


class Matmul(NamedTuple):
    """A `batch` of products of `[rows, inner]` by `[inner, columns]`."""

    rows: float
    columns: float
    inner: float
    dtype: str
    batch: float = 1


class FlashAttention(NamedTuple):
    """`flops` are the forward pass's, and `keys` the mean that a query sees, after what masks save."""

    flops: float
    batch: float
    heads: float
    queries: float
    keys: float
    head_size: float
    dtype: str
    backward: bool = False


@dataclass(slots=True, eq=False)
class Kernel:
    """A computation. One with no `work` is bound by memory bandwidth."""

    #: The node that it is for. The loss has none.
    node: str | None
    reads: tuple[LocalTensor, ...]
    writes: tuple[LocalTensor, ...]
    #: The bytes that it reads and writes.
    traffic: float
    work: Matmul | FlashAttention | None = None


@dataclass(slots=True, eq=False)
class Collective:
    """Communication among the devices along some mesh axes."""

    node: str | None
    reads: tuple[LocalTensor, ...]
    writes: tuple[LocalTensor, ...]
    kind: str
    axes: tuple[str, ...]
    #: The larger of what a device holds before and after.
    elements: float
    dtype: str
    #: The kind of kernel that it can run beside. With None, computation waits for it.
    beside: Literal["matmul", "attention"] | None = None
    #: In the all-to-all of a mixture of experts, how many experts each token goes to.
    experts_per_token: int = 0

    @property
    def bytes(self) -> float:
        return self.elements * element_bytes(self.dtype)


Instruction: TypeAlias = Kernel | Collective
