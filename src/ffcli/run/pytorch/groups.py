"""The default process group, this process's device, and device meshes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from ffcli.errors import Error


def join_group(**rendezvous: Any) -> None:
    """Start the default process group: NCCL if each process on this machine can have a GPU, and else gloo."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= processes
    if has_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("nccl" if has_gpus else "gloo", **rendezvous)


def require_group(devices: int) -> None:
    """Check that there is a process for each of a plan's devices, and start their group if need be."""
    found = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if found != devices:
        raise Error(
            f"the plan is for {devices} devices, but {found} {'process is' if found == 1 else 'processes are'} running",
            hint=f"start one for each, as with `torchrun --nproc-per-node {devices}`",
        )
    if not dist.is_initialized():
        join_group()


def own_device() -> torch.device:
    """This process's GPU under NCCL, and else PyTorch's default device."""
    if dist.is_initialized() and "nccl" in dist.get_backend():
        return torch.device("cuda", torch.cuda.current_device())
    default = torch.get_default_device()
    return torch.device("cpu") if default.type == "meta" else default


def device_mesh(sizes: Mapping[str, int]) -> DeviceMesh:
    """A mesh of all the processes, with the outermost axis first."""
    return _device_mesh(dist.group.WORLD, own_device().type, tuple(sizes), tuple(sizes.values()))


@cache
def _device_mesh(world: dist.ProcessGroup, device: str, names: tuple[str, ...], sizes: tuple[int, ...]) -> DeviceMesh:
    """Equal meshes are shared, since each of their groups has threads and sockets that last as long as the world."""
    return init_device_mesh(device, sizes, mesh_dim_names=names)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This device's shard of a DTensor, or a plain tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
