"""The search for a strategy: best-first branch and bound.

**The problem.** Among the strategies that the pins allow and that fit in memory, find those whose step is within 2%
of the fastest, and of those take the one that a person would run.

**The tree.** Choices are made in four levels:

1. a *family*: the tensor, context and expert degrees, and how each is used;
2. a *mesh*: the pipeline degree, which leaves the data degree, and the recomputation;
3. a *microbatch*, from the largest down;
4. the way to store weights, and the interleave. These leaves are priced exactly.

**The bounds.** Every subtree has a lower bound on its step time, and the lowest is always opened next, so the search
stops when no subtree could hold a near tie. The bounds rest on two facts. A sample costs no less in a smaller
microbatch. And cutting a replica's work into more parts never takes less time in total over its devices.

A strategy's price depends on the strategy alone. So pins only narrow the search, and more memory only widens it.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.search.adaptation import Adaptation, Adapter
from ffcli.search.pricing import Pricer, Replica
from ffcli.search.space import Space
from ffcli.search.trainers import refusal
from ffcli.step.choices import Choices, Pins, Recompute
from ffcli.step.model import Model
from ffcli.step.stacks import MEGATRON

#: Steps that differ by less than this are a tie, since the estimates cannot tell them apart.
NEAR_TIE = 1.02
#: So many other meshes are sought to compare with, if they are no more than this much slower.
RUNNERS_UP, _RUNNER_UP_REACH = 3, 1.05
#: Once a microbatch fits, smaller ones are tried only this far apart.
_MICROBATCH_SPACING = 1.3

#: It is told how much of the search is done, from 0 to 1.
Progress = Callable[[float], None]


class Candidate(NamedTuple):
    """A strategy, priced."""

    choices: Choices
    seconds: float
    peak_bytes: int
    fits: bool
    #: Why the stack cannot launch it, if it cannot.
    refusal: str | None

    @property
    def mesh(self) -> tuple[object, ...]:
        """What tells it from the candidates that are only variations on it."""
        choices = self.choices
        return (*choices.degrees, choices.expert, choices.mixed, choices.branches, choices.shard_weights)


class Result(NamedTuple):
    """The chosen strategy, which fits if any does, and the best of those on other meshes."""

    best: Candidate
    runners_up: list[Candidate]


class Search:
    """Searches for one model on one machine. Runs with different pins share what was priced."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self._adapter = Adapter(model)
        self._adaptation = cache(self._adapter.needed)
        self._pricers = {Adaptation(): Pricer(model, hardware)}

    def pricer(self, choices: Choices) -> Pricer:
        """The pricer of the model as it is adapted to a strategy's degrees."""
        adaptation = Adaptation()
        if not choices.mixed:
            by_context = choices.context if choices.context_style == "ulysses" else 1
            adaptation = self._adaptation(choices.tensor, choices.tensor * by_context)
        if adaptation not in self._pricers:
            workload = self.model.workload.model_copy(update={"batch_axes": dict(self.model.batch.inputs)})
            self._pricers[adaptation] = Pricer(Model(self._adapter.adapted(adaptation), workload), self.hardware)
        return self._pricers[adaptation]

    def copies_heads(self, choices: Choices) -> bool:
        """Whether a tensor degree passes the number of key heads."""
        return self._adaptation(choices.tensor, choices.tensor).key_heads > 1

    def space(self, pins: Pins, *, last_resort: bool = False) -> Space:
        """The strategies that some pins allow."""
        return Space(self.model, self.hardware.machine.devices, pins, last_resort=last_resort)

    def run(self, pins: Pins, progress: Progress | None = None, *, runners_up: int = 0) -> Result | None:
        """The best strategy, or the one that needs least memory if none fits. None if the pins allow none."""
        for last_resort in (False, True):
            space = self.space(pins, last_resort=last_resort)
            found = self._fitting(space, progress, runners_up)
            if found:
                best = self._preferred(found)
                others = _best_of_each_mesh(candidate for candidate in found if candidate.mesh != best.mesh)
                return Result(best, others[:runners_up])
            smallest = self._smallest(space, launchable=True) or self._smallest(space, launchable=False)
            if smallest:
                return Result(smallest, [])
        return None

    def fitting(self, pins: Pins, progress: Progress | None = None) -> Candidate | None:
        """The best strategy that fits, if there is one. This is quicker than `run` where there is none."""
        for last_resort in (False, True):
            if found := self._fitting(self.space(pins, last_resort=last_resort), progress, 0):
                return self._preferred(found)
        return None

    @property
    def needs_launchable(self) -> bool:
        """Whether a plan that the stack can launch always wins. Otherwise it wins only a near tie."""
        return self.model.is_language_model or self.model.workload.stack == MEGATRON.name

    @cached_property
    def _least_state_bytes(self) -> float:
        """What all the devices together must hold, however it is divided: master weights and optimizer state."""
        alone = Choices(microbatch=self.model.batch.size)
        pricer = self.pricer(alone)
        states = zip(pricer.problem.blocks.counts, pricer.states(pricer.replica(alone), alone), strict=True)
        return sum(count * max(state.weights, state.optimizer + state.gradients) for count, state in states)

    def _fitting(self, space: Space, progress: Progress | None, runners_up: int) -> list[Candidate]:
        """The candidates that may be chosen or shown. Those that the stack cannot launch must be the faster."""
        if self._least_state_bytes > self.hardware.room * self.hardware.machine.devices:
            return []
        found = _BranchAndBound(self, space, launchable=True, runners_up=runners_up).run(progress)
        if not found:
            return _BranchAndBound(self, space, launchable=False).run(progress)
        fastest = min(candidate.seconds for candidate in found)
        if not self.needs_launchable:
            return found + _BranchAndBound(self, space, launchable=False, limit=fastest).run(None)
        if runners_up:  # they can only be shown, so a sample will do
            return found + _BranchAndBound(self, space, launchable=False, limit=fastest / NEAR_TIE, sample=True).run(
                None
            )
        return found

    def _preferred(self, found: list[Candidate]) -> Candidate:
        """Of the near ties: one that can be launched, then the simplest, then the roomiest by tenths of a device."""
        if self.needs_launchable:
            found = [candidate for candidate in found if candidate.refusal is None] or found
        fastest, machine = min(candidate.seconds for candidate in found), self.hardware.machine

        def preference(candidate: Candidate) -> tuple[object, ...]:
            choices, fullness = candidate.choices, 10 * candidate.peak_bytes // machine.memory_bytes
            simplicity = _complexity(choices, machine.domain_size)
            # Rounding lets the one that shards less come first, of two that are as fast.
            seconds = float(f"{candidate.seconds:.9g}")
            return (
                candidate.refusal is not None,
                simplicity,
                fullness,
                seconds,
                choices.shard_weights,
                choices.shard_optimizer,
            )

        return min((candidate for candidate in found if candidate.seconds <= NEAR_TIE * fastest), key=preference)

    def _smallest(self, space: Space, *, launchable: bool) -> Candidate | None:
        """The strategy that needs least memory: on each mesh the smallest microbatch, with most recomputed and sharded."""
        best = None
        for family in space.families():
            if launchable and refusal(self.model, family):
                continue
            for mesh in space.meshes(family):
                sizes = space.microbatches(mesh)
                if not sizes:
                    continue
                choices = mesh._replace(microbatch=sizes[-1], recompute=space.recomputations()[-1])
                choices = choices._replace(interleave=next(iter(space.interleaves(choices)), 0))
                ways = [way for way in space.shardings(choices) if not (launchable and refusal(self.model, way))]
                if not choices.interleave or not ways or not (settled := self.settle(ways[-1], space)):
                    continue
                candidate = self.price(settled, math.inf, best.peak_bytes if best else math.inf)
                if candidate and (best is None or candidate.peak_bytes * NEAR_TIE < best.peak_bytes):
                    best = candidate
        return best

    def settle(self, choices: Choices, space: Space) -> Choices | None:
        """The choices as their layout bears them out, or None if it makes them pointless or breaks a pin."""
        if choices.tensor == 1:
            return choices._replace(loss_parallel=False)
        pricer = self.pricer(choices)
        if choices.mixed and not space.pins.mixed and pricer.splits_only_the_batch(choices):
            return None  # a longer data axis does the same
        if choices.loss_parallel and not pricer.slices_logits(choices):
            return None if space.pins.loss_parallel else choices._replace(loss_parallel=False)
        return choices

    def price(self, choices: Choices, most_seconds: float, most_bytes: float) -> Candidate | None:
        """One strategy, or None if the model cannot be cut so or it is sure to pass one of the limits."""
        pricer = self.pricer(choices)
        pipeline = pricer.pipeline(choices.pipeline, choices.interleave, choices.branches)
        if pipeline is None:
            return None
        schedule = pricer.schedule(pipeline, choices)
        if schedule.least_bytes() > most_bytes:
            return None
        seconds = sum(schedule.time())
        if seconds > most_seconds:
            return None
        peak = round(schedule.peak().bytes)
        return Candidate(choices, seconds, peak, self.hardware.fits(peak), refusal(self.model, choices))


class _Branch(NamedTuple):
    """A subtree: a mesh, its microbatch sizes from the largest down, and the recomputations that are left to try."""

    mesh: Choices
    sizes: list[int]
    recomputations: Sequence[Recompute]
    bound: float


class _Ways(NamedTuple):
    """The ways to store the weights that may fit, each with a lower bound on its time, and whether any cannot."""

    fitting: list[tuple[float, Choices]]
    overflows: bool


class _BranchAndBound:
    """One search, among the strategies that the stack can launch, or among those that it cannot."""

    def __init__(
        self,
        search: Search,
        space: Space,
        *,
        launchable: bool,
        runners_up: int = 0,
        limit: float = math.inf,
        sample: bool = False,
    ) -> None:
        self.search, self.space, self.model = search, space, search.model
        self.launchable, self.runners_up, self.limit, self.sample = launchable, runners_up, limit, sample
        self.batch, self.devices = self.model.batch.size, space.devices
        self.room = search.hardware.room
        self.found: list[Candidate] = []
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._shardings = cache(self._list_shardings)
        #: For each family that was priced, the least seconds that its devices could take for the batch.
        self._ideal: dict[Choices, float] = {}

    def run(self, progress: Progress | None) -> list[Candidate]:
        """Every candidate that fits and may be a near tie or a runner-up."""
        for family in self.space.families():
            if self._may_hold_some(family):
                self._push(0.0, partial(self._open_family, family, 0.0))
        opened = 0
        while self._queue and self._queue[0][0] <= self.limit:
            heapq.heappop(self._queue)[2]()
            opened += 1
            if progress and opened % 16 == 0:
                progress(opened / (opened + sum(bound <= self.limit for bound, _, _ in self._queue)))
        return self.found

    def _may_hold_some(self, choices: Choices) -> bool:
        if self.launchable:
            return refusal(self.model, choices) is None
        if self.sample:
            is_plain = (
                choices.context == choices.pipeline == 1 and choices.tensor <= self.search.hardware.machine.domain_size
            )
            return is_plain and choices.mixed
        return True

    def _push(self, bound: float, task: Callable[[], None]) -> None:
        if bound <= self.limit:
            heapq.heappush(self._queue, (bound, next(self._order), task))

    def _open_family(self, family: Choices, bound: float) -> None:
        """Bound a family by those with smaller degrees. Only if that does not put it off is it laid out and priced."""
        inherited = max((ideal for other, ideal in self._ideal.items() if _is_coarser(other, family)), default=0.0)
        if inherited > bound:
            self._push(inherited, partial(self._open_family, family, inherited))
            return
        meshes = [mesh for mesh in self.space.meshes(family) if self._may_hold_some(mesh)]
        if not meshes:
            return
        if family.mixed:  # its layout depends on its mesh, so all that is known is the work of one device
            ideal = self._whole_batch(Choices(flash_attention=family.flash_attention)).seconds / self.devices
        else:
            settled = self.search.settle(family, self.space)
            if settled is None:
                return
            meshes = [mesh._replace(loss_parallel=settled.loss_parallel) for mesh in meshes]
            ideal = self._ideal[family] = self._ideal_seconds(settled)
        for mesh in meshes:
            # A microbatch that the tensor axis can share has another layout, and so other bounds.
            for shares_batch in (False, True) if mesh.mixed else (False,):
                sizes = [
                    size
                    for size in self.space.microbatches(mesh)
                    if (mesh.mixed and size % mesh.tensor == 0) == shares_batch
                ]
                if sizes:
                    branch = _Branch(mesh, sizes, self.space.recomputations(), ideal * self._bubble(mesh, sizes[-1]))
                    self._push(branch.bound, partial(self._open_mesh, branch))

    def _open_mesh(self, branch: _Branch) -> None:
        """Drop the microbatches that are sure to overflow or to be slow, by what the whole batch costs in one piece."""
        mesh, sizes, bound = branch.mesh._replace(recompute=branch.recomputations[0]), branch.sizes, branch.bound
        if not mesh.mixed:
            whole, samples = self._whole_batch(mesh), self.batch // _fewest_replicas(mesh)
            bounds = {}
            for size in sizes:
                ways = self._ways(mesh._replace(microbatch=size), whole, size / samples)
                if ways.overflows:
                    branch = self._recompute_more(branch, whole.forward / whole.seconds)
                bounds[size] = min([least for least, _ in ways.fitting], default=math.inf)
            sizes = [size for size in sizes if bounds[size] <= self.limit and bounds[size] < math.inf]
            bound = max(bound, min(bounds.values()))
        if sizes:
            self._push(bound, partial(self._open_microbatch, branch._replace(mesh=mesh, sizes=sizes, bound=bound)))

    def _open_microbatch(self, branch: _Branch) -> None:
        """Price the largest microbatch, and leave the rest for later with the bound that it gives."""
        size, *rest = branch.sizes
        choices = self.search.settle(branch.mesh._replace(microbatch=size), self.space)
        if choices is None:
            return
        replica = self.search.pricer(choices).replica(choices)
        work = replica.seconds * choices.microbatches(self.batch) / choices.pipeline
        if self._price_leaves(choices, replica):
            branch = self._recompute_more(branch, replica.forward / (replica.seconds or 1))
        else:
            rest = [other for other in rest if other * _MICROBATCH_SPACING <= size or other == rest[-1]]
        if rest:
            bound = max(branch.bound, work * self._bubble(choices, rest[-1]))
            self._push(bound, partial(self._open_microbatch, branch._replace(sizes=rest, bound=bound)))

    def _recompute_more(self, branch: _Branch, forward_share: float) -> _Branch:
        """Queue a branch again with the next recomputation, which can pay only now that something has overflowed."""
        if len(branch.recomputations) > 1:
            bound = branch.bound
            if branch.recomputations[1] == "full" and self.model.is_transformer and len(self.model.layers) >= 8:
                bound *= 1 + forward_share / 4  # its layers are at least half its work, and repeat half of theirs
            self._push(
                bound, partial(self._open_mesh, branch._replace(recomputations=branch.recomputations[1:], bound=bound))
            )
        return branch._replace(recomputations=branch.recomputations[:1])

    def _ways(self, choices: Choices, replica: Replica, scale: float = 1.0) -> _Ways:
        """Bound each way to store the weights, as if the stages were even. A microbatch costs `scale` times `replica`."""
        hardware, pricer, width = self.search.hardware, self.search.pricer(choices), choices.pipeline
        count = choices.microbatches(self.batch)
        seconds, in_flight = scale * replica.seconds / width, 1.0
        if self.model.is_transformer and not choices.branches:
            in_flight = sum([min(count, later + 1) for later in range(width)]) / width
        activations = in_flight * scale * replica.saved / width
        work = count * seconds * self._bubble(choices, choices.microbatch)
        has_gradients = count > 1 or hardware.stack.accumulates_in_place
        fitting, overflows = [], False
        for way in self._shardings(choices._replace(microbatch=1, recompute="none")):
            stored = way._replace(microbatch=choices.microbatch, recompute=choices.recompute)
            state = pricer.total_state(replica, stored)
            gradients = state.gradients / width
            held = activations + gradients if has_gradients else max(activations, gradients)
            if (state.weights + state.optimizer) / width + held > self.room:
                overflows = True
                continue
            each = hardware.exposed((state.forward_traffic + state.backward_traffic) / width, seconds)
            once = hardware.exposed((state.reduction + state.gathering) / width, seconds) + state.update / width
            fitting.append((work + count * each + once + hardware.step_seconds, stored))
        return _Ways(fitting, overflows)

    def _list_shardings(self, mesh: Choices) -> list[Choices]:
        return [way for way in self.space.shardings(mesh) if not (self.launchable and refusal(self.model, way))]

    def _price_leaves(self, choices: Choices, replica: Replica) -> bool:
        """Price every way to store and to interleave that may be near the best. Returns whether one overflowed."""
        ways, interleaves = self._ways(choices, replica), self.space.interleaves(choices)
        count, overflows = choices.microbatches(self.batch), ways.overflows
        work = count * replica.seconds / choices.pipeline
        least_bubble = work * (self._bubble(choices, choices.microbatch) - 1)
        for bound, stored in sorted(ways.fitting, key=lambda way: way[0]):
            for interleave in reversed(interleaves):
                bubble = 0.0 if choices.branches else work * (choices.pipeline - 1) / (interleave * count)
                if bound - least_bubble + bubble > self.limit:
                    break
                leaf = stored._replace(interleave=interleave)
                if (refusal(self.model, leaf) is None) != self.launchable:
                    continue
                candidate = self.search.price(leaf, self.limit, math.inf)
                if candidate and candidate.fits:
                    self._keep(candidate)
                elif candidate:
                    overflows = True
        return overflows

    def _keep(self, candidate: Candidate) -> None:
        self.found.append(candidate)
        times = [other.seconds for other in _best_of_each_mesh(self.found)]
        last_shown = times[self.runners_up] if len(times) > self.runners_up else math.inf
        self.limit = min(self.limit, max(NEAR_TIE * times[0], min(last_shown, _RUNNER_UP_REACH * times[0])))

    def _whole_batch(self, choices: Choices) -> Replica:
        """A replica at its most efficient: with as few replicas as there can be, and no microbatches."""
        data = _fewest_replicas(choices)
        alone = choices._replace(data=data, pipeline=1, branches=False, microbatch=self.batch // data)
        return self.search.pricer(alone).replica(alone)

    def _ideal_seconds(self, choices: Choices) -> float:
        used = _fewest_replicas(choices) * choices.context * choices.tensor
        return self._whole_batch(choices).seconds * used / self.devices

    def _bubble(self, mesh: Choices, microbatch: int) -> float:
        """The least that a pipeline multiplies the time by, with microbatches no smaller than this."""
        if mesh.pipeline == 1 or mesh.branches:
            return 1.0
        count = self.batch // (mesh.data * microbatch)
        interleave = self.space.possible_interleaves(mesh.pipeline)[-1] if count >= mesh.pipeline else 1
        return 1 + (mesh.pipeline - 1) / (count * interleave)


def _fewest_replicas(choices: Choices) -> int:
    """The least data degree that holds a group of experts."""
    return max(1, choices.expert // (choices.tensor * choices.context))


def _is_coarser(coarse: Choices, fine: Choices) -> bool:
    """Whether one family is another with a replica's work cut into fewer parts, in the same way."""
    if fine.mixed or coarse.expert != fine.expert or fine.tensor % coarse.tensor or fine.context % coarse.context:
        return False
    same_tensor = coarse.tensor == 1 or coarse.sequence_parallel == fine.sequence_parallel
    return same_tensor and coarse.context_style in (None, fine.context_style)


def _complexity(choices: Choices, domain: int) -> int:
    """How much there is to set up and to go wrong. Sharding over the replicas is everyday practice, and counts as none."""
    burdens = [
        (choices.mixed or choices.branches, 8),
        (choices.tensor > domain, 8),
        (choices.pipeline > 1, 3),
        (choices.tensor > 1, 2),
        (choices.context > 1, 2),
        (choices.expert > 1, 1),
        (choices.interleave > 1, 1),
        (choices.is_hybrid, 1),
        (choices.recompute != "none", 1),
    ]
    return sum(weight for applies, weight in burdens if applies)


def _best_of_each_mesh(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Fastest first."""
    best: dict[tuple[object, ...], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.seconds):
        best.setdefault(candidate.mesh, candidate)
    return list(best.values())
