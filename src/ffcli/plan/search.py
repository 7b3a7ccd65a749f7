"""The search over meshes, layouts, microbatches, stages, sharding and recomputation.

A survey solves the layout problem for each mesh, and prices every schedule with that layout. Then the best
candidates, and faster ones that only just overflow, are solved again at their own settings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from operator import attrgetter

from ffcli.plan.candidates import Bounds, Candidate, Pricer
from ffcli.plan.choices import Choices, Pins
from ffcli.plan.layouts import Solution
from ffcli.plan.machine import Machine
from ffcli.plan.program import Program
from ffcli.plan.space import Space
from ffcli.plan.tables import Prices

#: How many candidates are solved again, and how far past the best time, or the memory, they may be.
_REFINED = 4
_WITHIN_REACH = 1.15
#: The slowest stage and hidden traffic are not sums over nodes. So where layouts are this few, each one is priced.
_ENUMERATED = 100
#: The tensor degree stops rising after so many in a row whose best plan is this much slower than the best so far.
_PATIENCE = 2
_HOPELESS = 1.2
#: Of layouts that are about as fast, the one that keeps less wins: a byte is charged this share of writing it.
_TIE_BREAK = 0.02
#: To make a layout fit, memory is priced so that all of it is worth this many microbatches' time.
_MEMORY_PRICES = (0.3, 3, 100)

#: It is told how many families are done, and how many there are. Refining follows the last.
Progress = Callable[[int, int], None]

by_rank = attrgetter("rank")


class Search:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.pricer = Pricer(program, machine)
        self.problem = self.pricer.problem
        self._solve = cache(lambda choices, prices: self.problem.solve(choices, self.pricer.setting(choices), prices))
        self._tie_break = _TIE_BREAK / self.pricer.setting(Choices()).bandwidth

    def space(self, pins: Pins) -> Space:
        return Space(self.program, self.machine.devices, pins)

    def run(self, pins: Pins, progress: Progress = lambda done, total: None) -> list[Candidate]:
        """The best candidate of each family, best first. It is empty if the pins allow none."""
        space = self.space(pins)
        found = self._survey(space, list(space.families()), progress)
        found = found or self._survey(space, list(space.families(last_resort=True)), progress)
        refined = self._worth_refining(found, space)
        for place, candidate in enumerate(refined):
            found += self._refine(candidate, space, exhaustively=space.small and place < _REFINED)
        # A new leader may have its layout from other settings than its own.
        leader = min(found, key=by_rank, default=None)
        if leader and leader.choices.tensor > 1 and leader not in refined:
            found += self._refine(leader, space, exhaustively=False)
        return _first_of_each(sorted(found, key=by_rank), attrgetter("family"))

    def _survey(self, space: Space, families: list[Choices], progress: Progress) -> list[Candidate]:
        """Tensor degrees in rising order, until they are hopeless: first in Megatron's style, and then mixed too."""
        found: list[Candidate] = []
        shared: dict[Hashable, Solution] = {}
        best, misses, unmixed_misses = math.inf, 0, 0
        for _, degree in itertools.groupby(_reporting(families, progress), attrgetter("tensor")):
            hopeful = (family for family in degree if family.mixed or unmixed_misses < _PATIENCE)
            found += (members := self._at_one_degree(hopeful, space, shared, best))
            best = min(best, _fastest(members))
            limit = math.inf if space.small else _HOPELESS * best
            misses = misses + 1 if _fastest(members) > limit else 0
            unmixed_misses = unmixed_misses + 1 if _fastest(c for c in members if not c.choices.mixed) > limit else 0
            if misses == _PATIENCE:
                break
        progress(len(families), len(families))
        return found

    def _at_one_degree(
        self, families: Iterable[Choices], space: Space, shared: dict[Hashable, Solution], best: float
    ) -> list[Candidate]:
        """Where mixing is hopeless with no pipeline, it is not tried with one."""
        found: list[Candidate] = []
        mixing_pays = True
        for family in families:
            if mixing_pays or not family.mixed or family.branches:
                found += (members := self._members(family, space, shared, best))
                best = min(best, _fastest(members))
                if family.mixed and family.pipeline == 1 and not (space.small or space.pins.mixed):
                    mixing_pays = _fastest(members) <= _HOPELESS * best
        return found

    def _members(self, family: Choices, space: Space, shared: dict[Hashable, Solution], best: float) -> list[Candidate]:
        """The family's candidates, less those that can neither lead it nor come within reach of `best` seconds."""
        if self.pricer.stages(family.pipeline, 1, family.branches) is None:
            return []
        found: list[Candidate] = []
        leading = math.inf
        # Small microbatches are the likeliest to fit, and so go first to give a bound. Large ones win ties.
        for choices, solution in reversed(list(self._first_layouts(family, space, shared))):
            reach = _WITHIN_REACH * min(best, leading)
            memory = _WITHIN_REACH * self.machine.memory_bytes if reach < math.inf else math.inf
            bounds = Bounds() if space.small else Bounds(max(reach, leading), memory, reach)
            new = self.pricer.candidates(solution, choices, space, bounds)
            found, leading = new + found, min(leading, _fastest(new))
        return found

    def _first_layouts(
        self, family: Choices, space: Space, shared: dict[Hashable, Solution]
    ) -> Iterator[tuple[Choices, Solution]]:
        """A layout for each of the family's microbatch sizes.

        In a large program, all settings that give nodes the same options share one, solved at a middling size.
        """
        sized = [family._replace(microbatch=size) for size in space.microbatches(family)]
        keys = sized if space.small else list(map(self.problem.options_key, sized))
        for choices, key in zip(sized, keys, strict=True):
            if key not in shared:
                alike = [other for other, its_key in zip(sized, keys, strict=True) if its_key == key]
                typical = space.typical_sharding(alike[len(alike) // 2])
                shared[key] = self._solve(typical, Prices(memory=self._tie_break))
            if not self._is_data_parallel_in_disguise(shared[key], choices, space):
                yield choices, shared[key]

    def _worth_refining(self, found: list[Candidate], space: Space) -> list[Candidate]:
        ranked = sorted((candidate for candidate in found if candidate.choices.tensor > 1), key=by_rank)
        best, memory = _fastest(found), _WITHIN_REACH * self.machine.memory_bytes
        close = (c for c in ranked if c.fits and c.seconds <= _WITHIN_REACH * best)
        overflowing = (c for c in ranked if not c.fits and c.seconds < best and c.peak_bytes <= memory)
        most = _REFINED * (4 if space.small else 1)
        return _first_of_each(close, _as_posed)[:most] + _first_of_each(overflowing, _as_posed)[: most // 2]

    def _refine(self, candidate: Candidate, space: Space, *, exhaustively: bool) -> Iterator[Candidate]:
        """The candidates that come of solving the layout problem at this one's own settings."""
        choices = candidate.choices
        every = self.problem.every_solution(choices, self.pricer.setting(choices), _ENUMERATED) if exhaustively else []
        for solution in every or dict.fromkeys(self._solve(choices, p) for p in self._prices(candidate, space)):
            if solution != candidate.solution and not self._is_data_parallel_in_disguise(solution, choices, space):
                yield from self.pricer.candidates(solution, choices, space, Bounds())

    def _prices(self, candidate: Candidate, space: Space) -> list[Prices]:
        if not candidate.fits:
            microbatch_seconds = candidate.seconds / candidate.choices.microbatches(self.program.batch.size)
            return [Prices(memory=worth * microbatch_seconds / self.machine.memory_bytes) for worth in _MEMORY_PRICES]
        # Either the gradients' sync is longer than the backward pass that hides it, or it is shorter.
        memory, overlap = 0 if space.small else self._tie_break, self.machine.constants.overlap
        return [Prices(exposure=1, memory=memory, shelter=overlap), Prices(exposure=1 - overlap, memory=memory)]

    def _is_data_parallel_in_disguise(self, solution: Solution, choices: Choices, space: Space) -> bool:
        """Whether the tensor axis splits the batch and nothing else, which a longer data axis does too.

        The data axis leaves no node in copies that could split its batch. Only in a small program can that matter.
        """
        if space.pins.mixed or not choices.shares_batch:
            return False
        return self.problem.splits_only_the_batch(solution, choices, or_copies=not space.small)


def _reporting(families: list[Choices], progress: Progress) -> Iterator[Choices]:
    for done, family in enumerate(families):
        progress(done, len(families))
        yield family


def _fastest(candidates: Iterable[Candidate]) -> float:
    """The seconds of the fastest one that fits."""
    return min((candidate.seconds for candidate in candidates if candidate.fits), default=math.inf)


def _as_posed(candidate: Candidate) -> Choices:
    """What the layout problem is told of a candidate."""
    return candidate.choices._replace(interleave=1)


def _first_of_each(candidates: Iterable[Candidate], key: Callable[[Candidate], Choices]) -> list[Candidate]:
    found: dict[Choices, Candidate] = {}
    for candidate in candidates:
        found.setdefault(key(candidate), candidate)
    return list(found.values())
