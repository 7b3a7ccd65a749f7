"""Batch normalization over all the data-parallel replicas' samples. PyTorch's `SyncBatchNorm` needs a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.overrides import TorchFunctionMode


class SyncBatchNorm(TorchFunctionMode):  # type: ignore[misc]
    """Within this mode, `batch_norm` takes its statistics over the replicas along `submesh`, if there is one."""

    def __init__(self, submesh: dist.DeviceMesh | None) -> None:
        super().__init__()
        self.submesh = submesh

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        if func is torch.nn.functional.batch_norm:
            return self._batch_norm(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if running_mean is not None:  # FSDP casts the weights, and leaves the statistics in float32
            weight, bias = (None if w is None else w.to(running_mean.dtype) for w in (weight, bias))
        if self.submesh is None or not training:
            return torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        pooled, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
        own_variance, own_mean = torch.var_mean(wide, pooled, correction=0)
        mean = self._mean(own_mean)
        variance = self._mean(own_variance + (own_mean - mean).square())
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1] * self.submesh.size()
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        return torch.addcmul(shift.view(shape), wide, scale.view(shape)).to(x.dtype)

    def _mean(self, own: Tensor) -> Tensor:
        assert self.submesh is not None
        terms = DTensor.from_local(own / self.submesh.size(), self.submesh, [Partial()], grad_placements=[Replicate()])
        return terms.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
