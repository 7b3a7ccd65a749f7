"""Calling the user's `loss_fn` on one process's part of a module's output.

The output may be sliced by token, under context parallelism, and by class, under a vocabulary-parallel head. It is left
so where the loss allows it, since the logits are a language model's largest tensor. All else is gathered.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ffcli.errors import Error
from ffcli.run.pytorch.apply.batch import Batch
from ffcli.run.pytorch.sharded.mode import CONTEXT, Slicing
from ffcli.run.pytorch.training import LossFunction, check_target, count_targets, loss_term

if TYPE_CHECKING:
    from ffcli.run.pytorch.apply.runner import ModuleRunner

#: A chunked loss holds the logits of this share of the sequence at a time.
LOSS_CHUNKS = 8


class ModuleLoss:
    """This process's term of the loss for each microbatch."""

    def __init__(self, runner: ModuleRunner, batch: Batch, loss_fn: LossFunction, target: Tensor | None) -> None:
        check_target(target, batch.size)
        self.runner, self.batch, self.loss_fn, self.target = runner, batch, loss_fn, target
        self.total = batch.replica.degree * batch.microbatches if target is None else count_targets(target)

    def of_microbatch(self, index: int) -> Tensor:
        """Run the module on a microbatch, and return this process's term of its loss."""
        runner = self.runner
        target = None if self.target is None else self.batch.share(self.target, 0, index)
        if runner.step.workload.loss == "chunked":
            term = self._chunked(index, target)
        else:
            output, name = _only_tensor(runner.call(self.batch, index))
            output, target, copies = self._own_tokens(output, target)
            term = self._term(output, target, name) / copies
        # The devices of the tensor axis each have the whole term, and its whole gradient.
        tensors = runner.step.choices.tensor
        return term - term.detach() * (1 - 1 / tensors) if tensors > 1 else term

    def _own_tokens(self, output: Any, target: Tensor | None) -> tuple[Any, Tensor | None, int]:
        """The output as the loss gets it, the targets for it, and how many devices of the context axis get the same."""
        mode, loss_mode = self.runner.sharding_mode, self.runner.loss_mode
        if mode is None:
            return output, target, 1
        contexts = mode.degree(CONTEXT)
        if not isinstance(output, Tensor) or target is None:
            return tree_map_only(Tensor, mode.to_local, output), target, contexts
        have = mode.slicing(output)
        by_token = have.context == 1 and target.shape[:2] == output.shape[:2] and output.ndim > 2
        by_class = have.tensor == output.ndim - 1 and self.runner.step.choices.loss_parallel
        shard = mode.to_local(output, Slicing(1 if by_token else None, have.tensor if by_class else None))
        if loss_mode and by_class:
            shard = loss_mode.from_local(shard, Slicing(tensor=have.tensor), {output.ndim - 1: output.shape[-1]})
        if by_token:
            return shard, target.chunk(contexts, 1)[mode.rank(CONTEXT)].contiguous(), 1
        return shard, target, contexts

    def _term(self, output: Any, target: Tensor | None, name: str | None) -> Tensor:
        if name:  # so that both `output` and `output.logits` are the logits
            whole, output = output, torch.ops.aten.alias(output)
            setattr(output, name, whole)
        return loss_term(self.loss_fn, output, target, self.total)

    def _chunked(self, index: int, target: Tensor | None) -> Tensor:
        """The head and the loss run on a part of the sequence at a time, and again in the backward pass."""
        runner, mode = self.runner, self.runner.loss_mode
        head = runner.root.module.get_output_embeddings()
        seen: list[Tensor] = []

        def skip_head(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            seen.append(args[0])
            return torch.zeros(len(args[0]), 0, args[0].shape[-1], dtype=args[0].dtype, device=args[0].device)

        with head.register_forward_pre_hook(skip_head), head.register_forward_hook(lambda *call: seen.append(call[-1])):
            output, name = _only_tensor(runner.call(self.batch, index))
        hidden, logits = seen
        if output is not logits or target is None or target.shape != hidden.shape[:2]:
            cause = "a chunked loss needs the head's result as the output, and a target for each token"
            raise Error(cause, hint="plan with `--loss cross-entropy`")
        hidden, target, copies = self._own_tokens(hidden, target)
        assert target is not None

        def chunk_term(hidden: Tensor, target: Tensor) -> Tensor:
            with runner.on_shards(mode):
                logits = type(head).forward(head, hidden)
            return self._term(logits, target.contiguous(), name)

        chunks = zip(hidden.chunk(LOSS_CHUNKS, 1), target.chunk(LOSS_CHUNKS, 1), strict=True)
        return sum(checkpoint(chunk_term, *chunk, use_reentrant=False) for chunk in chunks) / copies


def _only_tensor(output: Any) -> tuple[Any, str | None]:
    """The tensor in an output object that holds just one, as transformers' do, and its name there."""
    if isinstance(output, Mapping) and type(output) is not dict:
        tensors = {name: x for name, x in output.items() if x is not None}
        if len(tensors) == 1 and isinstance(x := next(iter(tensors.values())), Tensor):
            return x, next(iter(tensors))
    return output, None
