"""The methods that `apply_plan` gives a module."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ffcli.errors import Error
from ffcli.run.pytorch import checkpoints
from ffcli.run.pytorch.apply.matching import without_peft
from ffcli.run.pytorch.apply.runner import ModuleRunner
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.training import Inputs, LossFunction, ParallelModule, as_arguments
from ffcli.text import listing, quote


class AppliedModule(ParallelModule):
    """A base class, put ahead of the module's own. Every process must call each method."""

    _runner: ModuleRunner
    #: The shape of each tensor in the whole module's state.
    _whole_shapes: Mapping[str, torch.Size]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The module's output for a whole batch. With data parallelism its tensors are DTensors, sliced by sample."""
        self._require_values()
        return self._runner.forward(args, kwargs)

    def train_step(self, inputs: Inputs, loss_fn: LossFunction, target: Tensor | None = None) -> Tensor:
        """Run a whole batch forward and back, add to the gradients, and return its loss on every process.

        `inputs` are the arguments of `forward`, by name or in order. `loss_fn(output, target)` is called on shares of
        the batch, and returns the mean over the targets that are not -100. Under `no_grad` there is only the loss.
        """
        args, kwargs = as_arguments(inputs)
        if "labels" in kwargs and target is None:
            # Each share's loss would count alike, however many of its labels are masked.
            hint = "leave them out, give them shifted as `target`, and have loss_fn take the logits' cross-entropy"
            raise Error("the inputs have `labels`, but the whole batch's loss needs them as the target", hint=hint)
        self._require_values()
        self._equalize_tied()
        return self._total_loss(self._runner.train_step(args, kwargs, loss_fn, target))

    def load_pretrained(self, source: str | os.PathLike[str]) -> None:
        """Load Hugging Face safetensors from a file, a folder or the hub. Each process reads only its own shards."""
        files = checkpoints.safetensors_files(source)
        stored = checkpoints.open_safetensors(files)
        found = {name: self._stored_name(name, stored) for name in self._whole_shapes}
        aliases = self._runner.aliases
        missing = [
            name for name in self._whole_shapes if not any(map(found.get, aliases[name])) and "lora_" not in name
        ]
        if missing and hasattr(self, "from_pretrained") and (files[0].parent / "config.json").is_file():
            self._load_converted(files[0].parent)
            return
        if missing:
            raise Error(f"it has no tensor for {listing(map(quote, missing), 3)}").within(os.fspath(source))
        values = {name: stored[key] for name, key in found.items() if key}
        for name, value in values.items():
            _check_shape(name, checkpoints.require_floats(name, value).get_shape(), self._whole_shapes[name])
        for name, tensor in self.state_dict().items():
            if name in values:
                checkpoints.fill_shard(tensor, values[name])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As PyTorch's, but the tensors may be whole, and those of other stages are passed over."""
        own, shards = self.state_dict(), {}
        for name, value in state_dict.items():
            if isinstance(own.get(name), DTensor) and not isinstance(value, DTensor):
                _check_shape(name, value.shape, own[name].shape)
                checkpoints.fill_shard(own[name], value)
                shards[name] = own[name]
            elif name in own or name not in self._whole_shapes:
                shards[name] = value
        return nn.Module.load_state_dict(self, shards, strict)

    def full_state_dict(self) -> dict[str, Tensor]:
        """The whole module's state on the first process's CPU. The other processes get an empty dictionary."""
        self._equalize_tied()
        width, rank = self._process.devices_per_stage, dist.get_rank() if dist.is_initialized() else 0
        state = {}
        for name, tensor in self.state_dict().items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if rank % width == 0:
                state[name] = whole.cpu()
        if self._runner.stages and rank % width == 0:
            parts: list[Any] | None = [None] * self._runner.stages.pipeline_size if rank == 0 else None
            dist.gather_object(state, parts, dst=0, group=self._runner.stages.group)
            state = {name: tensor for part in parts or () for name, tensor in part.items()}
        # Tied names get one tensor, as in the module.
        return {name: state[self._runner.aliases[name][0]] for name in self._whole_shapes} if rank == 0 else {}

    def to_empty(self, **options: Any) -> AppliedModule:
        """Nothing is left to do: `apply_plan` has made room for weights that were on the meta device."""
        return self

    def _stored_name(self, name: str, stored: Mapping[str, Any]) -> str | None:
        """A checkpoint may be of the base model where the module has a head, or the other way round."""
        name = re.sub(r"\.modules_to_save\.\w+", "", without_peft(name))  # peft's trained copy starts as the original
        prefix = getattr(self, "base_model_prefix", "") + "."
        return next((key for key in (name, name.removeprefix(prefix), prefix + name) if key in stored), None)

    def _load_converted(self, folder: Path) -> None:
        """transformers renames and stacks some families' tensors as it loads them. The first process has it do so."""
        state: dict[str, Tensor] = {}
        failure: list[Any] = [None]
        if not dist.is_initialized() or dist.get_rank() == 0:
            try:
                state = self._converted(folder)
            except Error as error:
                failure = [error]
        if self._process.world_size > 1:
            dist.broadcast_object_list(failure)
        if failure[0]:
            raise failure[0]
        own = self.state_dict()
        for name, shape in self._whole_shapes.items():
            if "lora_" not in name:
                whole = torch.empty(shape, device=self._process.device)
                if state:
                    whole.copy_(state[self._stored_name(name, state) or name])
                if self._process.world_size > 1:
                    dist.broadcast(whole, 0)
                if name in own:
                    checkpoints.fill_shard(own[name], whole)

    def _converted(self, folder: Path) -> dict[str, Tensor]:
        model = self.get_base_model() if hasattr(self, "peft_config") else self
        kind: Any = next(kind for kind in type(model).__mro__ if not issubclass(kind, ParallelModule))
        try:
            loaded, report = kind.from_pretrained(folder, output_loading_info=True, use_safetensors=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise Error(str(error).strip().partition("\n")[0]).within(os.fspath(folder)) from None
        state: dict[str, Tensor] = loaded.state_dict()
        missing = [name for name in self._whole_shapes if "lora_" not in name and not self._stored_name(name, state)]
        if missing := missing or sorted(report["missing_keys"]):
            raise Error(f"it has no tensor for {listing(map(quote, missing), 3)}").within(os.fspath(folder))
        for name, shape in self._whole_shapes.items():
            if key := self._stored_name(name, state):
                _check_shape(name, state[key].shape, shape)
        return state

    def _require_values(self) -> None:
        """Weights that were on the meta device are NaN until they are loaded, by whatever means."""
        if not self._runner.was_meta:
            return
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        floats = {name: local(x) for name, x in tensors.items() if x.is_floating_point()}
        blank = [name for name, x in floats.items() if x.numel() and x.isnan().all()]
        if self._process.all_reduce(torch.tensor(len(blank), device=self._process.device)):
            names = listing(map(quote, blank), 3) if blank else "weights of another process"
            hint = "call load_pretrained, load_checkpoint or load_state_dict first"
            raise Error(f"the module was on the meta device, and no value has been loaded for {names}", hint=hint)
        self._runner.was_meta = False


class AppliedTransformersModule(AppliedModule):
    """The same for transformers' and peft's classes, whose own `save_pretrained` would write one process's shards."""

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Gather the weights, and have the first process write them as transformers does."""
        state = self.full_state_dict()
        if state:
            with self._listing(state.keys() - self.state_dict().keys()):
                super().save_pretrained(save_directory, state_dict=state, **options)
        if self._process.world_size > 1:
            dist.barrier()

    @contextmanager
    def _listing(self, absent: Iterable[str]) -> Iterator[None]:
        """peft saves only what a submodule's own `state_dict` names, so for a while it names other stages' tensors."""
        places = [(self.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in absent]
        for owner, attribute in places:
            owner._parameters[attribute] = nn.Parameter(getattr(owner, attribute), requires_grad=False)
        try:
            yield
        finally:
            for owner, attribute in places:
                owner._parameters.pop(attribute, None)


def _check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if list(found) != list(expected):
        raise Error(f"{quote(name)} is {list(expected)} in the module, but {list(found)} in the checkpoint")
