"""Cross-entropy on logits that are sliced by vocabulary, as in Megatron-LM (Shoeybi et al., 2019).

The logits are never gathered. Three numbers are all-reduced for each token: the largest logit, the sum of the
exponentials, and the target's logit. The backward pass needs no communication.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def sliced_cross_entropy(logits: Tensor, target: Tensor, start: int, group: dist.ProcessGroup) -> Tensor:
    """Each token's loss, given the logits of the classes from `start` on along dimension 1.

    Every device of the group gets all the losses, and must give them the same gradient.
    """
    return _SlicedCrossEntropy.apply(logits, target, start, group)


class _SlicedCrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, start: int, group: dist.ProcessGroup) -> Tensor:
        ctx.classes, ctx.dtype = logits.shape[1], logits.dtype
        if not ctx.classes:  # the last slice of a tiny vocabulary
            logits = logits.new_full((len(logits), 1, *logits.shape[2:]), -math.inf)
        index = (target - start).unsqueeze(1)
        own = (index >= 0) & (index < ctx.classes)
        index = index * own

        largest = logits.amax(1, keepdim=True).to(torch.promote_types(logits.dtype, torch.float32))
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        shifted = logits - largest
        chosen = shifted.gather(1, index).where(own, 0)
        dist.all_reduce(chosen, group=group)
        total = shifted.exp_().sum(1, keepdim=True)
        dist.all_reduce(total, group=group)
        ctx.save_for_backward(shifted.div_(total), index, own)
        return (total.log() - chosen).squeeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        probabilities, index, own = ctx.saved_tensors
        gradient = gradient.unsqueeze(1)
        result = (probabilities * gradient).scatter_add_(1, index, -gradient * own)
        return result[:, : ctx.classes].to(ctx.dtype), None, None, None
