"""Pricing one whole step."""

from __future__ import annotations

from collections.abc import Sequence

from ffcli.costs.hardware import Hardware
from ffcli.costs.schedule import Schedule
from ffcli.costs.segments import price_segment
from ffcli.costs.state import StateCost, price_state
from ffcli.step.choices import Choices
from ffcli.step.parameters import Parameter
from ffcli.step.segments import Pipeline
from ffcli.step.step import Step


def price_step(step: Step, hardware: Hardware) -> Schedule:
    """A step on a machine. The result gives its time and its peak memory."""
    segments, states, parameters = [], [], []
    for lowered in step.examples:
        segments.append(price_segment(lowered, hardware, step.mesh))
        states.append(price_state(lowered.parameters, step.workload, step.choices, hardware))
        parameters.append(lowered.parameters)
    tied = price_tied_weights(step.pipeline, parameters, step.choices, hardware)
    return Schedule(step.pipeline, segments, states, tied, step.choices, hardware)


def price_tied_weights(
    pipeline: Pipeline, parameters: Sequence[Sequence[Parameter]], choices: Choices, hardware: Hardware
) -> dict[tuple[int, int], StateCost]:
    """The cost of one copy of each weight that several ranks hold. `parameters` has those of each kind of segment."""
    workload, costs = pipeline.partition.model.workload, {}
    for rank, _ in pipeline.distinct_ranks if pipeline.tied_weights else ():
        for kind, index, _ in pipeline.ranks[rank].tied:
            copy = parameters[kind][index]._replace(is_owned=True)
            costs[kind, index] = price_state([copy], workload, choices, hardware)
    return costs
