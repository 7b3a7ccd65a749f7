"""The search over meshes, layouts, microbatches, stages, sharding and recomputation.

For each mesh the layout problem is solved, and every schedule is priced with that layout. Then the best
candidates, and faster ones that only just overflow, are solved again at their own settings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from ffcli.plan.choices import Choices, Pins
from ffcli.plan.entries import Compute, Setting
from ffcli.plan.layouts import LayoutProblem, Prices
from ffcli.plan.ledger import Ledger
from ffcli.plan.machine import Machine
from ffcli.plan.program import Layouts, Program
from ffcli.plan.schedule import Estimate, Schedule
from ffcli.plan.space import Space
from ffcli.plan.stages import Fork, branch_stages, heaviest_fork, pipeline_stages

#: How many candidates are solved again, and how far behind the best they may be.
_REFINED = 4
_WITHIN_REACH = 1.15
#: The slowest stage and hidden traffic are not sums over nodes. So where layouts are this few, each one is priced.
_ENUMERATED = 100
#: The tensor degree stops rising after two in a row whose best plan is this much slower than the best so far.
_HOPELESS = 1.2
#: Of layouts that are about as fast, the one that keeps less wins: a byte is charged this share of writing it.
_TIE_BREAK = 0.02


class Candidate(NamedTuple):
    choices: Choices
    #: The layout problem's solution.
    values: tuple[int, ...]
    seconds: float
    peak_bytes: int
    fits: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """Those that fit by time, then the rest by memory. Rounding lets the simpler of two equals come first."""
        return not self.fits, float(f"{self.seconds:.10g}") if self.fits else self.peak_bytes

    @property
    def family(self) -> Choices:
        plain = Choices()
        schedule = ("interleave", "microbatch", "recompute", "shard_optimizer", "shard_weights")
        return self.choices._replace(**{key: getattr(plain, key) for key in schedule})


Progress = Callable[[int, int], None]


class Search:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.problem = LayoutProblem(program)
        self.stages = cache(self._stages)
        self._ledgers: dict[tuple[object, ...], Ledger] = {}
        self._widths = sorted({size for name in program.weights for size in program.data[name].shape})
        self._schedule = lru_cache(maxsize=64)(self._make_schedule)

    def run(self, pins: Pins, progress: Progress = lambda done, total: None) -> list[Candidate]:
        """The best candidate of each family, best first. It is empty if the pins allow none."""
        space = self.space(pins)
        found = self._survey(space, list(space.families()), progress)
        found = found or self._survey(space, list(space.families(last_resort=True)), progress)
        refined = self._worth_refining(found, space)
        for place, candidate in enumerate(refined):
            found += self._refine(candidate, space, _ENUMERATED if space.small and place < _REFINED else 0)
        # A new leader may have its layout from other settings than its own.
        leader = min(found, key=lambda candidate: candidate.rank, default=None)
        if leader and leader.choices.tensor > 1 and leader not in refined:
            found += self._refine(leader, space, 0)
        best: dict[Choices, Candidate] = {}
        for candidate in sorted(found, key=lambda candidate: candidate.rank):
            best.setdefault(candidate.family, candidate)
        return list(best.values())

    def space(self, pins: Pins) -> Space:
        return Space(self.program, self.machine.devices, pins)

    def setting(self, choices: Choices) -> Setting:
        count = choices.microbatches(self.program.batch.size)
        return Setting(self.machine, choices.sizes, count, choices.flash_attention)

    def layouts(self, candidate: Candidate) -> Layouts:
        return self.problem.layouts(candidate.values, candidate.choices)

    def schedules(
        self, values: tuple[int, ...], family: Choices, space: Space, best: float = math.inf
    ) -> Iterator[Candidate]:
        """Every way to run one layout at the family's microbatch, less those that save memory without need."""
        on, fastest = self.setting(family), 0.0
        for _, group in itertools.groupby(space.shardings(family), lambda choices: choices.shard_weights):
            if fastest > _WITHIN_REACH * best and not space.small:
                return  # it is out of reach even with memory to spare, and sharded weights add traffic
            shardings, fastest = list(group), math.inf
            ledger = self._ledger(values, shardings[0])
            costs = ledger.costs(on)
            for interleave in space.interleaves(family):
                if schedule := self._schedule(ledger, family.pipeline, interleave, family.branches):
                    totals = schedule.totals(costs, on)
                    for sharding in shardings:
                        for recompute in space.recomputations():
                            choices = sharding._replace(interleave=interleave, recompute=recompute)
                            yield (
                                candidate := self._candidate(choices, values, schedule.estimate(totals, choices, on))
                            )
                            fastest = min(fastest, candidate.seconds)
                            if candidate.fits:
                                break

    def _survey(self, space: Space, families: list[Choices], progress: Progress) -> list[Candidate]:
        found: list[Candidate] = []
        solved: dict[tuple[object, ...], tuple[int, ...]] = {}
        best, misses, done = math.inf, 0, 0
        for _, group in itertools.groupby(families, lambda family: family.tensor):
            fastest = math.inf
            for family in group:
                progress(done := done + 1, len(families))
                for values, choices in self._first_layouts(family, space, solved):
                    found += (new := list(self.schedules(values, choices, space, min(best, fastest))))
                    fastest = min([fastest, *(candidate.seconds for candidate in new if candidate.fits)])
            misses = misses + 1 if fastest > _HOPELESS * best else 0
            best = min(best, fastest)
            if misses == 2 and not space.small:
                break
        return found

    def _first_layouts(
        self, family: Choices, space: Space, solved: dict[tuple[object, ...], tuple[int, ...]]
    ) -> Iterator[tuple[tuple[int, ...], Choices]]:
        """A layout for each of the family's microbatch sizes."""
        sizes = space.microbatches(family)
        if self.stages(family.pipeline, 1, family.branches) is None:
            return
        for size in sizes:
            choices = family._replace(microbatch=size)
            # Meshes that give nodes the same options share a layout for now, solved at a middling microbatch.
            key = (choices,) if space.small else self._options_key(choices)
            if key not in solved:
                alike = [other for other in sizes if self._options_key(family._replace(microbatch=other)) == key]
                typical = space.shardings(choices._replace(microbatch=(alike or [size])[len(alike) // 2]))[:2][-1]
                on = self.setting(typical)
                solved[key] = self.problem.solve(typical, on, Prices(memory=_TIE_BREAK / on.bandwidth))
            if not self._is_data_parallel_in_disguise(solved[key], choices, space):
                yield solved[key], choices

    def _worth_refining(self, found: list[Candidate], space: Space) -> list[Candidate]:
        ranked = sorted((candidate for candidate in found if candidate.choices.tensor > 1), key=lambda c: c.rank)
        limit = min((candidate.seconds for candidate in found if candidate.fits), default=math.inf)
        close = (c for c in ranked if c.fits and c.seconds <= _WITHIN_REACH * limit)
        overflowing = (c for c in ranked if not c.fits and c.seconds < limit)
        overflowing = (c for c in overflowing if c.peak_bytes <= _WITHIN_REACH * self.machine.memory_bytes)
        most = _REFINED * (4 if space.small else 1)
        return _distinct(close, most) + _distinct(overflowing, most // 2)

    def _refine(self, candidate: Candidate, space: Space, enumerated: int) -> Iterator[Candidate]:
        choices, on = candidate.choices, self.setting(candidate.choices)
        if candidate.fits:  # either the gradients' sync is longer than the backward pass that hides it, or shorter
            memory = 0 if space.small else _TIE_BREAK / on.bandwidth
            overlap = self.machine.constants.overlap
            prices = [Prices(1, memory, shelter=overlap), Prices(1 - overlap, memory)]
        else:  # a limit on memory becomes a price, at which the whole memory is worth so many microbatches
            unit = candidate.seconds / on.microbatches / self.machine.memory_bytes
            prices = [Prices(memory=unit * times) for times in (0.3, 3, 100)]
        solutions = enumerated and self.problem.every_solution(choices, on, enumerated)
        for values in solutions or dict.fromkeys(self.problem.solve(choices, on, price) for price in prices):
            if values != candidate.values and not self._is_data_parallel_in_disguise(values, choices, space):
                yield from self.schedules(values, choices, space)

    def _candidate(self, choices: Choices, values: tuple[int, ...], estimate: Estimate) -> Candidate:
        peak = estimate.peak_bytes
        return Candidate(choices, values, estimate.step_seconds, peak, peak <= self.machine.memory_bytes)

    def _options_key(self, choices: Choices) -> tuple[object, ...]:
        """All that the nodes' options depend on."""
        shares_batch = choices.mixed and choices.microbatch % choices.tensor == 0
        data = choices.data > 1, choices.data == self.program.batch.size
        return choices.tensor, choices.sequence_parallel, choices.mixed, shares_batch, data

    def _is_data_parallel_in_disguise(self, values: tuple[int, ...], choices: Choices, space: Space) -> bool:
        """Whether the tensor axis splits the batch and nothing else, which a longer data axis does too."""
        if space.pins.mixed or not choices.mixed or choices.microbatch % choices.tensor:
            return False
        return self.problem.splits_only_the_batch(values, choices)

    def _ledger(self, values: tuple[int, ...], choices: Choices) -> Ledger:
        # A ledger holds no sizes, so it serves every mesh on which weights are sharded along the same dimensions.
        steps = (choices.data, choices.data * choices.tensor) if choices.shard_weights else ()
        key = values, self._options_key(choices), *(size % step == 0 for size in self._widths for step in steps)
        if key not in self._ledgers:
            if len(self._ledgers) >= 16:
                del self._ledgers[next(iter(self._ledgers))]
            self._ledgers[key] = Ledger(self.program, self.problem.layouts(values, choices))
        return self._ledgers[key]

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


def _distinct(candidates: Iterable[Candidate], most: int) -> list[Candidate]:
    """The first few that differ in what the layout problem is told."""
    found: dict[Choices, Candidate] = {}
    for candidate in candidates:
        found.setdefault(candidate.choices._replace(interleave=1), candidate)
        if len(found) == most:
            break
    return list(found.values())
