"""Tensor, sequence and context parallelism for code that was written for one device.

The module's own code runs unchanged, and sees every tensor with its whole shape. Tensors that are sliced over the
context axis or the tensor axis are DTensors, and all others are plain. `ShardingMode` is a torch function mode, which
sees each call that the code makes. A call with a rule (see `rules.py`) runs on the local shards. Any other gets its
operands gathered first, so a function that nobody foresaw costs traffic, but never changes the result.

Gradients follow two conventions, which `to_local` and `from_local` keep:

- Along the tensor axis, a replicated tensor's gradient is replicated too, as in Megatron-LM.
- Along the context axis it is a partial sum, as it is along the data axis, so that FSDP adds up both at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

CONTEXT, TENSOR = "context", "tensor"


class Slicing(NamedTuple):
    """The dimension that each axis slices, or None where the tensor is replicated."""

    context: int | None = None
    tensor: int | None = None

    def without(self, *dims: int) -> Slicing:
        """The same, with the given dimensions whole."""
        return Slicing(*(None if dim in dims else dim for dim in self))


WHOLE = Slicing()
#: Takes the mode, the function and its arguments. It returns NotImplemented for arguments that it cannot handle.
Rule = Callable[..., Any]


class ShardingMode(TorchFunctionMode):  # type: ignore[misc]
    """Runs each PyTorch function on shards by its rule, on a mesh with a context axis, a tensor axis or both."""

    def __init__(
        self,
        mesh: DeviceMesh,
        find_rule: Callable[[str, bool], Rule | None],
        *,
        sequence_parallel: bool = False,
        ulysses: bool = False,
    ) -> None:
        super().__init__()
        self.mesh, self._find_rule = mesh, find_rule
        self.submeshes = {axis: mesh[axis] for axis in mesh.mesh_dim_names}
        self.sequence_parallel, self.ulysses = sequence_parallel, ulysses
        self._paused = False
        self._last_input: tuple[Tensor, Any, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        rule = self._find_rule(getattr(func, "__name__", ""), self._any_sharded((*args, *kwargs.values())))
        if rule is None:
            return func(*args, **kwargs)
        result = rule(self, func, *args, **kwargs)
        return self.on_whole_tensors(func, *args, **kwargs) if result is NotImplemented else result

    def __exit__(self, *exception: Any) -> None:
        self._last_input = None
        super().__exit__(*exception)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within this, functions run as they are, for code that works on local shards."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def degree(self, axis: str) -> int:
        """The number of devices along an axis, which is 1 if the mesh lacks it."""
        return self.submeshes[axis].size() if axis in self.submeshes else 1

    def rank(self, axis: str) -> int:
        """This device's place along an axis."""
        return self.submeshes[axis].get_local_rank() if axis in self.submeshes else 0

    def is_sharded(self, x: Any) -> bool:
        """Whether `x` is a DTensor on these axes. FSDP's shards, which its hooks handle meanwhile, are not."""
        return isinstance(x, DTensor) and all(axis in self.submeshes for axis in x.device_mesh.mesh_dim_names)

    def slicing(self, x: Any) -> Slicing:
        """How a tensor is sliced now. Anything that is not one of these DTensors is whole."""
        if not self.is_sharded(x):
            return WHOLE
        placements = zip(x.device_mesh.mesh_dim_names, x.placements, strict=True)
        return Slicing(**{axis: placement.dim % x.ndim for axis, placement in placements if placement.is_shard()})

    def by_sequence(self, shape: Sequence[int]) -> Slicing:
        """How activations of shape [batch, sequence, features] are sliced between the layers' products."""
        if len(shape) != 3:
            return WHOLE
        contexts, tensors = self.degree(CONTEXT), self.degree(TENSOR)
        if shape[1] % contexts:
            return WHOLE
        in_tensor = self.sequence_parallel and tensors > 1 and shape[1] % (contexts * tensors) == 0
        return Slicing(1 if contexts > 1 else None, 1 if in_tensor else None)

    def to_local(self, x: Any, want: Slicing = WHOLE, *, partial_gradient: bool = False) -> Any:
        """This device's shard of `x`, sliced as wanted.

        `partial_gradient` says that the devices of the tensor axis use a replicated `x` for different work.
        """
        if not isinstance(x, Tensor):
            return x
        partial_gradient = partial_gradient and want.tensor is None and TENSOR in self.submeshes
        if self.is_sharded(x) and want.context is not None and CONTEXT not in x.device_mesh.mesh_dim_names:
            x = self.to_local(x)
        if not self.is_sharded(x):
            if want.context is not None:
                x = x.chunk(self.degree(CONTEXT), want.context)[self.rank(CONTEXT)]
            if want.tensor is None and not (partial_gradient and x.requires_grad):
                return x
            x = DTensor.from_local(x, self.submeshes[TENSOR], [Replicate()])
        placements = _placements(x.device_mesh, want)
        if tuple(x.placements) != placements:
            x = x.redistribute(placements=placements)
        return _waited(x.to_local(grad_placements=_gradient_placements(x.device_mesh, want, partial_gradient)))

    def shared_input(self, x: Tensor, want: Slicing) -> Tensor:
        """`to_local` for a column-parallel layer's input. Layers that read one input in a row share its collectives."""
        key = want, x._version, torch.is_grad_enabled()
        if self._last_input is None or self._last_input[0] is not x or self._last_input[1] != key:
            self._last_input = x, key, self.to_local(x, want, partial_gradient=True)
        return self._last_input[2]

    def from_local(self, shard: Tensor, have: Slicing, sizes: Mapping[int, int] | None = None) -> Tensor:
        """The tensor that this is a shard of. `sizes` has the whole size of any dimension that is sliced unevenly."""
        if have == WHOLE:
            return shard
        shape = list(shard.shape)
        for axis, dim in have._asdict().items():
            if dim is not None:
                shape[dim] *= self.degree(axis)
        for dim, size in (sizes or {}).items():
            shape[dim] = size
        return DTensor.from_local(
            shard,
            self.mesh,
            _placements(self.mesh, have),
            shape=torch.Size(shape),
            stride=torch.empty(shape, device="meta").stride(),
            grad_placements=_gradient_placements(self.mesh, have, partial_gradient=False),
        )

    def from_partial_sums(self, term: Tensor, context: int | None) -> Tensor:
        """The sum over the tensor axis: an all-reduce, or with sequence parallelism a reduce-scatter."""
        self._last_input = None
        scatter = self.sequence_parallel and term.ndim == 3 and term.shape[1] % self.degree(TENSOR) == 0
        total = DTensor.from_local(term, self.submeshes[TENSOR], [Partial()], grad_placements=[Replicate()])
        shard = _waited(total.redistribute(placements=[Shard(1) if scatter else Replicate()]).to_local())
        # A copy, since autograd forbids writing to the view that `to_local` gives, and the module's code may do so.
        return self.from_local(shard.clone(), Slicing(context, 1 if scatter else None))

    def resliced(self, x: Tensor, want: Slicing) -> Tensor:
        """The same tensor, redistributed to the wanted slicing."""
        if self.slicing(x) == want and self.is_sharded(x) == (want != WHOLE):
            return x
        return self.from_local(self.to_local(x, want), want, dict(enumerate(x.shape)))

    def on_whole_tensors(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a function with every operand gathered."""
        whole_args, whole_kwargs = tree_map_only(DTensor, self.to_local, (args, kwargs))
        if not (args and self.is_sharded(args[0]) and writes_first_operand(func, kwargs)):
            return func(*whole_args, **whole_kwargs)
        changed = whole_args[0].clone()
        func(changed, *whole_args[1:], **whole_kwargs)
        return self.assign(args[0], changed)

    def assign(self, x: DTensor, value: Tensor) -> Tensor:
        """Write a value into a sharded tensor."""
        shard = self.to_local(value, self.slicing(x))
        gradients = _gradient_placements(x.device_mesh, self.slicing(x), partial_gradient=False)
        like = {"shape": x.shape, "stride": x.stride(), "grad_placements": gradients}
        return x.copy_(DTensor.from_local(shard, x.device_mesh, x.placements, **like))

    @contextmanager
    def own_random_numbers(self, slicing: Slicing, device: torch.device) -> Iterator[None]:
        """The devices of a replica share a generator's state. Within this, each shard draws its own numbers."""
        ranks = [0 if dim is None else self.rank(axis) for axis, dim in slicing._asdict().items()]
        seed = hash((int(torch.randint(2**62, ())), *ranks)) % 2**63
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            torch.manual_seed(seed)
            yield

    def _any_sharded(self, operands: Sequence[Any]) -> bool:
        return any(self._any_sharded(x) if isinstance(x, list | tuple) else self.is_sharded(x) for x in operands)


def writes_first_operand(func: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call is in place, by PyTorch's ways of naming that."""
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")
    return name.endswith("_") or bool(kwargs.get("inplace"))


def _placements(mesh: DeviceMesh, slicing: Slicing) -> tuple[Any, ...]:
    dims = (getattr(slicing, axis) for axis in mesh.mesh_dim_names)
    return tuple(Replicate() if dim is None else Shard(dim) for dim in dims)


def _gradient_placements(mesh: DeviceMesh, slicing: Slicing, partial_gradient: bool) -> tuple[Any, ...]:
    placements = []
    for axis, placement in zip(mesh.mesh_dim_names, _placements(mesh, slicing), strict=True):
        is_partial = placement.is_replicate() and (axis == CONTEXT or partial_gradient)
        placements.append(Partial() if is_partial else placement)
    return tuple(placements)


def _waited(shard: Tensor) -> Tensor:
    """A collective's result as a plain tensor."""
    return shard.wait() if hasattr(shard, "wait") else shard
