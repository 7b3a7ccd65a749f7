"""Saving and resuming with PyTorch's distributed checkpoints, and reading Hugging Face's safetensors by shard."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ffcli.errors import Error, cause_of
from ffcli.run.pytorch.groups import local
from ffcli.text import listing, quote

Folder = str | os.PathLike[str]


def save(
    folder: Folder, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, progress: Mapping[str, int]
) -> None:
    """Write each process's shards, under names that no plan changes."""
    import torch.distributed.checkpoint as dcp

    if (Path(folder) / ".metadata").exists():
        # PyTorch would write over it file by file, so that an interruption would leave neither checkpoint.
        raise Error(f"{quote(os.fspath(folder))} has a checkpoint already", hint="give each checkpoint its own folder")
    state = {"model": module.state_dict(), "progress": dict(progress)}
    if optimizer is not None:
        state["optimizer"] = _optimizer_state(module, optimizer)
    with _explained(folder):
        dcp.save(state, checkpoint_id=folder, no_dist=not dist.is_initialized())


def load(
    folder: Folder, module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, progress: Mapping[str, int]
) -> dict[str, int]:
    """Read this process's shards in place. Returns the saved values of the keys of `progress`."""
    import torch.distributed.checkpoint as dcp

    if not (Path(folder) / ".metadata").is_file():
        hint = "Hugging Face safetensors are read by load_pretrained"
        raise Error(f"{quote(os.fspath(folder))} has no complete checkpoint: its .metadata is missing", hint=hint)
    state = {"model": module.state_dict(), "progress": dict(progress)}
    with _explained(folder):
        if optimizer is not None:
            saved = dcp.FileSystemReader(folder).read_metadata()
            state["optimizer"] = _room_for_optimizer(module, optimizer, saved)
        dcp.load(state, checkpoint_id=folder, no_dist=not dist.is_initialized())
    if optimizer is not None:
        for name, parameter, group in _optimized(module, optimizer):
            optimizer.state[parameter] = state["optimizer"]["state"][name]
            group.update(state["optimizer"]["settings"][name])
    return state["progress"]  # type: ignore[no-any-return]


def _optimized(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each of the optimizer's parameters, between its name and its group."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in names:
                hint = "make the optimizer from the parallel module's parameters()"
                raise Error("the optimizer has a parameter that is not the module's", hint=hint)
            yield names[parameter], parameter, group


def _optimizer_state(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, dict[str, Any]]:
    """By parameter, since each pipeline stage has its own groups of them."""
    state, settings = {}, {}
    for name, parameter, group in _optimized(module, optimizer):
        state[name] = optimizer.state.get(parameter, {})
        settings[name] = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    return {"state": state, "settings": settings}


def _room_for_optimizer(module: torch.nn.Module, optimizer: torch.optim.Optimizer, saved: Any) -> dict[str, Any]:
    """An empty value for all that was saved of this process's parameters. A fresh optimizer has no state to fill."""
    parameters = {name: parameter for name, parameter, _ in _optimized(module, optimizer)}
    room: dict[str, Any] = {part: {name: {} for name in parameters} for part in ("state", "settings")}
    for key, path in saved.planner_data.items():
        if path[0] == "optimizer" and path[2] in parameters:
            _, part, name, entry = path
            stored = saved.state_dict_metadata[key]
            if not hasattr(stored, "size"):
                room[part][name][entry] = None
            elif entry != "step" and stored.size == parameters[name].shape:
                room[part][name][entry] = torch.zeros_like(parameters[name])
            else:
                room[part][name][entry] = torch.zeros(stored.size, dtype=stored.properties.dtype)
    if missing := [quote(name) for name, settings in room["settings"].items() if not settings]:
        hint = "leave the optimizer out to load the weights alone"
        raise Error(f"the checkpoint has no optimizer's state for {listing(missing, 3)}", hint=hint)
    return room


@contextmanager
def _explained(folder: Folder) -> Iterator[None]:
    """PyTorch gathers every process's traceback into one exception. The first one's cause is enough."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise Error(cause_of(cause) if isinstance(cause, OSError) else str(cause)).within(os.fspath(folder)) from None


def safetensors_files(source: Folder) -> list[Path]:
    """The files of a Hugging Face checkpoint: one file, a folder, or the name of a model on the hub."""
    path = Path(source)
    if path.is_file():
        return [path]
    if not path.is_dir():
        path = _download(os.fspath(source))
    if (index := path / "model.safetensors.index.json").is_file():
        return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise Error(f"{quote(os.fspath(source))} has no .safetensors file")


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name.removeprefix("hf:"), allow_patterns=["config.json", "model*.safetensors*"]))
    except (ImportError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"{quote(name)} is no file or folder, and was not found on the hub", details=[cause]) from None


def open_safetensors(files: list[Path]) -> dict[str, Any]:
    """Every tensor by name, as a lazy slice of which only what is indexed is read."""
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path in files:
        try:
            file: Any = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise Error(f"cannot be read as safetensors: {error}").within(os.fspath(path)) from None
        tensors.update({name: file.get_slice(name) for name in file.keys()})  # noqa: SIM118 (it is no mapping)
    return tensors


def require_floats(name: str, stored: Any) -> Any:
    """A lazy slice, unless it is quantized: its numbers would mean nothing without their scales."""
    if stored.get_dtype().startswith(("F8", "F4", "U8", "I8")):
        raise Error(f"{quote(name)} is quantized, as {stored.get_dtype()}", hint="load the float checkpoint")
    return stored


@torch.no_grad()  # type: ignore[untyped-decorator]
def fill_shard(tensor: torch.Tensor, whole: Any) -> None:
    """Copy this device's part of a whole tensor, or of a lazy slice, into a parameter or a buffer."""
    if not isinstance(tensor, DTensor):
        tensor.copy_(whole[...])
    elif local(tensor).numel():
        sizes, starts = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        local(tensor).copy_(whole[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))])
