"""Differentiable all-to-alls, for Ulysses and for expert parallelism. DTensor has none on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

#: From tokens [n, features], their experts [n, k] and those experts' weights [n, k], to the weighted sums.
ExpertsFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """An all-to-all, with a gradient, that sends and receives the given number of rows for each device in turn."""
    return _AllToAll.apply(rows, sent, received, group)


def all_to_all(shard: Tensor, gathered: int, sliced: int, group: dist.ProcessGroup) -> Tensor:
    """From slices of the dimension `gathered` to slices of `sliced`. On the CPU, DTensor would gather the whole."""
    ones = [1] * group.size()
    parts = exchange_rows(torch.stack(shard.tensor_split(group.size(), sliced)), ones, ones, group)
    return torch.cat(parts.unbind(), gathered)


class _AllToAll(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Any:
        ctx.reverse = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def dispatch_and_combine(
    experts: ExpertsFunction, tokens: Tensor, chosen: Tensor, weights: Tensor, count: int, group: dist.ProcessGroup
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
