"""The operator that stands for a PyTorch operator with no rule here."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ffcli.errors import Error
from ffcli.ir.dim import Dim
from ffcli.ir.fields import Count
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import UNKNOWN, Shape, TensorType
from ffcli.lazy import Array
from ffcli.text import printable

#: What stands in the name of each of ATen's operators that multiply matrices, convolve or attend.
_PRODUCTS = re.compile(r"mm|mv|dot|matmul|linear|conv|attention|einsum|rnn|lstm|gru|matrix_|transformer|dist")
#: The most outputs that one node may claim.
MAX_OUTPUTS = 1 << 16


class Torch(Op):
    """A PyTorch operator with no rule here, such as a custom one. Its outputs have the shapes that were recorded."""

    name = "torch"
    family = "foreign"
    operands = ()
    variadic = True
    foldable = False

    #: Its name, such as `aten.linalg_eigh.default`.
    target: str
    #: Its arguments other than tensors, as text.
    arguments: str = ""
    outputs: Count = 1

    @property
    def output_count(self) -> int:
        return min(self.outputs, MAX_OUTPUTS)

    @property
    def title(self) -> str:
        return self.target.removesuffix(".default")

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        return [UNKNOWN] * self.output_count

    def macs(self, *shapes: Shape | None) -> Dim:
        if self.target.startswith("aten.") and not _PRODUCTS.search(self.target):
            return 0
        raise Error(f"the multiply-accumulates of {printable(self.title)} are not known")

    def numpy(self, at: LocalShards, *arrays: Array) -> Array:
        """Some of PyTorch's operators read and write files, so one that a file names is never called."""
        raise Error(f"there is no reference for {printable(self.title)}")

    pytorch = numpy
