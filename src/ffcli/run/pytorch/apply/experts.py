"""Expert parallelism, for experts that are stored as transformers stores them.

That is one module whose parameters have the experts along their first dimension, and which is called with the tokens,
each token's chosen experts, and their weights. Each device keeps some experts whole. An all-to-all takes every token to
its experts, and another brings the results back.

Llama 4's module is dense: it is called with a copy of every token for every expert, and all of those are sent.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from ffcli.run.pytorch.all_to_all import all_to_all, dispatch_and_combine
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.sharded.mode import CONTEXT, TENSOR, ShardingMode, Slicing


def is_experts(module: nn.Module) -> bool:
    """Whether a module is a stack of experts as described above."""
    count = getattr(module, "num_experts", None)
    parameters = list(module.parameters())
    if not parameters or any(p.ndim < 2 or len(p) != count for p in parameters) or max(p.ndim for p in parameters) < 3:
        return False
    is_routed = len(inspect.signature(module.forward).parameters) == 3
    return not list(module.buffers()) and (is_routed or _is_dense(module))


def _is_dense(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def parallelize_experts(
    experts: nn.Module, parent: nn.Module, submesh: DeviceMesh | None, mode: ShardingMode | None
) -> None:
    """Spread the experts over the devices of `submesh`, and have each device of a replica route its own tokens."""
    if submesh is not None:
        for name, p in list(experts.named_parameters(recurse=False)):
            shard = distribute_tensor(p.detach(), submesh, [Shard(0)], src_data_rank=None)
            experts.register_parameter(name, nn.Parameter(shard, p.requires_grad))
        experts.num_experts //= submesh.size()
    group = None if submesh is None else submesh.get_group()
    wrap = _dense_forward if _is_dense(experts) else _routed_forward
    experts.forward = wrap(experts, group, mode)
    if mode and len(inspect.signature(parent.forward).parameters) == 1:
        _flatten_locally(parent, mode)


def _routed_forward(experts: nn.Module, group: dist.ProcessGroup | None, mode: ShardingMode | None) -> Any:
    compute, signature = experts.forward, inspect.signature(experts.forward)

    def route(tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        with _local_parameters(experts):
            if group is None:
                return compute(tokens, chosen, weights)
            return dispatch_and_combine(compute, tokens, chosen, weights, experts.num_experts, group)

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        operands = signature.bind(*args, **kwargs).args
        with mode.paused() if mode else nullcontext():
            return _on_own_tokens(mode, route, *operands) if mode else route(*operands)

    return forward


def _dense_forward(experts: nn.Module, group: dist.ProcessGroup | None, mode: ShardingMode | None) -> Any:
    compute, own_count = experts.forward, experts.num_experts
    count = own_count * (group.size() if group else 1)

    def route(tokens: Tensor) -> Tensor:
        """Each row has one token's inputs to all the experts."""
        rows = tokens.unflatten(1, (count, -1)).transpose(0, 1)
        rows = all_to_all(rows, 1, 0, group) if group else rows
        with _local_parameters(experts):
            rows = compute(rows.flatten(0, 1).contiguous()).unflatten(0, (own_count, -1))
        rows = all_to_all(rows, 0, 1, group) if group else rows
        return rows.transpose(0, 1).flatten(1)

    def forward(rows: Tensor) -> Tensor:
        tokens = rows.unflatten(0, (count, -1)).transpose(0, 1).flatten(1)
        with mode.paused() if mode else nullcontext():
            tokens = _on_own_tokens(mode, route, tokens) if mode else route(tokens)
        return tokens.unflatten(1, (count, -1)).transpose(0, 1).flatten(0, 1)

    return forward


def _on_own_tokens(mode: ShardingMode, route: Any, *operands: Tensor) -> Tensor:
    """No token may be routed by two devices, since the experts' gradients are summed over all of them."""
    own = Slicing(*(0 if axis in mode.submeshes else None for axis in (CONTEXT, TENSOR)))
    count, slicing = len(operands[0]), mode.slicing(operands[0])
    if padding := -count % mode.mesh.size():
        padded = [nn.functional.pad(mode.to_local(x), (0, 0, 0, padding)) for x in operands]
        return mode.to_local(_on_own_tokens(mode, route, *padded))[:count]
    return mode.resliced(mode.from_local(route(*(mode.to_local(x, own) for x in operands)), own), slicing)


def _flatten_locally(block: nn.Module, mode: ShardingMode) -> None:
    """A block of experts flattens [batch, sequence] to tokens, which would gather a sliced sequence.

    It treats all tokens alike. So it is given them in the order in which the devices have them, as one long sample.
    """
    compute = block.forward

    def reshaped(x: Tensor, samples: int, slicing: Slicing) -> Tensor:
        with mode.paused():
            return mode.from_local(mode.to_local(x, slicing).reshape(samples, -1, x.shape[-1]), slicing)

    def forward(x: Tensor) -> Any:
        slicing = mode.by_sequence(x.shape)
        if x.ndim != 3:
            return compute(x)
        result = compute(reshaped(x, 1, slicing))
        y, *scores = result if isinstance(result, tuple) else (result,)
        is_flat = y.ndim == 2  # then the caller unflattens it
        y = reshaped(y.unsqueeze(0) if is_flat else y, len(x), slicing)
        y = y.flatten(0, 1) if is_flat else y
        return (y, *scores) if isinstance(result, tuple) else y

    block.forward = forward


@contextmanager
def _local_parameters(module: nn.Module) -> Iterator[None]:
    parameters = dict(module._parameters)
    module._parameters.update({name: local(p) for name, p in parameters.items()})
    try:
        yield
    finally:
        module._parameters.update(parameters)
