"""One process's part in a step of a parallelized module: its samples, its stages and its terms of the loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ffcli.errors import Error
from ffcli.ops.source import Input
from ffcli.run.pytorch.apply.stages import ModuleStages, Trace
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.schedule import PipelineSchedule, accumulate_gradients
from ffcli.run.pytorch.sharded.mode import CONTEXT, TENSOR, ShardingMode, Slicing
from ffcli.run.pytorch.sharded.rules import find_rule
from ffcli.run.pytorch.training import LossFunction, Process, count_targets, loss_term
from ffcli.step.step import Step

#: A chunked loss holds the logits of this share of the sequence at a time.
LOSS_CHUNKS = 8
#: How many shapes of input the probes of a pipeline are kept for.
_KEPT_TRACES = 256


class Root(nn.Module):  # type: ignore[misc]
    """FSDP's root: the user's module with its loss, so that the head's weights stay gathered for both."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[..., Any], *args: Any) -> Any:
        return run(*args)


class ModuleRunner:
    """Runs batches through a module whose parameters `apply_plan` has spread over the devices."""

    def __init__(self, module: nn.Module, step: Step, process: Process, mesh: DeviceMesh | None) -> None:
        self.root, self.step, self.process = Root(module), step, process
        self.submeshes = {axis: mesh[axis] for axis in mesh.mesh_dim_names} if mesh else {}
        self.replica = self.submeshes["data"].get_local_rank() if "data" in self.submeshes else 0
        inner = tuple(axis for axis in (CONTEXT, TENSOR) if axis in self.submeshes)
        style = {
            "sequence_parallel": step.choices.sequence_parallel,
            "ulysses": step.choices.context_style == "ulysses",
        }
        self.sharding_mode = ShardingMode(mesh[inner], find_rule, **style) if mesh and inner else None
        #: The loss gets a slice of the sequence as if that were all, so its mode knows only the tensor axis.
        self._loss_mode = ShardingMode(self.submeshes[TENSOR], find_rule) if TENSOR in self.submeshes else None
        self.stages: ModuleStages | None = None
        model = step.model
        inputs = [node.outputs[0].name for node in model.graph.nodes if isinstance(node.op, Input)]
        #: The axis of each input that has the samples, in the inputs' order. Others are taken to have them first.
        self.batch_axes = {name: model.batch.inputs.get(name, None if name in model.readers else 0) for name in inputs}
        if not model.batch.inputs:
            self.batch_axes = dict.fromkeys(inputs, 0)
        self.output_batch_axis = model.batch.axes.get(model.results[model.graph.outputs[0]], 0)
        #: Function modes under `sharded`, and the type to cast inputs to; `autocast` where no FSDP casts the weights.
        self.modes: list[TorchFunctionMode] = []
        self.compute_type, self.autocast = torch.float32, False
        #: Parameters that FSDP cannot take, with the group that their gradients are summed over.
        self.unsharded: list[tuple[str, dist.ProcessGroup]] = []
        #: Parameters that no node of the plan reads.
        self.unused: list[str] = []
        #: For each name in the module's state, all the names of that tensor.
        self.aliases: Mapping[str, Sequence[str]] = {}
        self.was_meta = False
        self._traces: dict[Any, Trace] = {}
        self._pipeline: tuple[Any, PipelineSchedule] | None = None

    @contextmanager
    def on_shards(self, sharded: ShardingMode | None) -> Iterator[None]:
        """The context in which the module's code runs."""
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.process.device.type, self.compute_type))
            for mode in (*self.modes, sharded):
                if mode is not None:
                    stack.enter_context(mode)
            yield

    def forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The module's output for a whole batch, with each replica's samples as a DTensor's shard."""
        if self.stages:
            raise Error("a plan with pipeline stages has no forward pass of its own", hint="call train_step")
        batch = _Batch(self, args, kwargs, in_microbatches=False)

        def whole(x: Tensor) -> Tensor:
            x = self.sharding_mode.to_local(x) if self.sharding_mode else x
            if CONTEXT in self.submeshes and x.requires_grad:  # every device of the axis gets the whole gradient
                x = x.view_as(x)
                x.register_hook(lambda gradient: gradient / self.submeshes[CONTEXT].size())
            if "data" not in self.submeshes:
                return x
            if not x.ndim:
                cause = "the module returns a single number, which would be of one replica's samples alone"
                raise Error(cause, hint="leave the labels out, and give them to train_step as its target")
            return DTensor.from_local(x, self.submeshes["data"], [Shard(self.output_batch_axis)])

        with self.process.own_random_numbers():
            self._reseed(0, 0)
            self._sync_gradients(True)
            output = self.root(lambda: tree_map_only(Tensor, whole, self._call(batch, 0)))
        self._reshard()
        return output

    def train_step(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_fn: LossFunction, target: Any
    ) -> list[Tensor]:
        """Run the microbatches forward and back. Returns this process's terms of the loss."""
        batch = _Batch(self, args, kwargs, in_microbatches=True)
        loss = _ModuleLoss(self, batch, loss_fn, target)
        module = self.root.module
        summed = [(module.get_parameter(name), group) for name, group in self._summed()]
        earlier = {p: p.grad for p, _ in summed}
        for p in earlier:
            p.grad = None
        with self.process.own_random_numbers():
            terms = self._run_stages(batch, loss) if self.stages else self._run_whole(batch, loss)
        self._reshard()
        if torch.is_grad_enabled():
            for p, group in summed:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                dist.all_reduce(local(p.grad), group=group)
        for p, gradient in earlier.items():
            if gradient is not None:
                p.grad = gradient if p.grad is None else gradient.add_(p.grad)
        for name in self.unused:  # FSDP gives them zeros, on which an optimizer would still act
            module.get_parameter(name).grad = None
        return terms

    def _summed(self) -> Iterator[tuple[str, dist.ProcessGroup]]:
        """The trained parameters whose gradients FSDP does not sum, with the groups to sum them over."""
        for name, group in (*self.unsharded, *self.process.tied.items()):
            if self.root.module.get_parameter(name).requires_grad:
                yield name, group

    def _run_whole(self, batch: _Batch, loss: _ModuleLoss) -> list[Tensor]:
        sync = _SyncOnLastBackward(self, batch.microbatches)

        def forward(index: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
            self._reseed(index, 0)
            return sync.watch([self.root(loss.of_microbatch, index)])

        return accumulate_gradients(forward, batch.microbatches)

    def _run_stages(self, batch: _Batch, loss: _ModuleLoss) -> list[Tensor]:
        stages = self.stages
        assert stages
        trace = self._trace(batch)
        key = batch.signature, batch.microbatches, self._first_trained_stage()
        if self._pipeline is None or self._pipeline[0] != key:
            signatures = stages.signatures(trace, key[-1])
            self._pipeline = key, PipelineSchedule(signatures, batch.microbatches, stages.group, self.process.device)
        sync = _SyncOnLastBackward(self, batch.microbatches * len(stages.numbers))

        def forward(stage: int, index: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
            is_last = stage + 1 == stages.count
            run = partial(loss.of_microbatch, index) if is_last else partial(self._call, batch, index)
            self._reseed(index, 0)
            result = self.root(stages.run, stage, trace, received, run, partial(self._reseed, index))
            return sync.watch([result] if is_last else result)

        return self._pipeline[1].step([partial(forward, stage) for stage in stages.numbers])

    def _trace(self, batch: _Batch) -> Trace:
        assert self.stages
        if batch.signature not in self._traces:
            if len(self._traces) == _KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
            with torch.no_grad(), buffers_kept(self.root):
                self._traces[batch.signature] = self.root(self.stages.probe, partial(self._call, batch, 0))
        return self._traces[batch.signature]

    def _first_trained_stage(self) -> int:
        """The caller may freeze layers at any time, and each process sees only its own."""
        assert self.stages
        holders = self.stages.holders
        trained = (min(holders[name]) for name, p in self.root.module.named_parameters() if p.requires_grad)
        first = torch.tensor(min(trained, default=self.stages.count), device=self.process.device)
        dist.all_reduce(first, dist.ReduceOp.MIN, self.stages.group)
        return int(first)

    def _call(self, batch: _Batch, index: int, *observers: TorchFunctionMode) -> Any:
        args, kwargs = batch.microbatch(index)
        with self.on_shards(self.sharding_mode), ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer)
            return nn.Module.__call__(self.root.module, *args, **kwargs)

    def _reseed(self, microbatch: int, layer: int) -> None:
        """The devices of a replica draw alike, since they hold copies of the same activations."""
        torch.manual_seed(self.process.seeds()(self.replica, microbatch, layer))

    def _sync_gradients(self, now: bool) -> None:
        """With `now` false, FSDP keeps the gathered weights and adds up whole gradients, for a later reduction."""
        if isinstance(self.root, FSDPModule):
            self.root.set_requires_gradient_sync(now)
            self.root.set_reshard_after_backward(now)

    def _reshard(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """For a forward pass that is repeated, and must not update running statistics twice."""
    before = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


class _SyncOnLastBackward:
    """Where weights are not sharded, gradients are reduced once, in the last of this process's backward passes."""

    def __init__(self, runner: ModuleRunner, passes: int) -> None:
        self.runner, self.left = runner, passes
        runner._sync_gradients(runner.step.choices.shard_weights)

    def watch(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if trained := [x for x in outputs if x.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(trained, self._count, mode="any")
        else:
            self.left -= 1
        return outputs

    def _count(self, gradient: Tensor) -> None:
        self.left -= 1
        if not self.left:
            self.runner._sync_gradients(True)


class _Batch:
    """A call's arguments, with the samples cut by replica and by microbatch."""

    def __init__(
        self, runner: ModuleRunner, args: Sequence[Any], kwargs: Mapping[str, Any], *, in_microbatches: bool
    ) -> None:
        self.runner, choices = runner, runner.step.choices
        names = [*runner.batch_axes, *[""] * len(args)]
        given = [*zip(names, args, strict=False), *kwargs.items()]
        tensors = [(name, x) for name, x in given if isinstance(x, Tensor) and x.ndim]
        known = (x.shape[axis] for name, x in tensors if (axis := runner.batch_axes.get(name)) is not None)
        self.size = next(known, len(tensors[0][1]) if tensors else 0)
        self.replicas = choices.data
        samples = self.replicas * (choices.microbatch if in_microbatches else 1)
        if not self.size or self.size % samples:
            hint = "drop a short last batch, or fill it up with samples whose targets are -100"
            raise Error(f"the plan needs a multiple of {samples} samples, but the batch has {self.size}", hint=hint)
        self.microbatches = self.size // samples if in_microbatches else 1
        self._given, self._positional = given, len(args)
        shapes = tuple(
            (name, tuple(x.shape), x.dtype) if isinstance(x, Tensor) else (name, repr(x)) for name, x in given
        )
        #: Batches with the same signature take the same path through the module.
        self.signature = shapes, runner.root.module.training

    def microbatch(self, index: int) -> tuple[list[Any], dict[str, Any]]:
        shares = []
        for name, value in self._given:
            axis = self.runner.batch_axes.get(name, 0)
            shares.append((name, tree_map_only(Tensor, partial(self._input, axis, index), value)))
        return [value for _, value in shares[: self._positional]], dict(shares[self._positional :])

    def share(self, x: Tensor, axis: int, index: int) -> Tensor:
        """Microbatch i is the ith run of each replica's samples."""
        runs = x.tensor_split(self.replicas * self.microbatches, axis)
        return runs[self.runner.replica * self.microbatches + index].to(self.runner.process.device)

    def _input(self, axis: int | None, index: int, x: Tensor) -> Tensor:
        if axis is not None and x.ndim > axis and x.shape[axis] == self.size:
            x = self.share(x, axis, index)
        return x.to(self.runner.process.device, self.runner.compute_type if x.is_floating_point() else None)


class _ModuleLoss:
    """This process's term of the loss for each microbatch."""

    def __init__(self, runner: ModuleRunner, batch: _Batch, loss_fn: LossFunction, target: Tensor | None) -> None:
        if target is not None and (not target.ndim or len(target) % batch.size):
            raise Error(f"the target must have the batch's {batch.size} samples first, but is {list(target.shape)}")
        self.runner, self.batch, self.loss_fn, self.target = runner, batch, loss_fn, target
        self.total = batch.replicas * batch.microbatches if target is None else count_targets(target)

    def of_microbatch(self, index: int) -> Tensor:
        runner = self.runner
        target = None if self.target is None else self.batch.share(self.target, 0, index)
        if runner.step.workload.loss == "chunked":
            term = self._chunked(index, target)
        else:
            output, name = _only_tensor(runner._call(self.batch, index))
            output, target, copies = self._own_tokens(output, target)
            term = self._term(output, target, name) / copies
        # The devices of the tensor axis each have the whole term, and its whole gradient.
        tensors = runner.step.choices.tensor
        return term - term.detach() * (1 - 1 / tensors) if tensors > 1 else term

    def _own_tokens(self, output: Any, target: Tensor | None) -> tuple[Any, Tensor | None, int]:
        """The output as the loss gets it, the targets for it, and how many devices of the context axis get the same."""
        mode, loss_mode = self.runner.sharding_mode, self.runner._loss_mode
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
        runner, mode = self.runner, self.runner._loss_mode
        head = runner.root.module.get_output_embeddings()
        seen: list[Tensor] = []

        def skip_head(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            seen.append(args[0])
            return torch.zeros(len(args[0]), 0, args[0].shape[-1], dtype=args[0].dtype, device=args[0].device)

        with head.register_forward_pre_hook(skip_head), head.register_forward_hook(lambda *call: seen.append(call[-1])):
            output, name = _only_tensor(runner._call(self.batch, index))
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
