"""Cutting a module into pipeline stages, with no tracing and no change to its code.

Every stage runs the module's own `forward` from the top, so masks and positions are made as they always are. A
*layer* is a submodule whose parameters all belong to one stage. When `forward` calls a layer

- of this stage, the layer runs;
- of an earlier stage, it returns what that stage sent, or zeros where nothing here reads the result;
- of a later stage, this stage is finished.

Which results must be sent is found by a probe: one forward pass through the stages in turn, for each new shape of the
inputs. Each stage notes which earlier layers' results reach its own layers. So skip connections, an encoder's output
and cuts inside a block all work. The code between layers, such as a residual sum, is run by whichever stage needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from ffcli.errors import Error
from ffcli.run.pytorch.apply.matching import ParameterUse
from ffcli.run.pytorch.schedule import StageSignature
from ffcli.run.pytorch.sharded.mode import WHOLE, ShardingMode, Slicing, writes_first_operand
from ffcli.text import quote

_NO_PIPELINE = "plan with `--pin pipeline=1`"
#: One tensor that a layer returned: the call's number, and the tensor's index among its results.
LayerOutput = tuple[int, int]


@dataclass(frozen=True)
class _TensorSpec:
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: torch.dtype
    slicing: Slicing


class _LayerCall(NamedTuple):
    """One call of a layer, with what it returned in flattened form."""

    layer: str
    stage: int
    leaves: list[Any]
    structure: Any


class Trace(NamedTuple):
    """What a probe found."""

    calls: list[_LayerCall]
    #: For each stage, the results that it receives. It hands on those that later stages need.
    received: list[list[LayerOutput]]


@dataclass
class _ForwardPass:
    """One stage's forward pass for one microbatch."""

    stage: int
    calls: list[_LayerCall]
    #: The local shards of the results that were received, and of those that are to be sent.
    shards: dict[LayerOutput, Tensor]
    wanted: frozenset[LayerOutput]
    reseed: Callable[[int], None]
    tracker: _DependencyTracker | None = None
    number: int = 0
    reads: Counter[int] = field(default_factory=Counter)
    in_layer: bool = False


class _StageFinishedError(Exception):
    """Ends a stage's forward pass at the first layer of a later one."""


class ModuleStages:
    """This process's stages of a module. Making it takes the other stages' parameters out of the module."""

    def __init__(
        self,
        module: nn.Module,
        uses: Mapping[nn.Parameter, ParameterUse],
        submesh: dist.DeviceMesh,
        count: int,
        mode: ShardingMode | None,
    ) -> None:
        self.count, self.group, self._mode = count, submesh.get_group(), mode
        self.pipeline_rank, self.pipeline_size = submesh.get_local_rank(), submesh.size()
        self.numbers = range(self.pipeline_rank, count, self.pipeline_size)
        self._device = torch.device(submesh.device_type)
        self._pass: _ForwardPass | None = None
        readers = _stages_of_parameters(module, uses)
        layers = dict(_layers(module, readers, ""))
        #: For each parameter's name, the stages that hold it. Every stage holds what is in no layer.
        self.holders = _holders(module, layers, readers, count)
        self._layers = {layer: (name, weight, stages) for name, (layer, weight, stages) in layers.items()}
        self._drop_others(module, layers)

    def whole_parts(self, module: nn.Module) -> Iterator[nn.Module]:
        """A module if one stage runs all of it, and else its largest parts of which that is so."""
        if module in self._layers:
            yield module
        else:
            for child in module.children():
                yield from self.whole_parts(child)

    def intercept_layers(self) -> None:
        """Take over the layers' `forward`. Whatever else wraps that must have done so by now."""
        for layer, (name, weight, stages) in self._layers.items():
            layer.forward = partial(self._call_layer, name, weight, stages, layer.forward)

    def probe(self, forward: Callable[[], Any]) -> Trace:
        """Find what the stages must send. Every process of the pipeline calls this, and gets the same trace."""
        calls: list[_LayerCall] = []
        needs: list[set[LayerOutput]] = []
        for stage in range(self.count):
            found: list[Any] = [None]
            if stage in self.numbers:
                try:
                    found = [self._probe_stage(stage, calls, forward)]
                except Error as error:  # the others are waiting, and should stop for the same cause
                    found = [error]
            dist.broadcast_object_list(found, group=self.group, group_src=stage % self.pipeline_size)
            if isinstance(found[0], Error):
                raise found[0]
            calls, needed = found[0]
            needs.append(needed)
        received = []
        for stage in range(self.count):
            received.append(sorted({(n, i) for later in needs[stage:] for n, i in later if calls[n].stage < stage}))
        return Trace(calls, received)

    def signatures(self, trace: Trace, first_trained: int) -> list[StageSignature]:
        """This process's stages for the schedule. No gradient goes back beyond the first stage that trains."""

        def received_by(stage: int) -> Iterator[Tensor]:
            for number, index in trace.received[stage]:
                call = trace.calls[number]
                spec = call.leaves[index]
                has_gradient = spec.dtype.is_floating_point and call.stage >= first_trained
                yield torch.empty(spec.local_shape, dtype=spec.dtype, device="meta", requires_grad=has_gradient)

        loss = torch.empty((), device="meta", requires_grad=True)
        sent = [*(tuple(received_by(stage)) for stage in range(1, self.count)), (loss,)]
        return [StageSignature(stage, tuple(received_by(stage)), sent[stage]) for stage in self.numbers]

    def run(
        self,
        stage: int,
        trace: Trace,
        received: Sequence[Tensor],
        forward: Callable[[], Any],
        reseed: Callable[[int], None],
    ) -> Any:
        """Run one stage's part of `forward`. Returns the tensors to send, or from the last stage its result.

        `reseed` is called with a number after each layer, so that dropout between layers is the same in every stage.
        """
        shards = dict(zip(trace.received[stage], received, strict=True))
        wanted = trace.received[stage + 1] if stage + 1 < self.count else []
        with self._passing(_ForwardPass(stage, trace.calls, shards, frozenset(wanted), reseed)):
            result = forward()
        if stage + 1 == self.count:
            return result
        return [shards[key].view_as(shards[key]) for key in wanted]

    def _probe_stage(
        self, stage: int, calls: list[_LayerCall], forward: Callable[..., Any]
    ) -> tuple[list[_LayerCall], set[LayerOutput]]:
        tracker = _DependencyTracker()
        with torch.no_grad(), self._passing(_ForwardPass(stage, calls, {}, frozenset(), lambda number: None, tracker)):
            result = forward(tracker)
            if stage + 1 == self.count:
                tracker.need(result)
        return calls, tracker.needed

    @contextmanager
    def _passing(self, current: _ForwardPass) -> Iterator[None]:
        self._pass = current
        try:
            with suppress(_StageFinishedError):
                yield
        finally:
            self._pass = None

    def _call_layer(self, name: str, weight: int, stages: Sequence[int], run: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = self._pass
        if current is None or current.in_layer:
            return run(*args, **kwargs)
        number = current.number
        # The nth call of the layers that share a weight is in the stage of its nth reader in the plan.
        stage = stages[min(current.reads[weight], len(stages) - 1)]
        current.reads[weight] += 1
        if stage > current.stage:
            raise _StageFinishedError
        is_new = current.tracker is not None and stage == current.stage
        if not is_new and (number >= len(current.calls) or current.calls[number].layer != name):
            cause = f"{quote(name)} is not called in the order that the plan's stages have"
            raise Error(f"the module cannot be cut into stages: {cause}", hint=_NO_PIPELINE)
        current.number += 1
        if stage < current.stage:
            result = self._earlier_result(current, number)
        else:
            result = self._own_result(current, name, number, partial(run, *args, **kwargs), (args, kwargs))
        current.reseed(number + 1)
        return result

    def _own_result(self, current: _ForwardPass, name: str, number: int, run: Callable[[], Any], operands: Any) -> Any:
        if current.tracker:
            current.tracker.need(operands)
        current.in_layer = True
        try:
            result = run()
        finally:
            current.in_layer = False
        leaves, structure = tree_flatten(result)
        with self._paused():
            if current.tracker:
                current.calls.append(_LayerCall(name, current.stage, list(map(self._spec, leaves)), structure))
            for index, leaf in enumerate(leaves):
                if (number, index) in current.wanted:
                    # A copy, since the code after the layer may change its result in place.
                    current.shards[number, index] = self._shard(leaf).clone()
        return result

    def _earlier_result(self, current: _ForwardPass, number: int) -> Any:
        call, leaves = current.calls[number], []
        with self._paused():
            for index, leaf in enumerate(call.leaves):
                if isinstance(spec := leaf, _TensorSpec):
                    if (number, index) in current.shards:
                        leaf = current.shards[number, index].clone()
                    else:
                        leaf = torch.zeros(spec.local_shape, dtype=spec.dtype, device=self._device)
                    if self._mode:
                        leaf = self._mode.from_local(leaf, spec.slicing, dict(enumerate(spec.shape)))
                    if current.tracker:
                        current.tracker.mark(leaf, (number, index))
                leaves.append(leaf)
        return tree_unflatten(leaves, call.structure)

    def _spec(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        slicing = self._mode.slicing(leaf) if self._mode else WHOLE
        return _TensorSpec(tuple(leaf.shape), tuple(self._shard(leaf).shape), leaf.dtype, slicing)

    def _shard(self, x: Tensor) -> Tensor:
        return self._mode.to_local(x, self._mode.slicing(x)) if self._mode else x

    def _paused(self) -> Any:
        return self._mode.paused() if self._mode else nullcontext()

    def _drop_others(self, module: nn.Module, layers: Mapping[str, _Layer]) -> None:
        """Other stages' tensors become plain attributes on the meta device, where code can still read their types."""
        kept = {id(x) for name, x in _named_state(module) if any(stage in self.numbers for stage in self.holders[name])}
        for layer, _, _ in layers.values():
            for name, x in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                if id(x) not in kept:
                    delattr(layer, name)
                    setattr(layer, name, torch.empty_like(x, device="meta"))


class _Layer(NamedTuple):
    module: nn.Module
    #: The identity of the parameter that decides its stage, and the stages that read that.
    weight: int
    stages: tuple[int, ...]


def _named_state(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _stages_of_parameters(
    module: nn.Module, uses: Mapping[nn.Parameter, ParameterUse]
) -> dict[nn.Parameter, tuple[int, ...]]:
    """The stages that read each parameter, for those that the plan reads."""
    return {p: uses[p].stages for p in module.parameters() if p in uses and uses[p].stages}


def _layers(
    module: nn.Module, readers: Mapping[nn.Parameter, tuple[int, ...]], path: str
) -> Iterator[tuple[str, _Layer]]:
    """Every submodule that one stage runs whole, with all those inside it, which code may call directly."""
    for name, child in module.named_children():
        name = f"{path}.{name}".lstrip(".")
        read = [p for p in child.parameters() if p in readers]
        stages = {stage for p in read for stage in readers[p]}
        # One with parameters of its own, or peft's adapters, cannot be run in parts, unless it has a list of blocks.
        is_leaf = any(True for _ in child.parameters(recurse=False)) or hasattr(child, "base_layer")
        has_blocks = any(isinstance(inner, nn.ModuleList | nn.Sequential) for inner in child.modules())
        if len(stages) == 1 or (stages and is_leaf and not has_blocks):
            first = max(read, key=lambda p: len(set(readers[p])))
            for inner_name, inner in child.named_modules(prefix=name):
                if _named_state(inner):
                    yield inner_name, _Layer(inner, id(first), readers[first])
        elif isinstance(child, nn.modules.batchnorm._NormBase) and child.track_running_stats and not read:
            cause = f"{quote(name)} has running statistics but no weight, so the plan does not tell its stage"
            raise Error(f"the module cannot be cut into stages: {cause}", hint=_NO_PIPELINE)
        else:
            yield from _layers(child, readers, name)


def _holders(
    module: nn.Module, layers: Mapping[str, _Layer], readers: Mapping[nn.Parameter, tuple[int, ...]], count: int
) -> dict[str, set[int]]:
    stages: dict[int, set[int]] = {}
    for name, owner in module.named_modules():
        for x in (*owner.parameters(recurse=False), *owner.buffers(recurse=False)):
            if name in layers:
                stages.setdefault(id(x), set()).update(layers[name].stages)
            else:
                stages[id(x)] = set(range(count))
    return {name: stages[id(x)] for name, x in _named_state(module)}


class _DependencyTracker(TorchFunctionMode):  # type: ignore[misc]
    """Follows earlier stages' results through the code between layers, to find those whose values are used."""

    def __init__(self) -> None:
        super().__init__()
        self.needed: set[LayerOutput] = set()
        self._sources: Any = WeakIdKeyDictionary()

    def mark(self, x: Tensor, result: LayerOutput) -> None:
        self._sources[x] = {result}

    def need(self, tensors: Any) -> None:
        self.needed |= self._sources_of(tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name.startswith("new_") or name.endswith("_like") or not (sources := self._sources_of((args, kwargs))):
            return result
        if name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "equal"):
            self.needed |= sources
        changed = [args[0], args[0]._base] if writes_first_operand(func, kwargs or {}) else tree_leaves(result)
        for x in changed:
            if isinstance(x, Tensor):
                self._sources[x] = sources | self._sources.get(x, set())
        return result

    def _sources_of(self, tensors: Any) -> set[LayerOutput]:
        return set().union(*(self._sources.get(x, ()) for x in tree_leaves(tensors) if isinstance(x, Tensor)))
