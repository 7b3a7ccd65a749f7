"""Turning a strategy into a candidate: adapting the model to its degrees, and pricing its step."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.search.adaptation import Adaptation, Adapter
from ffcli.search.pricing import Pricer
from ffcli.search.trainers import refusal
from ffcli.step.choices import Choices, Pins
from ffcli.step.model import Model

#: Steps that differ by less than this factor are a tie, since the estimates cannot tell them apart.
NEAR_TIE = 1.02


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


def best_of_each_mesh(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The fastest candidate on each mesh, fastest first."""
    best: dict[tuple[object, ...], Candidate] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.seconds):
        best.setdefault(candidate.mesh, candidate)
    return list(best.values())


class Evaluator:
    """Prices strategies for one model on one machine. It has a `Pricer` for each form that the model is adapted to."""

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

    def copies_heads(self, tensor: int) -> bool:
        """Whether a tensor degree passes the number of key heads."""
        return self._adaptation(tensor, tensor).key_heads > 1

    def as_laid_out(self, choices: Choices, pins: Pins) -> Choices | None:
        """The choices, corrected to what the layout search made of them.

        For example, `loss_parallel` becomes false where the head could not be sliced. None if a correction would break
        a pin, or if the layout is only data parallelism under another name.
        """
        if choices.tensor == 1:
            return choices._replace(loss_parallel=False)
        pricer = self.pricer(choices)
        if choices.mixed and not pins.mixed and pricer.splits_only_the_batch(choices):
            return None
        if choices.loss_parallel and not pricer.slices_logits(choices):
            return None if pins.loss_parallel else choices._replace(loss_parallel=False)
        return choices

    def price(self, choices: Choices, most_seconds: float, most_bytes: float) -> Candidate | None:
        """One strategy, or None if the model cannot be cut into its stages or it is sure to pass one of the limits."""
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
