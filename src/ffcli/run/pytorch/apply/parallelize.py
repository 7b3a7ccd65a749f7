"""Applying each kind of parallelism to a module, in the order in which they nest.

A plan is made from a graph, and the user's module is Python code that nobody here has seen. So only three things are
read from the plan: its choices, which stage reads each weight, and along which dimension the tensor axis slices it
(`matching.py`). The module's code is not changed or traced. In order:

1. pipeline parallelism takes the other stages' parameters out (`stages.py`);
2. expert and tensor parallelism make DTensors of the weights that they slice (`experts.py`, and `sharded/`, which also
   has context parallelism);
3. activation checkpointing wraps the blocks' `forward`;
4. `fully_shard` shards or replicates what is left over the data and context axes, and casts it for mixed precision.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from ffcli.errors import Error
from ffcli.ir.graph import Graph
from ffcli.run.pytorch.apply.batch_norm import SyncBatchNorm
from ffcli.run.pytorch.apply.experts import is_experts, parallelize_experts
from ffcli.run.pytorch.apply.matching import ParameterUse, match_parameters
from ffcli.run.pytorch.apply.module import AppliedModule, AppliedTransformersModule
from ffcli.run.pytorch.apply.runner import ModuleRunner, buffers_kept
from ffcli.run.pytorch.apply.stages import ModuleStages
from ffcli.run.pytorch.groups import device_mesh, local, own_device, require_group
from ffcli.run.pytorch.training import Precision, Process, tied_groups
from ffcli.step.choices import Choices
from ffcli.step.mesh import PARALLELISMS
from ffcli.step.reading import read_step
from ffcli.step.step import Step
from ffcli.text import quote


def apply_plan(module: nn.Module, plan: Graph) -> Any:
    """Parallelize a module in place, and return it with `train_step`, `clip_grad_norm_` and the checkpoint methods.

    Every process calls this, under `torchrun`, with the same module and plan. The plan must have been made from the
    module or from its config.json. Weights on the meta device are to be loaded afterwards; others are taken from the
    first process. Make the optimizer after this call, since the parameters are replaced by their shards.
    """
    if not isinstance(module, nn.Module) or not isinstance(plan, Graph):
        kinds = f"{type(module).__name__} and {type(plan).__name__}"
        raise Error(f"apply_plan takes a torch.nn.Module and a plan, but got {kinds}", hint="ffcli.load reads a plan")
    if plan.plan is None:
        raise Error("the graph is not a plan", hint="`ffcli.parallelize(graph, machine)` makes one")
    if isinstance(module, AppliedModule):
        raise Error("a plan has been applied to this module already", hint="build it again, and load a checkpoint")
    step = read_step(plan)
    choices = step.choices
    _refuse_what_cannot_be_applied(module, step)
    uses = match_parameters(step, module)
    _initialize_meta_adapters(module)

    degrees = {kind.name: degree for kind, degree in zip(PARALLELISMS, choices.degrees, strict=True) if degree > 1}
    devices = math.prod(degrees.values())
    if devices > 1:
        require_group(devices)
    mesh = device_mesh(degrees) if degrees else None
    process = Process(own_device(), devices, devices // choices.pipeline, seed=_first_process_seed(devices))
    runner = ModuleRunner(module, step, process, mesh)
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    runner.aliases = _aliases(module)

    _adapt_transformers(module, runner)
    _apply_precision(module, runner)
    _recompute_meta_buffers(module)
    if mesh is None:
        _apply_activation_checkpointing(module, runner)
    else:
        _copy_first_process(module, process.device)
        dense = _weight_mesh(choices, "tensor")
        has_experts = any(map(is_experts, module.modules())) and (runner.sharding_mode or choices.expert > 1)
        sparse = _weight_mesh(choices, "expert") if has_experts else None
        if choices.pipeline > 1:
            _apply_pipeline_parallelism(module, uses, runner)
        runner.unused = [name for name, p in module.named_parameters() if p in uses and not uses[p].stages]
        experts = _apply_expert_parallelism(module, sparse, runner) if sparse else []
        if choices.tensor > 1:
            _apply_tensor_parallelism(module, uses, dense["tensor"], experts)
        _apply_activation_checkpointing(module, runner)
        if runner.stages:
            runner.stages.intercept_layers()
        _apply_data_parallelism(module, dense, sparse, experts, runner)
    _allocate(module, runner)

    base = AppliedTransformersModule if hasattr(module, "save_pretrained") else AppliedModule
    module.__class__ = type(type(module).__name__, (base, type(module)), {"__module__": type(module).__module__})
    module._runner, module._whole_shapes = runner, shapes
    module._set_process(process)
    return module


def _refuse_what_cannot_be_applied(module: nn.Module, step: Step) -> None:
    choices, workload = step.choices, step.workload

    def refuse(what: str, remedy: str) -> None:
        raise Error(f"the plan cannot be applied to a module: {what}", hint=remedy)

    if choices.mixed and choices.tensor > 1:
        refuse("it is mixed, so each operator uses the tensor axis in its own way", "plan with `--pin mixed=false`")
    if choices.branches:
        refuse("it runs branches side by side, which is no pipeline", "plan with `--pin branches=false`")
    if choices.tensor_overlap:
        refuse("tensor_overlap needs a compiler or Transformer Engine", "plan with `--pin tensor_overlap=false`")
    if choices.data > 1 and step.model.mixing_node:
        refuse(f"it splits the batch, but {step.model.mixing_node} computes across it", "plan with `--pin data=1`")
    if choices.expert > 1 and not any(map(is_experts, module.modules())):
        refuse("expert parallelism needs experts that are stacked in one module", "plan with `--pin expert=1`")
    if workload.base_bits:
        refuse("its frozen weights are quantized", "plan without `--base-bits`")
    if workload.lora and all(p.requires_grad for p in module.parameters()):
        refuse("it trains LoRA's adapters, but nothing in the module is frozen", "call peft.get_peft_model first")
    if workload.loss == "chunked" and not hasattr(module, "get_output_embeddings"):
        refuse("a chunked loss needs get_output_embeddings() to name the head", "plan with `--loss cross-entropy`")


def _first_process_seed(devices: int) -> int:
    seed = [torch.initial_seed()]
    if devices > 1:
        dist.broadcast_object_list(seed)
    return int(seed[0])


def _aliases(module: nn.Module) -> dict[str, list[str]]:
    """For each name in the module's state, all the names of that tensor."""
    state = module.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names.setdefault(id(tensor), []).append(name)
    return {name: names[id(tensor)] for name, tensor in state.items()}


def _adapt_transformers(module: nn.Module, runner: ModuleRunner) -> None:
    for layer in module.modules():
        if getattr(layer, "gradient_checkpointing", False) is True:
            layer.gradient_checkpointing = False  # the plan says what is recomputed
        if runner.sharding_mode and type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):
            # GPT-2's linear layer, which would flatten a sliced sequence.
            layer.forward = partial(lambda layer, x: nn.functional.linear(x, layer.weight.t(), layer.bias), layer)


def _apply_precision(module: nn.Module, runner: ModuleRunner) -> None:
    """Give the parameters the type that the plan stores them in. FSDP or autocast casts them for the products."""
    precision = Precision(runner.step.workload.precision, runner.process.device)
    floats = [p for p in module.parameters() if p.is_floating_point()]
    runner.compute_type = precision.compute_type(max(floats, key=torch.numel).dtype if floats else torch.float32)
    for p in floats:
        p.data = p.data.to(precision.stored_type(p.dtype, trainable=p.requires_grad))
    runner.autocast = runner.process.world_size == 1 and any(p.dtype != runner.compute_type for p in floats)
    norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    if norms:
        runner.modes.append(SyncBatchNorm(runner.submeshes.get("data")))


def _initialize_meta_adapters(module: nn.Module) -> None:
    """peft puts LoRA's adapters on their layer's device, but no pretrained checkpoint will give them values."""
    for name, config in getattr(module, "peft_config", {}).items():
        method = getattr(config, "init_lora_weights", None)
        if method not in (True, "gaussian"):
            continue  # the others start from the layer's weight, so a checkpoint must have them
        for layer in module.modules():
            if name in getattr(layer, "lora_A", ()) and layer.lora_A[name].weight.is_meta:
                layer.lora_A[name].to_empty(device="cpu")
                layer.lora_B[name].to_empty(device="cpu")
                layer.reset_lora_parameters(name, method)


def _recompute_meta_buffers(module: nn.Module) -> None:
    """No checkpoint has a buffer that is not persistent, such as rotary frequencies. transformers can compute it."""
    saved = module.state_dict()
    for path, layer in module.named_modules():
        lost = {name: x for name, x in layer.named_buffers(recurse=False) if f"{path}.{name}".lstrip(".") not in saved}
        lost = {name: x for name, x in lost.items() if x.is_meta}
        if not lost:
            continue
        owners = [other for name, other in module.named_modules() if f"{path}.".startswith(f"{name}.".lstrip("."))]
        initializers = [other._init_weights for other in owners if hasattr(other, "_init_weights")]
        for name, x in lost.items():
            setattr(layer, name, torch.full_like(x, math.nan if x.is_floating_point() else 0, device="cpu"))
        if initializers:
            with torch.no_grad():
                initializers[-1](layer)
        for name in lost:
            if not initializers or getattr(layer, name).isnan().any():
                cause = f"the buffer {quote(f'{path}.{name}')} is on the meta device, and no checkpoint will have it"
                raise Error(cause, hint="give it its value before calling apply_plan")


@torch.no_grad()  # type: ignore[untyped-decorator]
def _copy_first_process(module: nn.Module, device: torch.device) -> None:
    """Processes may have drawn different weights. One tensor at a time is on the device."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta:
            tensor.data = tensor.data.contiguous()
            moved = tensor.data.to(device)
            dist.broadcast(moved, 0)
            tensor.data.copy_(moved)


def _apply_pipeline_parallelism(
    module: nn.Module, uses: Mapping[nn.Parameter, ParameterUse], runner: ModuleRunner
) -> None:
    choices, process = runner.step.choices, runner.process
    trained = dict(module.named_parameters())
    count = choices.pipeline * choices.interleave
    stages = runner.stages = ModuleStages(module, uses, runner.submeshes["pipeline"], count, runner.sharding_mode)
    holders = {name: list({stage % stages.pipeline_size for stage in stages.holders[name]}) for name in trained}
    process.tied = tied_groups(holders, stages.pipeline_rank, process.devices_per_stage)


def _weight_mesh(choices: Choices, inner: str) -> DeviceMesh:
    """The devices as FSDP sees them: weights are sliced along `inner`, sharded along "shard", and else copied.

    `inner` is "tensor", or "expert" for the experts, to which the devices of the tensor axis are replicas too.
    """
    replicas = choices.replicas
    copies = replicas * choices.tensor // getattr(choices, inner)
    shards = 1
    if choices.shard_weights or choices.shard_optimizer:
        group = (choices.shard_group or replicas) * choices.tensor
        shards = math.gcd(copies, max(1, group // getattr(choices, inner)))
    sizes = {
        "pipeline": choices.pipeline,
        "replicate": copies // shards,
        "shard": shards,
        inner: getattr(choices, inner),
    }
    return device_mesh({axis: size for axis, size in sizes.items() if size > 1 or axis == "shard"})


def _apply_expert_parallelism(module: nn.Module, mesh: DeviceMesh, runner: ModuleRunner) -> list[nn.Module]:
    """Returns the modules of experts."""
    found = [(child, parent) for parent in module.modules() for child in parent.children() if is_experts(child)]
    for experts, parent in found:
        parallelize_experts(
            experts, parent, mesh["expert"] if "expert" in mesh.mesh_dim_names else None, runner.sharding_mode
        )
    return [experts for experts, _ in found]


def _apply_tensor_parallelism(
    module: nn.Module, uses: Mapping[nn.Parameter, ParameterUse], submesh: DeviceMesh, experts: list[nn.Module]
) -> None:
    """Slice the weights as the plan does. `ShardingMode` makes their layers column-parallel or row-parallel."""
    shards: dict[nn.Parameter, nn.Parameter] = {}
    for layer in module.modules():
        for name, p in [] if layer in experts else list(layer.named_parameters(recurse=False)):
            dim = uses.get(p, ParameterUse()).sliced
            if dim is not None and p.shape[dim] >= submesh.size():
                if p not in shards:
                    shard = distribute_tensor(p.detach(), submesh, [Shard(dim)], src_data_rank=None)
                    shards[p] = nn.Parameter(shard, p.requires_grad)
                layer.register_parameter(name, shards[p])


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists of layers, such as a transformer's blocks. A list of lists gives its members'."""
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if is_list and all(any(True for _ in inner.children()) for inner in child.children()):
                yield from _blocks(child)
            elif type(child).forward is not nn.Module.forward and any(True for _ in child.parameters()):
                yield child
        else:
            yield from _blocks(child)


def _apply_activation_checkpointing(module: nn.Module, runner: ModuleRunner) -> None:
    recompute = runner.step.choices.recompute
    if recompute == "none":
        return
    if recompute == "full":
        layers = list(_blocks(module))
    else:
        layers = [layer for layer in module.modules() if type(layer).__name__.lower().endswith("attention")]
        layers = [layer for layer in layers if not any(inner in layers for inner in list(layer.modules())[1:])]
    for layer in layers:
        for part in runner.stages.whole_parts(layer) if runner.stages else [layer]:
            part.forward = partial(_checkpointed, runner, part, part.forward)


def _checkpointed(runner: ModuleRunner, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    @contextmanager
    def recomputing() -> Iterator[None]:
        with ExitStack() as stack:
            if runner.modes:
                stack.enter_context(buffers_kept(layer))
            stack.enter_context(runner.on_shards(runner.sharding_mode))
            yield

    run = partial(forward, **kwargs)  # so that no keyword is taken for one of checkpoint's own
    return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), recomputing()))


def _apply_data_parallelism(
    module: nn.Module, dense: DeviceMesh, sparse: DeviceMesh | None, experts: list[nn.Module], runner: ModuleRunner
) -> None:
    """FSDP, block by block. With a shard axis of one device, it is plain data parallelism."""
    choices = runner.step.choices
    scalars = {p: name for name, p in module.named_parameters() if not p.ndim}
    reduce_type = runner.compute_type
    if runner.step.workload.precision != "bf16":
        reduce_type = torch.promote_types(reduce_type, torch.float32)
    policy = MixedPrecisionPolicy(runner.compute_type, reduce_type, cast_forward_inputs=False)

    def shard(layer: nn.Module, mesh: DeviceMesh, reshard: bool, **options: Any) -> None:
        replicas = mesh[tuple(axis for axis in ("replicate", "shard") if axis in mesh.mesh_dim_names)]
        fully_shard(
            layer,
            mesh=replicas,
            reshard_after_forward=reshard,
            mp_policy=policy,
            ignored_params=set(scalars),
            **options,
        )

    for layer in experts:
        assert sparse
        placement = partial(_expert_placement, sparse["shard"].size())
        shard(layer, sparse, choices.shard_weights, shard_placement_fn=placement)
    tied = {name for names in runner.aliases.values() if len(names) > 1 for name in names}
    paths = {layer: name for name, layer in module.named_modules()}
    for block in _blocks(module):
        if tied.isdisjoint(name for name, _ in block.named_parameters(paths[block])):
            shard(block, dense, choices.shard_weights)
    shard(runner.root, dense, False)
    for layer in runner.root.modules():
        if isinstance(layer, FSDPModule):  # each loss is already divided by the whole batch's number of targets
            layer.set_gradient_divide_factor(1)
            layer.set_force_sum_reduction_for_comms(True)
    # Replicas may use different parameters. Interleaved stages would reduce each other's in every backward pass.
    runner.root.set_reduce_scatter_unused_params(choices.interleave == 1)
    for name in scalars.values():
        for axis in ("data", "context"):
            if axis in runner.submeshes:
                runner.unsharded.append((name, runner.submeshes[axis].get_group()))


def _expert_placement(shards: int, parameter: nn.Parameter) -> Shard:
    """A device may have fewer experts than there are shards, so each expert is cut."""
    return Shard(1 if parameter.shape[1] % shards == 0 else 0)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _allocate(module: nn.Module, runner: ModuleRunner) -> None:
    """Put everything on the device. What was on the meta device is NaN until it is loaded."""
    device = runner.process.device
    tensors = {id(x): x for x in (*module.parameters(), *module.buffers())}
    for x in tensors.values():
        if x.is_meta:
            runner.was_meta = True
            if isinstance(x, DTensor):
                shard = torch.empty_like(local(x), device=device)
                room = DTensor.from_local(shard, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
            else:
                room = torch.empty_like(x, device=device)
            local(room).fill_(math.nan if x.is_floating_point() else 0)
            torch.utils.swap_tensors(x, nn.Parameter(room, x.requires_grad) if isinstance(x, nn.Parameter) else room)
        elif not isinstance(x, DTensor):
            x.data = x.data.to(device)
