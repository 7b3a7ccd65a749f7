"""From any model to a plan: prepare it, search, try algebraic rewrites, and write the result out."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ffcli.builder.binding import require_bound
from ffcli.errors import Error
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph
from ffcli.plan.baselines import baselines
from ffcli.plan.candidates import Candidate
from ffcli.plan.choices import Pins
from ffcli.plan.machine import Machine
from ffcli.plan.materialize import parallel_graph
from ffcli.plan.pricing import Plan
from ffcli.plan.program import Program
from ffcli.plan.search import Progress, Search, by_rank
from ffcli.plan.variants import prepared, variants
from ffcli.units import spell_bytes

#: A rewrite makes the plan harder to match with the model's own code, so it must save this share of the step.
_WORTH_A_REWRITE = 0.02


class Outcome(NamedTuple):
    plan: Graph
    #: The best plans on other meshes, best first.
    runners_up: list[Candidate]
    #: The algebraic rules that paid.
    rewrites: list[str]


def parallelize(
    model: Graph,
    machine: Machine,
    pins: Pins,
    budget: int,
    progress: Progress = lambda done, total: None,
) -> Outcome:
    """The fastest plan found that fits. `budget` is how many rewritten graphs may be tried."""
    require_bound(model, "planning")
    search = Search(Program(prepared(model, machine.devices)), machine)
    found = search.run(pins, progress)
    if not found:
        raise search.space(pins).obstacle()
    search, best, rewrites = _with_rewrites(search, found[0], budget)

    references = baselines(search, best.choices.flash_attention)
    rivals = [best, *(other for other in references.values() if other and pins.admit(other.choices))]
    best = min(rivals, key=by_rank)
    if not best.fits:
        raise _too_large(best, machine, pins)
    choices = best.choices
    stages = search.pricer.stages(choices.pipeline, choices.interleave, choices.branches)
    assert stages
    graph = parallel_graph(search.program, search.problem.layouts(best.solution, choices), stages, choices.mesh)
    plan = Plan(replace(graph, plan=FrozenMap({"choices": choices._asdict()})), machine).with_record(references)
    return Outcome(plan, [other for other in found if other.fits and other.family != best.family][:3], rewrites)


def _with_rewrites(search: Search, best: Candidate, budget: int) -> tuple[Search, Candidate, list[str]]:
    """Best first: try each rule on the best graph so far, with the choices held, and keep those that pay."""
    applied: list[str] = []
    pins, sliced = Pins(**best.choices._asdict()), best.choices.tensor > 1
    untried = variants(search.program.graph, sliced)
    for _ in range(budget):
        if (variant := next(untried, None)) is None:
            break
        trial = Search(Program(variant.graph), search.machine)
        to_beat = best._replace(seconds=best.seconds * (1 - _WORTH_A_REWRITE))
        if (found := trial.run(pins)) and found[0].rank < to_beat.rank:
            search, best = trial, found[0]
            applied.append(variant.rule)
            untried = variants(variant.graph, sliced)
    return search, best, applied


def _too_large(least: Candidate, machine: Machine, pins: Pins) -> Error:
    advice = [
        f"about {math.ceil(least.peak_bytes / machine.memory_bytes):,} times the devices",
        "devices with more memory",
    ]
    if least.choices.microbatch == 1:
        advice.append("a smaller sample (such as a shorter sequence)")
    if pins.given:
        advice.insert(0, f"fewer pins (now {pins.spell()})")
    return Error(
        f"no plan fits: the one that needs least memory takes {spell_bytes(least.peak_bytes)} on a device "
        f"that has {spell_bytes(machine.memory_bytes)}",
        details=[f"that plan is {least.choices}"],
        hint=f"try {', '.join(advice[:-1])} or {advice[-1]}",
    )
