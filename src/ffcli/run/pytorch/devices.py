"""This process's place on a `DeviceMesh`, and redistributions of its pieces."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, placement_types

from ffcli.errors import Error
from ffcli.ir.piece import Region
from ffcli.ir.tensor import Role
from ffcli.parallel.collectives import Placement, Step, adjoint, steps
from ffcli.run.pytorch.spread import PIPELINE, Spread, dtensor_placements


def join_group(**rendezvous: Any) -> None:
    """Start the default process group: NCCL if each process on this machine can have a GPU, and else gloo."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= processes
    if has_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("nccl" if has_gpus else "gloo", **rendezvous)


class Devices:
    """A plan for one device needs no process group, and has no mesh."""

    def __init__(self, spread: Spread) -> None:
        self.sizes, self.mesh = spread.sizes, None
        axes = {name: size for name, size in spread.graph.mesh if size > 1}
        if axes:
            _require_group(spread.devices)
        over_nccl = dist.is_initialized() and "nccl" in dist.get_backend()
        self.device = torch.device("cuda", torch.cuda.current_device()) if over_nccl else torch.get_default_device()
        if axes:
            self.mesh = _mesh(dist.group.WORLD, self.device.type, tuple(axes), tuple(axes.values()))
        #: For each axis, the devices that differ from this one only along it.
        self.lines = {name: self.mesh[name] for name in axes} if self.mesh else {}
        self.coordinates = {name: line.get_local_rank() for name, line in self.lines.items()}
        self.host = self.coordinates[PIPELINE] if spread.choices.pipeline > 1 else 0
        self._stage_mesh = self.mesh[tuple(self.sizes)] if self.mesh and self.sizes else None

    def region(self, shape: tuple[int, ...], dtype: str, placement: Placement) -> Region:
        """The part of a tensor that this device has."""
        start, size = [0] * len(shape), list(shape)
        for axis, role in placement:
            if isinstance(role, int):
                size[role] //= self.sizes[axis]
                start[role] += self.coordinates[axis] * size[role]
        return Region(shape, tuple(start), tuple(size), dtype)

    def cut(self, whole: torch.Tensor, placement: Placement) -> torch.Tensor:
        """This device's piece of a tensor that every device has."""
        for axis, role in placement:
            if isinstance(role, int):
                whole = whole.tensor_split(self.sizes[axis], role)[self.coordinates[axis]]
            elif role == "sum" and self.coordinates[axis]:
                whole = torch.zeros_like(whole)
        return whole

    def move(self, piece: torch.Tensor, have: Placement, want: Placement) -> torch.Tensor:
        """Redistribute. In the backward pass, the gradient of copies is partial sums."""
        return self.exchange(piece, steps(have, want), adjoint(steps(have, want)))

    def exchange(self, piece: torch.Tensor, forward: Sequence[Step], backward: Sequence[Step]) -> torch.Tensor:
        """Take some steps, and others with the gradient."""
        return _Exchange.apply(piece, self, forward, backward) if forward or backward else piece

    def take(self, piece: torch.Tensor, taken: Sequence[Step]) -> torch.Tensor:
        for step in taken:
            piece = self._locally(piece, step) if step.kind is None else self._collectively(piece.contiguous(), step)
        return piece.contiguous()

    def distributed(self, piece: torch.Tensor, placement: Placement) -> torch.Tensor:
        """A piece as a DTensor on the mesh of its stage, or as it is where a stage is one device."""
        if self._stage_mesh is None:
            return piece
        shape = list(piece.shape)
        for axis, role in placement:
            if isinstance(role, int):
                shape[role] *= self.sizes[axis]
        whole = torch.empty(shape, device="meta")
        placements = _placements(placement, self.sizes)
        return DTensor.from_local(piece, self._stage_mesh, placements, shape=whole.shape, stride=whole.stride())

    def _locally(self, piece: torch.Tensor, step: Step) -> torch.Tensor:
        assert step.after is not None
        if not isinstance(step.before, int):
            return self.cut(piece, ((step.axis, step.after),))
        zeros, own = torch.zeros_like(piece), self.coordinates[step.axis]
        return torch.cat([piece if i == own else zeros for i in range(self.sizes[step.axis])], step.before)

    def _collectively(self, piece: torch.Tensor, step: Step) -> torch.Tensor:
        line = self.lines[step.axis]
        if step.kind == "all_to_all":  # on the CPU, DTensor would gather the whole tensor instead
            sent = torch.stack(piece.tensor_split(line.size(), step.after)).contiguous()
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=line.get_group())
            return torch.cat(received.unbind(), step.before)
        before, after = (_on_line(role) for role in (step.before, step.after))
        return DTensor.from_local(piece, line, before).redistribute(line, after).to_local()


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def steps_between(placement: Placement, role: Role, before: Role, after: Role) -> list[Step]:
    """A step from `before` to `after` on each axis along which a placement has the given role."""
    return [Step(axis, before, after, ()) for axis, found in placement if found == role]


class _Exchange(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, piece: torch.Tensor, devices: Devices, there: Sequence[Step], back: Sequence[Step]) -> Any:
        ctx.devices, ctx.back = devices, back
        return devices.take(piece.detach(), there)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.devices.take(gradient, ctx.back), None, None, None


@cache
def _mesh(world: dist.ProcessGroup, device: str, names: tuple[str, ...], sizes: tuple[int, ...]) -> Any:
    """Plans on one mesh share it, since each of its groups has threads and sockets that last as long as the world."""
    return init_device_mesh(device, sizes, mesh_dim_names=names)


def _placements(placement: Placement, sizes: dict[str, int]) -> list[Any]:
    return [getattr(placement_types, entry.pop("type"))(**entry) for entry in dtensor_placements(placement, sizes)]


def _on_line(role: Role | None) -> list[Any]:
    assert role is not None
    return _placements((("", role),), {"": 1})


def _require_group(devices: int) -> None:
    found = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if found != devices:
        raise Error(
            f"the plan is for {devices} devices, but {found} {'process is' if found == 1 else 'processes are'} running",
            hint=f"start one for each, as with `torchrun --nproc-per-node {devices}`",
        )
    if not dist.is_initialized():
        join_group()
