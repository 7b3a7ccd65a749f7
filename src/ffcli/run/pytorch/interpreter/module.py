"""A plan's own graph as a `torch.nn.Module`."""

# ruff: noqa: E402 (the advice on installing torch has to come ahead of importing it)

from __future__ import annotations

import os
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.run.pytorch import require_torch

require_torch()

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from ffcli.analysis.transformers_names import checkpoint_names
from ffcli.errors import Error, Notice, unknown
from ffcli.ir.arrays import Values
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Layout
from ffcli.lazy import Array
from ffcli.ops.source import Weight
from ffcli.parallel.routes import with_role
from ffcli.run.inputs.drawing import generator
from ffcli.run.pytorch import checkpoints
from ffcli.run.pytorch.groups import device_mesh, local
from ffcli.run.pytorch.interpreter.kernels import as_tensor
from ffcli.run.pytorch.interpreter.program import PlacedTensor, Program
from ffcli.run.pytorch.interpreter.runner import GraphRunner
from ffcli.run.pytorch.interpreter.stage import Feed
from ffcli.run.pytorch.interpreter.statistics import RunningStatistics, TrackedNorm, find_norms
from ffcli.run.pytorch.interpreter.weights import StepWeights
from ffcli.run.pytorch.training import (
    Inputs,
    LossFunction,
    ParallelModule,
    Process,
    as_arguments,
    check_target,
    count_targets,
    loss_term,
)
from ffcli.step.mesh import CONTEXT, PARALLELISMS, TENSOR
from ffcli.text import listing, quote

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class PlanModule(ParallelModule):
    """This process's part of a plan, with DTensors for parameters. A graph with no mesh runs in one process.

    A weight's value is the whole tensor of its name in `values`, or else the one that the model's file has. The rest
    are drawn by their initializers from `seed`, and `drawn` names them. With `dtype`, products run in that type.
    The process group is started if it has not been.
    """

    def __init__(
        self, plan: Graph, *, seed: int = 0, dtype: torch.dtype | None = None, values: Mapping[str, Array] | None = None
    ) -> None:
        super().__init__()
        program = Program(plan)
        if program.lacks_adapters:
            hint = "wrap your module with peft and call ffcli.apply_plan, or plan without --lora"
            raise Error("the plan trains LoRA's adapters, which its graph does not have", hint=hint)
        self._runner = runner = GraphRunner(program, dtype)
        self.drawn: list[str] = []
        norms = find_norms(program)
        if not isinstance(values, Values):  # a file's values may have names that a rewrite dropped
            statistics = [f"{norm.name}.{ending}" for norm in norms for ending in _STATISTICS]
            weights = [node.outputs[0].name for node in program.model.weights.values()]
            _check_known("value", values or {}, [*weights, *program.constants, *statistics])
        given: Mapping[str, Array] = ChainMap(values or {}, plan.values)  # type: ignore[arg-type]
        _check_given("value", given, program.constants)
        #: Constants, and the inputs that have a default.
        self._constants = {n: runner.source(n, given[n]) for n in (*program.constants, *program.inputs) if n in given}
        self._paths: dict[str, str] = {}
        self._norms: dict[TrackedNorm, list[str]] = {}
        self._add_parameters(given, seed)
        self._add_statistics(norms, given)
        tied = {self._paths[name]: group for name, group in runner.tied.items()}
        width = program.devices // program.choices.pipeline
        self._set_process(Process(runner.devices.device, program.devices, width, tied, seed))

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Any:
        """The outputs for a whole batch, as DTensors: one, or a tuple. Every process gives the whole inputs."""
        runner, program = self._runner, self._runner.program
        if program.stage_count > 1:
            raise Error("a plan with pipeline stages has no forward pass of its own", hint="call train_step")
        feed = self._feed(inputs, named, at_once=True)
        with self._process.own_random_numbers():
            shards = runner.undivided.forward(feed, 0, ())
        feed.statistics.update(program.microbatch_count)
        return _one_or_all(list(map(self._as_dtensor, shards, runner.undivided.stage.outputs, program.graph.outputs)))

    def train_step(self, inputs: Inputs, loss_fn: LossFunction, target: Tensor | None = None) -> Tensor:
        """Run a whole batch forward and back, add to the gradients, and return its loss on every process.

        `inputs` are by name or in order. `loss_fn(output, target)` is called on shares of the batch, and returns the
        mean over the targets that are not -100. Under `no_grad` there is only the loss.
        """
        feed, loss = self._feed(*as_arguments(inputs), at_once=False), _GraphLoss(self._runner, loss_fn, target)
        self._equalize_tied()
        with self._process.own_random_numbers():
            terms = self._runner.step(feed, loss.term)
        feed.statistics.update()
        return self._total_loss(terms)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def load_pretrained(self, source: str | os.PathLike[str]) -> None:
        """Load Hugging Face safetensors from a file, a folder or the hub."""
        runner, program = self._runner, self._runner.program
        stored = checkpoints.open_safetensors(checkpoints.safetensors_files(source))
        locations = checkpoint_names(program.model.graph, stored)
        if missing := [quote(x.name) for x in program.storage.values() if x.name not in locations]:
            raise Error(f"it has no tensor for {listing(missing, 3)}").within(os.fspath(source))
        for name, path in self._paths.items():
            own = program.storage[name].name
            whole = runner.whole(
                own, locations[own].read(lambda key: checkpoints.require_floats(key, stored[key])[...])
            )
            local(self.get_parameter(path)).copy_(whole[runner.weights.shard_slices(name)])
        for norm, paths in self._norms.items():
            prefix = (
                locations[f"{norm.name}.weight"].name.removesuffix("weight")
                if f"{norm.name}.weight" in locations
                else ""
            )
            for ending, path in zip(_STATISTICS, paths, strict=True):
                if prefix + ending in stored:
                    self.get_buffer(path).copy_(stored[prefix + ending][...])
        self.drawn = []

    def _add_parameters(self, given: Mapping[str, Array], seed: int) -> None:
        """A weight is drawn whole and then cut, so that it is the same under every plan."""
        runner, program = self._runner, self._runner.program
        self.drawn = [stored.name for stored in program.storage.values() if stored.name not in given]
        is_from_a_file = bool(program.graph.metadata) or len(self.drawn) < len(program.storage)
        if self.drawn and is_from_a_file:
            names = listing(map(quote, self.drawn), 8)
            warnings.warn(f"no value is given for {names}, so they were drawn; `drawn` lists them all", Notice, 3)
        for name in runner.held:
            own, op = program.storage[name].name, program.model.weights[name].op
            assert isinstance(op, Weight)
            whole = (
                given[own] if own in given else op.initializer.draw(generator(seed, own), program.model.info[own].shape)
            )
            self._paths[name] = _register(self, own, runner.weights.parameter(name, runner.whole(own, whole)))

    def _add_statistics(self, norms: Sequence[TrackedNorm], given: Mapping[str, Array]) -> None:
        runner = self._runner
        node_ids = {
            task.node_id for stage in runner.own.values() for part in stage.stage.segments for task in part.tasks
        }
        dtype = torch.promote_types(runner.kernels.dtype("float32"), torch.float32)
        for norm in norms:
            values = runner.program.graph.values
            if norm.mean not in node_ids or (
                f"{norm.name}.weight" in values and f"{norm.name}.running_mean" not in given
            ):
                continue  # it is another stage's, or its file says that it keeps no statistics
            fresh = torch.zeros(norm.channels, dtype=dtype), torch.ones(norm.channels, dtype=dtype), torch.tensor(0)
            self._norms[norm] = []
            for ending, buffer in zip(_STATISTICS, fresh, strict=True):
                if (name := f"{norm.name}.{ending}") in given:
                    buffer.copy_(as_tensor(given[name], "float32"))
                self._norms[norm].append(_register(self, name, buffer.to(runner.devices.device)))

    def _feed(self, args: Sequence[Tensor], kwargs: Mapping[str, Tensor], *, at_once: bool) -> Feed:
        runner, names = self._runner, self._runner.program.inputs
        if len(args) > len(names):
            raise Error(f"{len(args)} inputs are given, but the model has {listing(map(quote, names))}")
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        _check_known("input", inputs, runner.program.inputs)
        _check_given("input", {**self._constants, **inputs}, runner.program.inputs)
        sources = self._constants | {name: runner.whole(name, tensor) for name, tensor in inputs.items()}
        parameters = {name: self.get_parameter(path) for name, path in self._paths.items()}
        buffers = {norm: list(map(self.get_buffer, paths)) for norm, paths in self._norms.items()}
        return Feed(
            sources,
            StepWeights(runner.weights, parameters, at_once=at_once),
            RunningStatistics(buffers, runner.devices, training=self.training),
            self._process.seeds() if self.training else None,
        )

    def _as_dtensor(self, shard: Tensor, value: PlacedTensor, output: str) -> Tensor:
        devices, info = self._runner.devices, self._runner.program.model.info
        layout, shape = value.layout, info[output].shape
        if shape != info[value.name].shape:  # the vocabulary's padding is cut off
            layout = with_role(layout, layout.shard[-1], "copy", devices.order)
            shard = devices.redistribute(shard, value.layout, layout)[..., : shape[-1]]
        if shard.requires_grad and layout.copy:
            # DTensor gives each copy the whole gradient, where the plan's backward pass expects partial sums.
            shard = shard.view_as(shard)
            shard.register_hook(lambda gradient: gradient * (devices.index(layout.copy) == 0))
        return devices.dtensor(shard.contiguous(), layout, shape)


class _GraphLoss:
    """This device's term of the loss for each microbatch.

    `loss_fn` gets one replica's samples. The sequence stays sliced where there is a target for each token, and the
    vocabulary where the plan has it so. All else is gathered.
    """

    def __init__(self, runner: GraphRunner, loss_fn: LossFunction, target: Tensor | None) -> None:
        self.runner, self.loss_fn = runner, loss_fn
        program, devices = runner.program, runner.devices
        model, first = program.model, runner.results[0]
        self.has_samples = first.name in model.batch.axes
        check_target(target, model.batch.size if self.has_samples else None)
        self.target = None if target is None else target.to(devices.device)

        self.token_axes: tuple[str, ...] = ()
        self.class_axes: tuple[str, ...] = ()
        shape = model.info[first.name].shape
        if target is not None and len(runner.results) == 1 and len(shape) > 1:
            per_token = (
                len(shape) > 2 and tuple(target.shape[:2]) == shape[:2] and model.batch.axes.get(first.name, 0) == 0
            )
            if per_token and first.layout.shard[1] == program.mesh.of(CONTEXT):
                self.token_axes = program.mesh.of(CONTEXT)
            if first.name == model.logits and first.layout.shard[-1] == program.mesh.of(TENSOR):
                self.class_axes = program.mesh.of(TENSOR)
        if self.class_axes:
            degrees = zip(PARALLELISMS, program.choices.degrees, strict=True)
            self.submesh = device_mesh({kind.name: degree for kind, degree in degrees if degree > 1})[TENSOR.name]

        shares = program.microbatch_count * program.choices.data if self.has_samples else 1
        self.total = shares if target is None else count_targets(target)
        #: How many times each share's term is taken, by devices or microbatches that have the same.
        self.repeats = devices.size(devices.order) * program.microbatch_count // shares
        self.repeats //= devices.size(self.token_axes + self.class_axes)

    def term(self, shards: Sequence[Tensor], index: int) -> Tensor:
        runner, target = self.runner, self.target
        outputs = list(map(self._output, shards, runner.results, runner.program.graph.outputs))
        if target is not None and self.has_samples:
            target = runner.program.microbatches.share(target, 0, index)
            slicing = (runner.program.data_axes, self.token_axes, *[()] * target.ndim)
            target = runner.devices.local_shard(target, Layout(slicing[: target.ndim])).contiguous()
        term = loss_term(self.loss_fn, _one_or_all(outputs), target, self.total) / self.repeats
        # The devices that share a vocabulary each have the whole term, and give their logits its whole gradient.
        return term - term.detach() * (1 - 1 / runner.devices.size(self.class_axes))

    def _output(self, shard: Tensor, value: PlacedTensor, output: str) -> Tensor:
        program, devices = self.runner.program, self.runner.devices
        shape, axis = program.model.info[output].shape, program.model.batch.axes.get(value.name)
        roles = [(name, axis) for name in program.data_axes if axis is not None]
        roles += [(name, 1) for name in self.token_axes] + [(name, len(shape) - 1) for name in self.class_axes]
        shard = devices.redistribute(shard, value.layout, program.replicated_elsewhere(Layout.of(len(shape), roles)))
        if not self.class_axes:
            return shard[..., : shape[-1]] if value.name != output else shard
        shard = shard[..., : max(0, shape[-1] - devices.index(self.class_axes) * shard.shape[-1])]
        whole = torch.empty(*shard.shape[:-1], shape[-1], device="meta")
        return DTensor.from_local(
            shard, self.submesh, [Shard(shard.ndim - 1)], shape=whole.shape, stride=whole.stride()
        )


def _one_or_all(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _check_known(noun: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    names = dict.fromkeys(known)
    for name in given:
        if name not in names:
            raise unknown(noun, name, names)


def _check_given(noun: str, given: Mapping[str, Any], needed: Sequence[str]) -> None:
    if missing := [quote(name) for name in needed if name not in given]:
        raise Error(f"no {noun} is given for {listing(missing)}")


def _register(root: torch.nn.Module, name: str, tensor: Tensor) -> str:
    """Put a parameter or buffer where its dotted name says, and return its path. A taken part gets an underscore."""
    module, path = root, []
    *scopes, last = (part or "_" for part in name.split("."))
    for scope in scopes:
        while hasattr(module, scope) and not isinstance(getattr(module, scope), torch.nn.Module):
            scope += "_"
        if not hasattr(module, scope):
            module.add_module(scope, torch.nn.Module())
        module = getattr(module, scope)
        path.append(scope)
    while hasattr(module, last):
        last += "_"
    if isinstance(tensor, torch.nn.Parameter):
        module.register_parameter(last, tensor)
    else:
        module.register_buffer(last, tensor)
    return ".".join([*path, last])
