"""Pricing candidates for the search: one layout under every schedule, with all that can be reused kept."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from ffcli.plan.choices import Choices, Recompute
from ffcli.plan.entries import Compute, Cost, Setting
from ffcli.plan.layouts import LayoutProblem, Solution
from ffcli.plan.ledger import Ledger
from ffcli.plan.machine import Machine
from ffcli.plan.program import FLOAT_BYTES, Program
from ffcli.plan.schedule import STATE_BYTES, Schedule, updated
from ffcli.plan.space import Space
from ffcli.plan.stages import Fork, branch_stages, heaviest_fork, pipeline_stages

_LEDGERS_KEPT = 32
_SCHEDULES_KEPT = 64


class Candidate(NamedTuple):
    choices: Choices
    solution: Solution
    seconds: float
    peak_bytes: int
    fits: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """Those that fit by time, then the rest by memory. Rounding lets the simpler of two equals come first."""
        return not self.fits, float(f"{self.seconds:.10g}") if self.fits else self.peak_bytes

    @property
    def family(self) -> Choices:
        """The mesh and how it is used, with the choices of schedule at their defaults."""
        return self.choices._replace(
            interleave=1, microbatch=1, recompute="none", shard_optimizer=False, shard_weights=False
        )


class Bounds(NamedTuple):
    """A candidate that is sure to take more than one of these is of no interest."""

    seconds: float = math.inf
    bytes: float = math.inf
    #: Weights are sharded only to save memory, and so only if the layout is this fast without.
    seconds_unsharded: float = math.inf


class Pricer:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.problem = LayoutProblem(program)
        #: The stage of each node, for a pipeline degree, an interleave and `branches`. None if there is no way.
        self.stages = cache(self._stages)
        self._schedule = lru_cache(_SCHEDULES_KEPT)(self._make_schedule)
        self._ledgers: dict[Hashable, Ledger] = {}
        self._widths = sorted({size for name in program.weights for size in program.data[name].shape})

    def setting(self, choices: Choices) -> Setting:
        count = choices.microbatches(self.program.batch.size)
        return Setting(self.machine, choices.sizes, count, choices.flash_attention)

    def candidates(self, solution: Solution, mesh: Choices, space: Space, bounds: Bounds) -> list[Candidate]:
        """Every way to run one layout at `mesh`'s microbatch, less those that recompute without need."""
        found: list[Candidate] = []
        for _, group in itertools.groupby(space.shardings(mesh), lambda choices: choices.shard_weights):
            least, more = self._with_weights_stored_alike(solution, list(group), space, bounds)
            found += more
            if min((candidate.seconds for candidate in more), default=least) > bounds.seconds_unsharded:
                break
        return found

    def _with_weights_stored_alike(
        self, solution: Solution, shardings: list[Choices], space: Space, bounds: Bounds
    ) -> tuple[float, list[Candidate]]:
        """The seconds that perfectly even stages would take, and the candidates that may be within the bounds."""
        first = shardings[0]
        on, ledger = self.setting(first), self._ledger(solution, first)
        costs = ledger.costs(on)
        even = Cost(*(ledger.by_block(costs).sum(0) / first.pipeline).tolist())
        least = (even.forward + even.backward + even.collectives) * on.microbatches
        state = even.weights + even.parameters * FLOAT_BYTES
        shardings = [choices for choices in shardings if state + updated(even, choices) * STATE_BYTES <= bounds.bytes]
        if least > bounds.seconds or not shardings:
            return least, []
        found: list[Candidate] = []
        recomputations = space.recomputations(keeps_scores=even.scores > 0)
        for interleave in space.interleaves(first):
            if schedule := self._schedule(ledger, first.pipeline, interleave, first.branches):
                totals = schedule.totals(costs, on)
                for sharding in shardings:
                    for choices in _recomputing(sharding._replace(interleave=interleave), recomputations):
                        estimate = schedule.estimate(totals, choices, on)
                        seconds, peak = estimate.step_seconds, estimate.peak_bytes
                        found.append(Candidate(choices, solution, seconds, peak, peak <= self.machine.memory_bytes))
                        if found[-1].fits or seconds > bounds.seconds:
                            break
        return least, found

    def _ledger(self, solution: Solution, choices: Choices) -> Ledger:
        # A ledger holds no sizes, so it serves every mesh on which weights are sharded along the same dimensions.
        steps = (choices.data, choices.data * choices.tensor) if choices.shard_weights else ()
        divisible = tuple(size % step == 0 for size in self._widths for step in steps)
        key = solution, self.problem.options_key(choices), divisible
        if (ledger := self._ledgers.get(key)) is None:
            if len(self._ledgers) == _LEDGERS_KEPT:
                del self._ledgers[next(iter(self._ledgers))]
            ledger = self._ledgers[key] = Ledger(self.program, self.problem.layouts(solution, choices))
        return ledger

    def _make_schedule(self, ledger: Ledger, pipeline: int, interleave: int, branches: bool) -> Schedule | None:
        stages = self.stages(pipeline, interleave, branches)
        return None if stages is None else Schedule(ledger, stages, pipeline, branches)

    def _stages(self, pipeline: int, interleave: int, branches: bool) -> list[int] | None:
        if branches:
            return self._fork and branch_stages(self._fork, self._seconds, pipeline)
        return pipeline_stages(self.program, self._seconds, pipeline * interleave)

    @cached_property
    def _fork(self) -> Fork | None:
        return heaviest_fork(self.program, self._seconds)

    @cached_property
    def _seconds(self) -> list[float]:
        """Each node's time on one device, which stages are balanced by."""
        on = Setting(self.machine, {}, 1, True)
        alone = cache(lambda task: Compute(task, ((),) * len(task.operands), ((),) * len(task.outputs)).cost(on))
        return [alone(task).forward + alone(task).backward for task in self.program.tasks]


def _recomputing(choices: Choices, recomputations: list[Recompute]) -> Iterator[Choices]:
    return (choices._replace(recompute=recompute) for recompute in recomputations)
