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
TIME_ERRORS = {
    ("megatron", "h100", False): MeasuredError(12, 4.1, 9.0),
    ("megatron", "h100", True): MeasuredError(5, 11.2, 35.4),
    ("megatron", "b200", False): MeasuredError(12, 7.7, 13.6),
    ("megatron", "b200", True): MeasuredError(5, 6.1, 11.1),
    ("pytorch", "a100", False): MeasuredError(2, 2.6, 3.2),
    ("pytorch", "h100", False): MeasuredError(4, 6.7, 10.9),
}
#: By stack: the worst error, and what it was taken on. No constant is fitted on memory.
MEMORY_ERRORS = {
    "megatron": "0.4% of 16 runs on one node of B200s",
    "pytorch": "0.1% of 10 traces of transformers' models on one device",
}


def describe_error(stack: str, machine: Machine, *, is_language_model: bool, has_experts: bool) -> str:
    """What is known of the error of a plan's figures, in a sentence or two."""
    if not is_language_model:
        return "No measured run checks them for this kind of model: all are of language models."
    kind = "mixtures of experts" if has_experts else "dense language models"
    is_as_measured = isinstance(machine.curves, str) and not machine.constants.model_dump(exclude_none=True)
    device = f"the {machine.curves}" if is_as_measured else "this machine"
    runs = f"{kind} under the {stack} stack on {device}"
    time = TIME_ERRORS.get((stack, str(machine.curves), has_experts)) if is_as_measured else None
    if time is None:
        sentence = f"No measured run checks the time of {runs}."
    else:
        sentence = f"On {time.runs} runs of {runs}, time was off by {time.mean}% on average and {time.worst}% at worst."
    return f"{sentence} Memory was within {MEMORY_ERRORS[stack]}."
