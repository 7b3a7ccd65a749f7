"""Finding the fastest strategies that fit, by best-first branch and bound.

**The problem.** Among the strategies that the pins allow and that fit in memory, find all whose step is within a near
tie of the fastest. There can be millions, and pricing one means lowering the model's blocks, which takes milliseconds.

**The tree.** Choices are made in four levels:

1. a *family*: the tensor, context and expert degrees, and how each is used;
2. a *mesh*: the pipeline degree, which leaves the data degree, and the recomputation;
3. a *microbatch* size;
4. the *storage* of weights (replicated, ZeRO-1, FSDP in groups of some size), and the interleave.

**The bounds.** Every subtree has a lower bound on its step time, and the lowest is always opened next, so the search
stops when no subtree could hold a near tie. Only leaves are priced exactly. The bounds rest on three facts:

- A sample costs no less in a smaller microbatch. So the whole batch in one piece bounds every microbatch size.
- Cutting a replica's work into more parts never takes less time in total. So TP 2 bounds TP 4.
- Recomputation never saves time. So it is tried only once something has overflowed without it.

A strategy's price depends on the strategy alone. So pins only narrow the search, and more memory only widens it.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import mod
from typing import Literal, NamedTuple

from ffcli.costs.state import StateCost
from ffcli.search.candidates import NEAR_TIE, Candidate, Evaluator, best_of_each_mesh
from ffcli.search.pricing import Replica
from ffcli.search.space import Space
from ffcli.search.trainers import refusal
from ffcli.step.choices import Choices, Recompute

#: Runners-up are sought only while they are within this factor of the fastest.
_RUNNER_UP_REACH = 1.05
#: Once a microbatch fits, one that is smaller by less than the first factor is tried only if it may be faster by more
#: than the second. Without this, a batch with many divisors would take several times as long to plan.
_SIMILAR_SIZE, _NEGLIGIBLE_GAIN = 1.3, 1.005

#: It is told how much of the search is done, from 0 to 1.
Progress = Callable[[float], None]

#: Which strategies to search: those that the stack can launch, all the others, or the likeliest of the others.
Scope = Literal["launchable", "exotic", "likely exotic"]


class _Branch(NamedTuple):
    """A mesh, with the microbatch sizes that are still to be tried on it."""

    mesh: Choices
    #: The lower bound on the step's seconds under each size, from the largest size down.
    bounds: dict[int, float]
    #: The same mesh with the next recomputation. It is queued when something here first overflows.
    fallback: _Branch | None

    @property
    def bound(self) -> float:
        return min(self.bounds.values())


class _Storage(NamedTuple):
    """One way to store the weights on a mesh, and what it costs the mean device, whatever the microbatch."""

    choices: Choices
    state: StateCost


class BranchAndBound:
    """One search. Candidates slower than `limit` are of no interest, and the limit falls as faster ones are found."""

    def __init__(
        self, evaluator: Evaluator, space: Space, scope: Scope, *, runners_up: int = 0, limit: float = math.inf
    ) -> None:
        self._evaluator, self._space, self._scope = evaluator, space, scope
        self._model, self._hardware = evaluator.model, evaluator.hardware
        self._batch, self._room = evaluator.model.batch.size, evaluator.hardware.room
        self._runners_up, self._limit = runners_up, limit
        self._found: list[Candidate] = []
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._arrivals = itertools.count()
        self._storage_choices = cache(self._list_storage_choices)
        #: For each family that was priced, the least seconds that all the devices could take for the batch.
        self._ideal_seconds: dict[Choices, float] = {}

    def run(self, progress: Progress | None = None) -> list[Candidate]:
        """Every candidate that fits and may be a near tie or a runner-up."""
        for family in self._space.families():
            if self._may_be_in_scope(family):
                self._push(0.0, partial(self._open_family, family, 0.0))
        opened = 0
        while self._queue and self._queue[0][0] <= self._limit:
            _, _, open_subtree = heapq.heappop(self._queue)
            open_subtree()
            opened += 1
            if progress and opened % 16 == 0:
                waiting = sum(bound <= self._limit for bound, _, _ in self._queue)
                progress(opened / (opened + waiting))
        return self._found

    def _push(self, bound: float, open_subtree: Callable[[], None]) -> None:
        if bound <= self._limit:
            heapq.heappush(self._queue, (bound, next(self._arrivals), open_subtree))

    def _may_be_in_scope(self, choices: Choices) -> bool:
        """Whether some strategy that starts with these choices is among those to be searched."""
        if self._scope == "launchable":
            return refusal(self._model, choices) is None
        if self._scope == "likely exotic":
            is_in_one_domain = choices.tensor <= self._hardware.machine.domain_size
            return choices.mixed and is_in_one_domain and choices.context == choices.pipeline == 1
        return True

    # Level 1: families.

    def _open_family(self, family: Choices, bound: float) -> None:
        """Bound a family by those with smaller degrees. Only if that does not put it off is it laid out and priced."""
        coarser = (seconds for other, seconds in self._ideal_seconds.items() if _is_coarser(other, family))
        inherited = max(coarser, default=0.0)
        if inherited > bound:
            self._push(inherited, partial(self._open_family, family, inherited))
            return
        meshes = [mesh for mesh in self._space.meshes(family) if self._may_be_in_scope(mesh)]
        if not meshes:
            return
        if family.mixed:  # its layout depends on its mesh, so all that is known is the work of one device
            ideal = self._whole_batch(Choices(flash_attention=family.flash_attention)).seconds / self._space.devices
        else:
            laid_out = self._evaluator.as_laid_out(family, self._space.pins)
            if laid_out is None:
                return
            meshes = [mesh._replace(loss_parallel=laid_out.loss_parallel) for mesh in meshes]
            used = family.fewest_replicas * family.sample_devices
            ideal = self._ideal_seconds[family] = self._whole_batch(laid_out).seconds * used / self._space.devices
        for mesh in meshes:
            for sizes in self._microbatch_groups(mesh):
                bounds = {size: ideal * self._least_slowdown(mesh, size) for size in sizes}
                branch = _with_fallbacks(mesh, bounds, self._space.recomputations())
                self._push(branch.bound, partial(self._open_mesh, branch))

    def _microbatch_groups(self, mesh: Choices) -> list[list[int]]:
        """The sizes that bound each other. Under `mixed`, those that the tensor axis divides have another layout."""
        groups: dict[bool, list[int]] = {}
        for size in self._space.microbatches(mesh):
            groups.setdefault(mesh.mixed and size % mesh.tensor == 0, []).append(size)
        return list(groups.values())

    # Level 2: meshes.

    def _open_mesh(self, branch: _Branch) -> None:
        """Bound each microbatch size by the whole batch in one piece, and drop those that are sure to overflow."""
        mesh = branch.mesh
        if not mesh.mixed:
            whole, samples = self._whole_batch(mesh), self._batch // mesh.fewest_replicas
            storages, bounds = self._storages(mesh, whole), {}
            for size, known in branch.bounds.items():
                fitting = self._bound_storages(mesh, size, storages, whole, size / samples)
                if len(fitting) < len(storages):
                    branch = self._queue_fallback(branch, whole)
                if fitting:
                    bounds[size] = max(known, min(bound for bound, _ in fitting))
            branch = branch._replace(bounds=bounds)
        self._queue_microbatches(branch)

    def _queue_fallback(self, branch: _Branch, replica: Replica) -> _Branch:
        """Queue the mesh with more recomputation, and return the branch without that fallback."""
        fallback, model = branch.fallback, self._model
        if fallback is None:
            return branch
        bound = fallback.bound
        if fallback.mesh.recompute == "full" and model.is_transformer and len(model.layers) >= 8 and replica.seconds:
            # Its layers are at least half of its work, and repeat at least half of their forward pass.
            bound *= 1 + replica.forward / replica.seconds / 4
        self._push(bound, partial(self._open_mesh, fallback))
        return branch._replace(fallback=None)

    # Level 3: microbatches.

    def _queue_microbatches(self, branch: _Branch) -> None:
        if branch.bounds:
            self._push(branch.bound, partial(self._open_microbatch, branch))

    def _open_microbatch(self, branch: _Branch) -> None:
        """Price the largest of the most promising sizes, and tighten the bounds of the smaller ones by it."""
        promising = NEAR_TIE * branch.bound
        size = next(size for size, bound in branch.bounds.items() if bound <= promising)
        choices = self._evaluator.as_laid_out(branch.mesh._replace(microbatch=size), self._space.pins)
        if choices is None:
            return
        replica = self._evaluator.pricer(choices).replica(choices)
        fastest, overflows = self._price_leaves(choices, replica)
        if overflows:
            branch = self._queue_fallback(branch, replica)

        work = replica.seconds * choices.microbatches(self._batch) / choices.pipeline
        bounds = {other: bound for other, bound in branch.bounds.items() if other > size}
        for other, bound in branch.bounds.items():
            if other < size:
                bound = max(bound, work * self._least_slowdown(choices, other))
                is_redundant = other * _SIMILAR_SIZE > size and bound * _NEGLIGIBLE_GAIN >= fastest
                if not is_redundant:
                    bounds[other] = bound
        self._queue_microbatches(branch._replace(bounds=bounds))

    # Level 4: storage and interleave.

    def _price_leaves(self, choices: Choices, replica: Replica) -> tuple[float, bool]:
        """Price every storage and interleave that may be near the best.

        Returns the seconds of the fastest that fits, and whether any overflowed.
        """
        storages = self._storages(choices, replica)
        fitting = self._bound_storages(choices, choices.microbatch, storages, replica, 1.0)
        fastest, overflows = math.inf, len(fitting) < len(storages)
        count, interleaves = choices.microbatches(self._batch), self._space.interleaves(choices)
        work = count * replica.seconds / choices.pipeline
        least_bubble = work * (self._least_slowdown(choices, choices.microbatch) - 1)
        for bound, stored in sorted(fitting, key=lambda pair: pair[0]):
            for interleave in reversed(interleaves):
                bubble = 0.0 if choices.branches else work * (choices.pipeline - 1) / (interleave * count)
                if bound - least_bubble + bubble > self._limit:
                    break
                leaf = stored._replace(
                    microbatch=choices.microbatch, recompute=choices.recompute, interleave=interleave
                )
                if (refusal(self._model, leaf) is None) != (self._scope == "launchable"):
                    continue
                candidate = self._evaluator.price(leaf, self._limit, math.inf)
                if candidate and candidate.fits:
                    fastest = min(fastest, candidate.seconds)
                    self._keep(candidate)
                elif candidate:
                    overflows = True
        return fastest, overflows

    def _keep(self, candidate: Candidate) -> None:
        """Record a candidate that fits, and lower the limit to what could still be chosen or shown."""
        self._found.append(candidate)
        times = [other.seconds for other in best_of_each_mesh(self._found)]
        last_shown = times[self._runners_up] if len(times) > self._runners_up else math.inf
        worth_showing = min(last_shown, _RUNNER_UP_REACH * times[0])
        self._limit = min(self._limit, max(NEAR_TIE * times[0], worth_showing))

    # What the bounds are made of.

    def _storages(self, choices: Choices, replica: Replica) -> list[_Storage]:
        pricer, storages = self._evaluator.pricer(choices), []
        for stored in self._storage_choices(choices._replace(microbatch=1, recompute="none")):
            storages.append(_Storage(stored, pricer.total_state(replica, stored)))
        return storages

    def _list_storage_choices(self, mesh: Choices) -> list[Choices]:
        ways = self._space.storages(mesh)
        return [way for way in ways if self._scope != "launchable" or refusal(self._model, way) is None]

    def _bound_storages(
        self, mesh: Choices, size: int, storages: Sequence[_Storage], replica: Replica, scale: float
    ) -> list[tuple[float, Choices]]:
        """The storages that may fit with microbatches of this size, each after a lower bound on its time.

        A microbatch is taken to cost `scale` times `replica`, and the stages to be even.
        """
        hardware, degree = self._hardware, mesh.pipeline
        count = self._batch // (mesh.data * size)
        seconds = scale * replica.seconds / degree
        work = count * seconds * self._least_slowdown(mesh, size)
        in_flight = 1.0
        if self._model.is_transformer and not mesh.branches:
            in_flight = _mean_in_flight(count, degree)
        activations = in_flight * scale * replica.saved / degree
        keeps_gradients = count > 1 or hardware.stack.accumulates_in_place
        fitting = []
        for stored, state in storages:
            gradients = state.gradients / degree
            held = activations + gradients if keeps_gradients else max(activations, gradients)
            if (state.weights + state.optimizer) / degree + held > self._room:
                continue
            each = hardware.exposed((state.forward_traffic + state.backward_traffic) / degree, seconds)
            once = hardware.exposed((state.reduction + state.gathering) / degree, seconds) + state.update / degree
            fitting.append((work + count * each + once + hardware.step_seconds, stored))
        return fitting

    def _whole_batch(self, choices: Choices) -> Replica:
        """A replica at its most efficient: with as few replicas as there can be, and no microbatches."""
        data = choices.fewest_replicas
        alone = choices._replace(data=data, pipeline=1, branches=False, microbatch=self._batch // data)
        return self._evaluator.pricer(alone).replica(alone)

    def _least_slowdown(self, mesh: Choices, size: int) -> float:
        """The least that the pipeline's bubble multiplies the time by, with microbatches of this size."""
        if mesh.pipeline == 1 or mesh.branches:
            return 1.0
        count = self._batch // (mesh.data * size)
        interleave = 1 if count % mesh.pipeline else self._space.possible_interleaves(mesh.pipeline)[-1]
        return 1 + (mesh.pipeline - 1) / (count * interleave)


def _with_fallbacks(mesh: Choices, bounds: dict[int, float], recomputations: Sequence[Recompute]) -> _Branch:
    """The branch with the first recomputation, which falls back on the next, and so on."""
    first, *later = recomputations
    return _Branch(mesh._replace(recompute=first), bounds, _with_fallbacks(mesh, bounds, later) if later else None)


def _mean_in_flight(microbatches: int, degree: int) -> float:
    """Under 1F1B the first of `degree` ranks holds that many microbatches, the next one fewer, and the last one."""
    most = min(microbatches, degree)
    return (most * (most + 1) / 2 + (degree - most) * most) / degree


def _is_coarser(coarse: Choices, fine: Choices) -> bool:
    """Whether one family is another with a replica's work cut into fewer parts, in the same way."""
    if fine.mixed or coarse.expert != fine.expert or any(map(mod, fine.degrees, coarse.degrees)):
        return False
    same_tensor = coarse.tensor == 1 or coarse.sequence_parallel == fine.sequence_parallel
    return same_tensor and coarse.context_style in (None, fine.context_style)
