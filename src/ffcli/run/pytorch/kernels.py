"""Running one node on PyTorch tensors, in the types and on the device that a run has chosen."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from ffcli.errors import CannotRun, Error
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Node
from ffcli.ir.piece import Piece, Region
from ffcli.ir.sizes import Sizes
from ffcli.ir.values import to_array
from ffcli.lazy import Array
from ffcli.ops.foreign import Onnx
from ffcli.run.pytorch.onnx_kernels import differentiable
from ffcli.run.whole import compute, widened

_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True)
class Kernels:
    device: torch.device
    #: The type of every floating-point tensor, or None for each to have its own.
    floats: torch.dtype | None = None

    def dtype(self, name: str) -> torch.dtype:
        if self.floats and is_float(name):
            return self.floats
        if name not in _DTYPES:
            raise CannotRun(f"PyTorch cannot compute with tensors of type {name}", hint="use --backend numpy")
        return getattr(torch, name)

    def tensor(self, array: Array, dtype: str) -> torch.Tensor:
        kind = self.dtype(dtype)
        if not isinstance(array, torch.Tensor):
            array = torch.from_numpy(np.array(widened(array, dtype)))
        return array.to(self.device, kind)

    def source(self, node: Node) -> torch.Tensor:
        """The whole of a constant, a range or the like."""
        return self.run(node, Piece([], [Region.of(node.outputs[0].type)]), [])[0]

    def run(self, node: Node, at: Piece, operands: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        try:
            results = self._results(node, at, operands)
            tensors = [self.tensor(array, region.dtype) for array, region in zip(results, at.outputs, strict=True)]
        except Error as error:
            raise error.within(str(node)) from None
        except (RuntimeError, IndexError) as error:
            raise CannotRun(f"PyTorch cannot compute it: {str(error).splitlines()[0]}").within(str(node)) from error
        return [x if tensor.create_grad else x.detach() for x, tensor in zip(tensors, node.outputs, strict=True)]

    def _results(self, node: Node, at: Piece, operands: Sequence[torch.Tensor | None]) -> Sequence[Array]:
        types = [tensor.type for tensor in node.outputs]
        if all(t.value and None not in t.value and r.size == t.shape for t, r in zip(types, at.outputs, strict=True)):
            return list(map(to_array, types))  # sizes were derived from these, as computed in their own types
        with nullcontext() if self.device.type == "cpu" else self.device:
            if isinstance(node.op, Onnx):
                return _foreign(node.op, at, operands)
            result = node.op.pytorch(at, *operands)
        return result if isinstance(result, tuple) else [result]


def _foreign(op: Onnx, at: Piece, operands: Sequence[torch.Tensor | None]) -> Sequence[Array]:
    """Where no gradient flows, ONNX's own reference will do."""
    if any(x is not None and x.requires_grad for x in operands) and any(is_float(r.dtype) for r in at.outputs):
        return [differentiable(op.call((), Sizes()), at, *operands)]
    arrays = [x if x is None else (x.double() if x.is_floating_point() else x).numpy(force=True) for x in operands]
    return compute(op, at, arrays)
