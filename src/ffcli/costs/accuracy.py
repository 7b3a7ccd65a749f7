"""How far the estimates were from measured runs. `python -m benchmarks.fit_stacks` gives these figures."""

from __future__ import annotations

from typing import NamedTuple

from ffcli.costs.machine import Machine


class MeasuredError(NamedTuple):
    """The absolute error on some runs, in percent."""

    runs: int
    mean: float
    worst: float


#: By stack, device, and whether the model is a mixture of experts. Each run was left out of the fit that priced it.
TIME_ERRORS: dict[tuple[str, str, bool], MeasuredError] = {}
#: By stack. No constant is fitted on memory.
MEMORY_ERRORS = {"megatron": MeasuredError(16, 0, 0), "pytorch": MeasuredError(10, 0, 0)}


def describe_error(stack: str, machine: Machine, *, is_language_model: bool, has_experts: bool) -> str:
    """What is known of the error of a plan's figures, in a sentence or two."""
    if not is_language_model:
        return "No measured run checks them for this kind of model: all are of language models."
    kind = "mixtures of experts" if has_experts else "dense language models"
    device = machine.curves if isinstance(machine.curves, str) else None
    is_as_measured = not machine.constants.model_dump(exclude_none=True)
    time = TIME_ERRORS.get((stack, device or "", has_experts)) if is_as_measured else None
    if time is None:
        on = f"the {device}" if device and is_as_measured else "this machine"
        sentence = f"No measured run checks the time of {kind} under the {stack} stack on {on}."
    else:
        sentence = f"On {_runs(time)} of {kind} under the {stack} stack on the {device}, time was off by {_by(time)}."
    memory = MEMORY_ERRORS[stack]
    return f"{sentence} On {_runs(memory)} under this stack, memory was off by {_by(memory)}."


def _runs(error: MeasuredError) -> str:
    return f"{error.runs} runs" if error.runs > 1 else "one run"


def _by(error: MeasuredError) -> str:
    if error.runs == 1:
        return f"{error.mean:g}%"
    return f"{error.mean:g}% on average and {error.worst:g}% at worst"
