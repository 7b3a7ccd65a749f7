"""Pricing one whole step."""

from __future__ import annotations

from collections.abc import Sequence

from ffcli.costs.blocks import price_block
from ffcli.costs.hardware import Hardware
from ffcli.costs.schedule import Schedule
from ffcli.costs.state import StateCost, price_state
from ffcli.step.choices import Choices
from ffcli.step.parameters import Parameter
from ffcli.step.segments import Pipeline
from ffcli.step.step import Step


def price_step(step: Step, hardware: Hardware) -> Schedule:
    """A step on a machine. The result gives its time and its peak memory."""
    blocks, states, parameters = [], [], []
    for block in step.examples:
        blocks.append(price_block(block, hardware, step.mesh))
        states.append(
            price_state(block.parameters, step.workload, step.choices, hardware)
        )
        parameters.append(block.parameters)
    tied = price_tied_weights(step.pipeline, parameters, step.choices, hardware)
    return Schedule(step.pipeline, blocks, states, tied, step.choices, hardware)


def price_tied_weights(
    pipeline: Pipeline, parameters: Sequence[Sequence[Parameter]], choices: Choices, hardware: Hardware
) -> dict[tuple[int, int], StateCost]:
    """The cost of one copy of each weight that several hosts hold. `parameters` has those of each kind of segment."""
    workload, costs = pipeline.partition.model.workload, {}
    for host, _ in pipeline.distinct_hosts if pipeline.tied_weights else ():
        for kind, place, _ in pipeline.hosts[host].tied:
            copy = parameters[kind][place]._replace(is_owned=True)
            costs[kind, place] = price_state([copy], workload, choices, hardware)
    return costs
