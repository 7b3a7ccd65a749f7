"""The rules that make a distributed step equal a single process's, for `PlanModule` and `apply_plan` alike.

- The loss is the mean over the whole batch's targets. Each share of the batch has its own number of targets
  that count, so its mean is weighted by that number, and gradients are summed.
- The gradient norm counts each element once, however many devices hold a copy of it.
- A weight that several pipeline stages hold gets the sum of their gradients, and its copies are kept equal.
- With mixed precision the parameters are float32 master weights, which are cast for the products.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from ffcli.errors import Error
from ffcli.run.pytorch import checkpoints
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.sharded.mode import ShardingMode
from ffcli.run.pytorch.sharded.rules import find_rule

#: The integer target that does not count, as in `cross_entropy`.
IGNORED = -100

LossFunction = Callable[[Any, Any], torch.Tensor]
#: A model's inputs: by name, in order, or the only one.
Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any] | torch.Tensor


def as_arguments(inputs: Inputs) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The positional and keyword arguments of `forward`."""
    if isinstance(inputs, Mapping):
        return (), inputs
    return (inputs,) if isinstance(inputs, torch.Tensor) else inputs, {}


def check_target(target: object, samples: int | None) -> None:
    """Refuse a target that cannot be cut as a batch of `samples` is."""
    if target is None:
        return
    if not isinstance(target, torch.Tensor):
        raise Error(f"the target must be one tensor, but is a {type(target).__name__}", hint="stack several into one")
    if samples and (not target.ndim or len(target) % samples):
        raise Error(f"the target must have the batch's {samples} samples first, but is {list(target.shape)}")


def count_targets(target: torch.Tensor) -> int:
    """How many of the targets a loss is the mean of."""
    if target.is_floating_point() or not target.dtype.is_signed:
        return int(target.numel())
    return int((target != IGNORED).sum())


def loss_term(loss_fn: LossFunction, output: Any, target: torch.Tensor | None, total: int) -> torch.Tensor:
    """One share's term of the whole batch's loss, in which `total` targets count.

    With no targets, every share counts as one. An output that is a DTensor is logits that are sliced by vocabulary,
    and stay so if `loss_fn` takes their cross-entropy.
    """
    count = 1 if target is None else count_targets(target)
    if count == 0:
        # The mean of nothing is NaN. This zero still has a backward pass, whose collectives other devices wait for.
        return sum(local(x).flatten()[:0].sum() for x in tree_leaves(output) if isinstance(x, torch.Tensor))
    if isinstance(output, DTensor):
        with ShardingMode(output.device_mesh, find_rule) as mode:
            loss = loss_fn(output, target)
        loss = mode.to_local(loss)
    else:
        loss = loss_fn(output, target)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise Error(f"loss_fn must return one number as a tensor, but returned {found}", hint="return the mean")
    return loss.reshape(()) * (count / total)


@dataclass(frozen=True)
class Precision:
    """The types of a plan's precision, on one device."""

    name: str
    device: torch.device

    def __post_init__(self) -> None:
        if self.name == "fp8" and self.device.type != "cpu":
            raise Error("8-bit products cannot be applied", hint="plan with `--precision mixed`")

    def compute_type(self, given: torch.dtype) -> torch.dtype:
        """The type that products run in, for a weight that was given in the type `given`."""
        if self.name == "fp32":
            return torch.promote_types(given, torch.float32)
        if self.device.type != "cpu" and given != torch.float16:
            return torch.bfloat16
        return given

    def stored_type(self, given: torch.dtype, *, trainable: bool) -> torch.dtype:
        """The type of its parameter. Only a weight that is updated needs a master copy."""
        if trainable and self.name in ("mixed", "fp8"):
            return torch.promote_types(given, torch.float32)
        return self.compute_type(given)


@dataclass
class Process:
    """This process's place among those that train one model, and how far training has come."""

    device: torch.device
    #: The number of processes, and of those that run one pipeline stage.
    world_size: int = 1
    devices_per_stage: int = 1
    #: For each parameter that several pipeline ranks hold, this process's group of holders.
    tied: Mapping[str, dist.ProcessGroup] = field(default_factory=dict)
    #: Dropout's masks follow from these two, and leave the caller's random numbers alone.
    seed: int = 0
    steps: int = 0

    def all_reduce(self, value: torch.Tensor) -> torch.Tensor:
        """The sum over all processes."""
        if self.world_size > 1:
            dist.all_reduce(value)
        return value

    def seeds(self) -> Callable[..., int]:
        """A function from some numbers that name a place in the current step, to a seed for it."""
        step = self.seed, self.steps
        return lambda *place: hash((*step, *place)) % 2**63

    @contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """The context of one step: it may seed the generators, and the caller's state is put back after it."""
        with torch.random.fork_rng([] if self.device.type == "cpu" else [self.device]):
            yield
        self.steps += 1


def tied_groups(ranks: Mapping[str, Sequence[int]], own: int, width: int) -> dict[str, dist.ProcessGroup]:
    """`Process.tied`, from the pipeline ranks that hold each parameter. Every process must call this.

    `own` is this process's pipeline rank, and `width` the number of processes at each.
    """
    groups = {}
    for name, holders in sorted(ranks.items()):
        if len(holders) > 1:
            group = _group_across_stages(dist.group.WORLD, tuple(sorted(holders)), width)
            if own in holders:
                groups[name] = group
    return groups


@cache
def _group_across_stages(world: dist.ProcessGroup, ranks: tuple[int, ...], width: int) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration([[rank * width + i for rank in ranks] for i in range(width)])[0]


class ParallelModule(torch.nn.Module):  # type: ignore[misc]
    """One process's part of a model that is trained by a plan. Every process must call each method."""

    _process: Process

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Scale the gradients so that the whole model's 2-norm is at most `max_norm`. Returns it as it was."""
        process = self._process
        square = torch.zeros((), dtype=torch.float64, device=process.device)
        gradients = {name: p.grad for name, p in self.named_parameters() if p.grad is not None}
        for name, gradient in gradients.items():
            piece = local(gradient)
            copies = process.devices_per_stage // _shard_count(gradient)
            if name in process.tied:
                copies *= process.tied[name].size()
            norm = torch.linalg.vector_norm(piece, dtype=torch.promote_types(piece.dtype, torch.float32))
            square += norm.double().square() / copies
        norm = process.all_reduce(square).sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in gradients.values():
            local(gradient).mul_(factor)
        return norm

    def save_checkpoint(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Write the weights, and the optimizer's state, as a PyTorch distributed checkpoint."""
        self._equalize_tied()
        checkpoints.save(folder, self, optimizer, {"steps": self._process.steps, "seed": self._process.seed})

    def load_checkpoint(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> int:
        """Resume from `save_checkpoint`, under the same plan or another. Returns the number of steps taken."""
        progress = checkpoints.load(folder, self, optimizer, {"steps": 0, "seed": 0})
        self._process.steps, self._process.seed = progress["steps"], progress["seed"]
        return self._process.steps

    def _set_process(self, process: Process) -> None:
        self._process = process
        if process.tied:
            module = weakref.ref(self)
            handle = register_optimizer_step_post_hook(lambda optimizer, *_: _after_update(module(), optimizer))
            weakref.finalize(self, handle.remove)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _equalize_tied(self) -> None:
        """Where the copies of a tied weight have come to differ, the first stage's replaces the others.

        They get equal gradients, but the caller may have clipped or changed those by stage.
        """
        for name, group in self._process.tied.items():
            piece = local(self.get_parameter(name))
            bits = piece.flatten().view(torch.int32 if piece.element_size() >= 4 else torch.int16)
            checksum = bits.sum(dtype=bits.dtype).long()
            extremes = torch.stack([checksum, -checksum])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
            if extremes[0] != -extremes[1]:
                dist.broadcast(piece, group=group, group_src=0)

    def _total_loss(self, terms: Sequence[torch.Tensor]) -> torch.Tensor:
        """The sum of every process's terms."""
        return self._process.all_reduce(sum(terms, torch.zeros((), dtype=torch.float64, device=self._process.device)))


def _after_update(module: ParallelModule | None, optimizer: torch.optim.Optimizer) -> None:
    if module is not None:
        updated = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if any(id(module.get_parameter(name)) in updated for name in module._process.tied):
            module._equalize_tied()


def _shard_count(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
