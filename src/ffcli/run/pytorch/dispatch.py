"""Expert parallelism's two all-to-alls: tokens to the devices that have their experts, and the results back."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ffcli.run.pytorch.groups import exchange_rows

#: From tokens [n, features], their experts [n, k] and those experts' weights [n, k], to the weighted sums.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def dispatch_and_combine(
    experts: Experts, tokens: Tensor, chosen: Tensor, weights: Tensor, count: int, group: dist.ProcessGroup
) -> Tensor:
    """Run a mixture in which each device of a group has the next `count` experts, which `experts` numbers from 0."""
    devices, top_k = group.size(), chosen.shape[1]
    exists = (chosen >= 0) & (chosen < devices * count)
    chosen, weights = (chosen * exists).flatten(), weights * exists
    order = chosen.argsort(stable=True)
    sent_counts = torch.bincount(chosen, minlength=devices * count).view(devices, count)
    received_counts = exchange_rows(sent_counts, [1] * devices, [1] * devices, group)
    sent, received = sent_counts.sum(1).tolist(), received_counts.sum(1).tolist()
    rows = exchange_rows(tokens[order // top_k], sent, received, group)

    ids = torch.arange(count, device=rows.device).repeat(devices).repeat_interleave(received_counts.flatten())
    if not len(ids):  # a device that was sent no token still needs a backward pass, since the others wait for it
        rows, ids = rows.sum(0, keepdim=True), ids.new_zeros(1)
    results = experts(rows, ids[:, None], weights.new_ones(len(ids), 1))[: sum(received)]

    results = exchange_rows(results, received, sent, group)[order.argsort()]
    return (results.unflatten(0, (-1, top_k)) * weights[..., None]).sum(1).to(tokens.dtype)
