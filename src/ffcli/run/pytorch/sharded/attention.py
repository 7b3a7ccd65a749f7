"""Attention on shards: heads over the tensor axis, and the sequence over the context axis.

There are two styles of context parallelism. Ulysses trades slices of the sequence for slices of the heads with an
all-to-all, before and after. The ring style keeps the queries sliced and gathers the keys and values, as Llama 3 was
trained; grouped keys are small beside the queries.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from ffcli.run.pytorch.all_to_all import all_to_all, exchange_rows
from ffcli.run.pytorch.sharded.mode import CONTEXT, TENSOR, ShardingMode, Slicing

HEADS, SEQUENCE = 1, 2


def attention(
    mode: ShardingMode,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """The rule for `scaled_dot_product_attention`, on [batch, heads, sequence, features]."""
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[HEADS] != value.shape[HEADS]:
        return NotImplemented
    if query.shape[HEADS] % key.shape[HEADS]:
        return NotImplemented
    contexts, tensors = mode.degree(CONTEXT), mode.degree(TENSOR)
    heads, length = query.shape[HEADS], query.shape[SEQUENCE]
    by_sequence = contexts > 1 and length % contexts == 0 and key.shape[SEQUENCE] == length
    by_head = tensors > 1 and heads % tensors == 0
    slicing = Slicing(SEQUENCE if by_sequence else None, HEADS if by_head else None)
    head_shards = tensors if by_head else 1
    ulysses = by_sequence and mode.ulysses and heads % (head_shards * contexts) == 0
    if ulysses:
        head_shards *= contexts

    if key.shape[HEADS] % head_shards:  # each shard of the heads needs a copy of its key head
        copies = math.lcm(key.shape[HEADS], head_shards) // key.shape[HEADS]
        key, value = (_repeat_heads(mode, x, copies, slicing.context) for x in (key, value))
    q = mode.to_local(query, slicing)
    k, v = (mode.to_local(x, slicing if ulysses else slicing.without(SEQUENCE)) for x in (key, value))
    mask = attn_mask
    if mask is not None:
        mask = mode.to_local(mask)[(None,) * (4 - mask.ndim)]
        broadcast = [dim for dim in (HEADS, SEQUENCE) if mask.shape[dim] == 1]
        mask = mode.to_local(mask, slicing.without(*broadcast, *[SEQUENCE] * ulysses), partial_gradient=by_head)

    attend = partial(func, dropout_p=dropout_p, **options)
    with mode.own_random_numbers(slicing, q.device) if dropout_p else nullcontext():
        if ulysses:
            group = mode.submeshes[CONTEXT].get_group()
            if mask is not None and mask.shape[HEADS] > 1:
                mask = mask.chunk(contexts, HEADS)[mode.rank(CONTEXT)]
            q, k, v = (all_to_all(x, SEQUENCE, HEADS, group) for x in (q, k, v))
            y = all_to_all(attend(q, k, v, mask, is_causal=is_causal), HEADS, SEQUENCE, group)
        elif by_sequence and is_causal:
            y = _balanced_causal(mode, attend, q, k, v)
        else:
            y = attend(q, k, v, mask, is_causal=is_causal)
    return mode.from_local(y, slicing)


def _repeat_heads(mode: ShardingMode, x: Tensor, copies: int, context: int | None) -> Tensor:
    return mode.from_local(mode.to_local(x, Slicing(context)).repeat_interleave(copies, HEADS), Slicing(context))


def _balanced_causal(mode: ShardingMode, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention for this device's queries, with equal work on every device.

    Later queries see more keys. So device i of n swaps the second half of its queries with device n - 1 - i.
    """
    count, rank, length = mode.degree(CONTEXT), mode.rank(CONTEXT), q.shape[SEQUENCE]
    mirror = count - 1 - rank

    def attend_up_to(queries: Tensor, end: int) -> Tensor:
        return attend(queries, k[:, :, :end], v[:, :, :end], causal_lower_right(queries.shape[SEQUENCE], end))

    def swap(x: Tensor) -> Tensor:
        rows = [int(other == mirror) for other in range(count)]
        return exchange_rows(x[None], rows, rows, mode.submeshes[CONTEXT].get_group())[0]

    if length == 1:
        return attend_up_to(q, rank + 1)
    first, second = q.tensor_split(2, SEQUENCE)
    early = attend_up_to(first, rank * length + first.shape[SEQUENCE])
    late = swap(attend_up_to(swap(second), (mirror + 1) * length))
    return torch.cat([early, late], SEQUENCE)
