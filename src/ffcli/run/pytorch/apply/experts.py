"""Expert parallelism, for experts that are stored as transformers stores them.

That is one module whose parameters have the experts along their first dimension, and which is called with the tokens,
each token's chosen experts, and their weights. Each device keeps some experts whole. An all-to-all takes every token to
its experts, and another brings the results back.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from ffcli.run.pytorch.all_to_all import dispatch_and_combine
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.sharded.mode import CONTEXT, TENSOR, ShardingMode, Slicing


def is_experts(module: nn.Module) -> bool:
    """Whether a module is a stack of experts as described above."""
    count = getattr(module, "num_experts", None)
    parameters = list(module.parameters())
    if not parameters or any(p.ndim < 2 or len(p) != count for p in parameters) or max(p.ndim for p in parameters) < 3:
        return False
    return not any(True for _ in module.buffers()) and len(inspect.signature(module.forward).parameters) == 3


def parallelize_experts(
    experts: nn.Module, parent: nn.Module, submesh: DeviceMesh | None, mode: ShardingMode | None
) -> None:
    """Spread the experts over the devices of `submesh`, and have each device of a replica route its own tokens."""
    if submesh is not None:
        for name, p in list(experts.named_parameters(recurse=False)):
            shard = distribute_tensor(p.detach(), submesh, [Shard(0)], src_data_rank=None)
            experts.register_parameter(name, nn.Parameter(shard, p.requires_grad))
        experts.num_experts //= submesh.size()
    compute, signature = experts.forward, inspect.signature(experts.forward)

    def route(tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        with _local_parameters(experts):
            if submesh is None:
                return compute(tokens, chosen, weights)
            return dispatch_and_combine(compute, tokens, chosen, weights, experts.num_experts, submesh.get_group())

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        operands = signature.bind(*args, **kwargs).args
        with mode.paused() if mode else nullcontext():
            return _on_own_tokens(mode, route, *operands) if mode else route(*operands)

    experts.forward = forward
    if mode and len(inspect.signature(parent.forward).parameters) == 1:
        _flatten_locally(parent, mode)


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
        if isinstance(result, tuple):  # the router's scores follow
            return (reshaped(result[0], len(x), slicing), *result[1:])
        return reshaped(result, len(x), slicing)

    block.forward = forward


@contextmanager
def _local_parameters(module: nn.Module) -> Iterator[None]:
    parameters = dict(module._parameters)
    module._parameters.update({name: local(p) for name, p in parameters.items()})
    try:
        yield
    finally:
        module._parameters.update(parameters)
