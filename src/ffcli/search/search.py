"""Choosing a strategy: of those within a near tie of the fastest, the one that a person would run.

`branch_and_bound.py` finds the near ties. It is run first on the strategies that the stack can launch, and then on
the *exotic* ones, which it cannot, and which are of interest only if they are faster. If nothing fits, the strategy
that needs least memory is found in its place, so that the error can say how far off it is.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.search.branch_and_bound import BranchAndBound, Progress
from ffcli.search.candidates import NEAR_TIE, Candidate, Evaluator, best_of_each_mesh
from ffcli.search.space import Space
from ffcli.search.trainers import refusal
from ffcli.step.choices import Choices, Pins
from ffcli.step.model import Model
from ffcli.step.stacks import MEGATRON
from ffcli.step.step import Step


class SearchResult(NamedTuple):
    """The chosen strategy, which fits if any does, and the best of those on other meshes."""

    best: Candidate
    runners_up: list[Candidate]


class Search:
    """Searches for one model on one machine. Runs with different pins share what was priced."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self.evaluator = Evaluator(model, hardware)

    def space(self, pins: Pins, *, last_resort: bool = False) -> Space:
        """The strategies that some pins allow."""
        return Space(self.model, self.hardware.machine.devices, pins, last_resort=last_resort)

    def run(self, pins: Pins, progress: Progress | None = None, *, runners_up: int = 0) -> SearchResult | None:
        """The best strategy, or the one that needs least memory if none fits. None if the pins allow none."""
        for last_resort in (False, True):
            space = self.space(pins, last_resort=last_resort)
            found = self._near_ties(space, progress, runners_up)
            if found:
                best = self._preferred(found)
                others = best_of_each_mesh(candidate for candidate in found if candidate.mesh != best.mesh)
                return SearchResult(best, others[:runners_up])
            smallest = self._smallest(space, launchable=True) or self._smallest(space, launchable=False)
            if smallest:
                return SearchResult(smallest, [])
        return None

    def fitting(self, pins: Pins) -> Candidate | None:
        """The best strategy that fits, if there is one. This is quicker than `run` where there is none."""
        for last_resort in (False, True):
            if found := self._near_ties(self.space(pins, last_resort=last_resort), None, 0):
                return self._preferred(found)
        return None

    def step(self, choices: Choices) -> Step:
        """The step of a strategy that was found."""
        return self.evaluator.pricer(choices).step(choices)

    @property
    def needs_launchable(self) -> bool:
        """Whether a plan that the stack can launch always wins. Otherwise it wins only a near tie."""
        return self.model.is_language_model or self.model.workload.stack == MEGATRON.name

    @cached_property
    def _least_state_bytes(self) -> float:
        """What all the devices together must hold, however it is divided: master weights and optimizer state."""
        alone = Choices(microbatch=self.model.batch.size)
        pricer = self.evaluator.pricer(alone)
        states = zip(pricer.problem.blocks.counts, pricer.states(pricer.replica(alone), alone), strict=True)
        return sum(count * max(state.weights, state.optimizer + state.gradients) for count, state in states)

    def _near_ties(self, space: Space, progress: Progress | None, runners_up: int) -> list[Candidate]:
        """The candidates that fit, and may be chosen or shown."""
        if self._least_state_bytes > self.hardware.room * self.hardware.machine.devices:
            return []
        found = BranchAndBound(self.evaluator, space, "launchable", runners_up=runners_up).run(progress)
        if not found:
            return BranchAndBound(self.evaluator, space, "exotic").run(progress)
        fastest = min(candidate.seconds for candidate in found)
        if not self.needs_launchable:
            found += BranchAndBound(self.evaluator, space, "exotic", limit=fastest).run()
        elif runners_up:  # they can only be shown, so the likeliest will do
            found += BranchAndBound(self.evaluator, space, "likely exotic", limit=fastest / NEAR_TIE).run()
        return found

    def _preferred(self, found: list[Candidate]) -> Candidate:
        """Of the near ties: one that can be launched, then the simplest, then the roomiest by tenths of a device."""
        if self.needs_launchable:
            found = [candidate for candidate in found if candidate.refusal is None] or found
        fastest, machine = min(candidate.seconds for candidate in found), self.hardware.machine

        def preference(candidate: Candidate) -> tuple[object, ...]:
            choices = candidate.choices
            return (
                candidate.refusal is not None,
                _complexity(choices, machine.domain_size),
                10 * candidate.peak_bytes // machine.memory_bytes,
                # Rounding lets the one that shards less come first, of two that are as fast.
                float(f"{candidate.seconds:.9g}"),
                choices.shard_weights,
                choices.shard_optimizer,
            )

        return min((candidate for candidate in found if candidate.seconds <= NEAR_TIE * fastest), key=preference)

    def _smallest(self, space: Space, *, launchable: bool) -> Candidate | None:
        """The strategy that needs least memory, if the pins allow any."""
        best = None
        for family in space.families():
            if launchable and refusal(self.model, family):
                continue
            for mesh in space.meshes(family):
                choices = self._leanest(space, mesh, launchable=launchable)
                if choices is None:
                    continue
                candidate = self.evaluator.price(choices, math.inf, best.peak_bytes if best else math.inf)
                if candidate and (best is None or candidate.peak_bytes * NEAR_TIE < best.peak_bytes):
                    best = candidate
        return best

    def _leanest(self, space: Space, mesh: Choices, *, launchable: bool) -> Choices | None:
        """A mesh with its smallest microbatch, and with most recomputed and sharded."""
        for size in reversed(space.microbatches(mesh)):
            choices = mesh._replace(microbatch=size, recompute=space.recomputations()[-1])
            interleaves = space.interleaves(choices)
            if not interleaves:
                continue
            for stored in reversed(space.storages(choices._replace(interleave=interleaves[0]))):
                if not (launchable and refusal(self.model, stored)):
                    return self.evaluator.as_laid_out(stored, space.pins)
            return None
        return None


def _complexity(choices: Choices, domain: int) -> int:
    """How much there is to set up and to go wrong. Sharding over the replicas is everyday practice, and is free."""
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
