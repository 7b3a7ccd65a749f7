"""Recording the collectives that reach PyTorch's dispatcher, whoever calls them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ffcli.plan.program import FLOAT_BYTES
from ffcli.run.pytorch.devices import Devices
from ffcli.run.pytorch.spread import PIPELINE
from ffcli.run.pytorch.traffic import Call

#: Our names for PyTorch's. Any other collective is recorded under its own.
_KINDS = {
    "allreduce_": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "alltoall_base_": "all_to_all",
}
#: A transfer counts once, where it is sent.
_IGNORED = ("recv_", "wait_tensor", "_wrap_tensor_autograd")


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, devices: Devices) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._axes = {line.get_group().group_name: axis for axis, line in devices.lines.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and what it does with its pieces comes back here
        result = op(*args, **kwargs or {})
        if op.namespace in ("c10d", "_c10d_functional") and (name := op.name().split("::")[1]) not in _IGNORED:
            tensors = [x for item in (*args, result) for x in (item if isinstance(item, list) else [item])]
            largest = max((x for x in tensors if isinstance(x, torch.Tensor)), key=torch.numel)
            width = FLOAT_BYTES if largest.is_floating_point() else largest.element_size()
            self.calls.append(Call(_KINDS.get(name, name), self._axis(args), largest.numel() * width, largest.nbytes))
        return result

    def _axis(self, args: Any) -> str:
        """The only groups that are not a line of the mesh join the stages that share a weight."""
        boxed = [dist.ProcessGroup.unbox(x) for x in args if isinstance(x, torch.ScriptObject) and _is_group(x)]
        group = boxed[0] if boxed else args[-1]
        return self._axes.get(getattr(group, "group_name", group), PIPELINE)


def _is_group(boxed: Any) -> bool:
    return str(boxed._type().name()) == "ProcessGroup"
