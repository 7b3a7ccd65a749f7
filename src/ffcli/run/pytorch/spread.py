"""How a graph is spread over its mesh, in the terms that DTensor has for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ffcli.builder.binding import require_bound
from ffcli.ir.graph import Graph, mesh_size
from ffcli.parallel.collectives import Placement, ordered
from ffcli.plan.choices import Choices
from ffcli.plan.materialize import read_layouts
from ffcli.plan.pricing import Plan

PIPELINE, DATA = "pipeline", "data"


class Spread:
    """A plan's program, layouts and stages. A graph with no plan is one stage and one microbatch."""

    def __init__(self, graph: Graph) -> None:
        require_bound(graph, "PyTorch")
        self.graph, self.devices = graph, mesh_size(graph.mesh)
        self.is_plan = graph.plan is not None
        plan = Plan(graph) if self.is_plan else None  # not kept, as its caches cannot be sent to other processes
        self.program, self.layouts, stages = (plan.program, plan.layouts, plan.stages) if plan else read_layouts(graph)
        self.choices = plan.choices if plan else Choices()
        self.stages = stages if self.choices.pipeline > 1 else [0] * len(stages)
        self.microbatches = plan.setting.microbatches if plan else 1
        #: The axes that tensors are spread over, with their sizes.
        self.sizes = {name: size for name, size in graph.mesh if size > 1 and not (plan and name == PIPELINE)}
        hosts, used = self.choices.pipeline, max(self.stages) + 1
        self.is_chain = hosts == 1 or not self.choices.branches
        #: In a chain every place along the pipeline axis runs as many stages, so the last may only hand tensors on.
        self.stage_count = math.ceil(used / hosts) * hosts if self.is_chain else max(used, hosts)

    def host(self, stage: int) -> int:
        """The place along the pipeline axis that runs a stage."""
        return stage % self.choices.pipeline

    def filled(self, placement: Placement) -> Placement:
        """A role on every axis. DTensor has none for a tensor on an axis's first device alone, so that is copies."""
        roles = {axis: role for axis, role in placement if axis in self.sizes}
        return ordered([*roles.items(), *((axis, "copy") for axis in self.sizes if axis not in roles)])

    def made(self, name: str) -> Placement:
        """How a tensor is made or a weight is stored. Every device has the whole of any other source."""
        return self.filled(self.layouts.made.get(name, ()))


def dtensor_placements(placement: Placement, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """For each mesh axis, the name of a class in `torch.distributed.tensor.placement_types` and its arguments.

    DTensor slices a dimension in the mesh's order. An axis that slices inside a later one is a strided shard.
    """
    roles, order = dict(placement), list(sizes)
    found: list[dict[str, Any]] = []
    for index, axis in enumerate(order):
        role = roles.get(axis, "copy")
        if not isinstance(role, int):
            found.append({"type": "Partial" if role == "sum" else "Replicate"})
            continue
        outer = placement[: placement.index((axis, role))]
        factor = math.prod(sizes[other] for other, same in outer if same == role and other in order[index:])
        strided = {"type": "_StridedShard", "dim": role, "split_factor": factor}
        found.append(strided if factor > 1 else {"type": "Shard", "dim": role})
    return found
