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
from ffcli.ir.shards import LocalShards, Region
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, TensorType
from ffcli.ir.values import is_small, to_array, to_value
from ffcli.lazy import Array
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx.running import differentiable
from ffcli.run.pytorch.training import Precision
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
    #: The plan's precision, which may narrow or widen those own types.
    precision: Precision | None = None

    def dtype(self, name: str) -> torch.dtype:
        if self.floats and is_float(name):
            return self.floats
        if name not in _DTYPES:
            raise CannotRun(f"PyTorch cannot compute with tensors of type {name}", hint="use --backend numpy")
        own = getattr(torch, name)
        return self.precision.compute_type(own) if self.precision and own.is_floating_point else own

    def tensor(self, array: Array, dtype: str) -> torch.Tensor:
        """An array or a tensor, on the device and in the type that one of this type is computed in."""
        kind = self.dtype(dtype)
        return as_tensor(array, dtype).to(self.device, kind)

    def source(self, node: Node) -> torch.Tensor:
        """The whole of a constant, a range or the like."""
        return self.run(node, LocalShards([], [Region.of(node.outputs[0].type)]), [])[0]

    def run(self, node: Node, at: LocalShards, operands: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        try:
            results = self._results(node, at, operands)
            tensors = [self.tensor(array, region.dtype) for array, region in zip(results, at.outputs, strict=True)]
        except Error as error:
            raise error.within(str(node)) from None
        except (RuntimeError, IndexError) as error:
            raise CannotRun(f"PyTorch cannot compute it: {str(error).splitlines()[0]}").within(str(node)) from error
        return [x if tensor.create_grad else x.detach() for x, tensor in zip(tensors, node.outputs, strict=True)]

    def _results(self, node: Node, at: LocalShards, operands: Sequence[torch.Tensor | None]) -> Sequence[Array]:
        types = [tensor.type for tensor in node.outputs]
        if all(t.value and None not in t.value and r.size == t.shape for t, r in zip(types, at.outputs, strict=True)):
            return list(map(to_array, types))  # sizes were derived from these, as computed in their own types
        with nullcontext() if self.device.type == "cpu" else self.device:
            if isinstance(node.op, Onnx):
                return _foreign(node.op, at, operands)
            result = node.op.pytorch(at, *operands)
        return result if isinstance(result, tuple) else [result]


def as_tensor(array: Array, dtype: str) -> torch.Tensor:
    """A tensor as it is, or an array of the named type as a tensor that is at least as wide."""
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(widened(array, dtype)))


def _foreign(op: Onnx, at: LocalShards, operands: Sequence[torch.Tensor | None]) -> Sequence[Array]:
    """Where no gradient flows, ONNX's own reference will do."""
    if any(x is not None and x.requires_grad for x in operands) and any(is_float(r.dtype) for r in at.outputs):
        types = [OMITTED if x is None else _type_of(x, region) for x, region in zip(operands, at.operands, strict=True)]
        if not isinstance(ours := op.resolved(types, Sizes()), Onnx):
            result = ours.pytorch(at, *ours.operands_among(operands))
            return result if isinstance(result, tuple) else [result]
        return [differentiable(op.call((), Sizes()), at, *operands)]
    arrays = [x if x is None else (x.double() if x.is_floating_point() else x).numpy(force=True) for x in operands]
    return compute(op, at, arrays)


def _type_of(x: torch.Tensor, region: Region) -> TensorType:
    """An operand's type, with the values of a small one that has no gradient, since those may be sizes or scales."""
    found = TensorType(region.logical, region.dtype)
    if x.requires_grad or region.size != region.logical or not is_small(found):
        return found
    return found._replace(
        value=to_value(x.double().numpy(force=True) if x.is_floating_point() else x.numpy(force=True), region.dtype)
    )
