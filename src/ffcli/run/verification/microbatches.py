"""Checking that a plan which runs its batch in microbatches still computes what its model does.

It does if a microbatch's outputs depend on its own samples alone. So the plan is run twice: on the whole batch,
and with every sample outside the first microbatch replaced. Only batch normalization may see the others.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import integer_shape
from ffcli.lazy import Array
from ffcli.ops.norm import BatchNorm
from ffcli.ops.source import Input
from ffcli.run.budget import elements
from ffcli.run.compare import Comparison, compare, tolerances, worst
from ffcli.run.whole import Evaluation, Run


def check_microbatches(plan: Graph, values: Mapping[str, Array], others: Mapping[str, Array]) -> Comparison | None:
    """The worst output of the first microbatch, or None if the batch runs at once. `others` has other inputs."""
    record = plan.plan or FrozenMap()
    choices = record.get("choices")
    replicas, size = (choices.get("data"), choices.get("microbatch")) if isinstance(choices, Mapping) else (0, 0)
    if not (isinstance(replicas, int) and isinstance(size, int) and replicas > 0 and size > 0):
        return None
    found = []
    for axes in _batch_axes(plan):
        batch = next(int(str(plan.tensors[name].shape[axis])) for name, axis in axes.items())
        if batch <= replicas * size or batch % replicas:
            return None
        first = np.arange(batch) % (batch // replicas) < size
        mixed = {}
        for name, axis in axes.items():
            ours = np.repeat(first, values[name].shape[axis] // batch).reshape(
                -1, *[1] * (values[name].ndim - 1 - axis)
            )
            mixed[name] = np.where(ours, values[name], others[name])
        freeze = _FrozenStatistics(spelt_out=bool(record.get("microbatch_statistics")))
        whole = Run(plan, values, adjust=freeze).outputs()
        part = Run(plan, ChainMap(mixed, cast("dict[str, Array]", values)), adjust=freeze).outputs()
        allowed = tolerances(plan)
        found.append(worst(_compare_samples(name, part[name], whole[name], first, allowed[name]) for name in whole))
    return min(found, key=lambda comparison: comparison.difference is not None, default=None)


def _batch_axes(plan: Graph) -> list[dict[str, int]]:
    """The batch's axis in each input that has it. A plan that does not record those has two likely readings."""
    shapes = {
        node.outputs[0].name: shape
        for node in plan.nodes
        if isinstance(node.op, Input)
        and (shape := integer_shape(node.op.shape))
        and plan.consumers[node.outputs[0].name]
    }
    workload = (plan.plan or FrozenMap()).get("workload")
    if isinstance(workload, Mapping) and isinstance(recorded := workload.get("batch_axes"), Mapping):
        axes = {name: axis for name, axis in recorded.items() if axis in range(len(shapes.get(name, ())))}
        return [axes] if axes else []
    largest = shapes[max(shapes, key=lambda name: elements(plan.tensors[name].type))] if shapes else ()
    return [
        {name: axis for name, shape in shapes.items() if shape[axis : axis + 1] == (batch,)}
        for axis, batch in enumerate(largest[:2])
    ]


class _FrozenStatistics:
    """Keeps batch normalization from carrying one sample's numbers to another.

    The operator itself is skipped. A plan that splits the batch has it `spelt_out`, with means over all but one
    axis, and each of those keeps the result that it had in the first run.
    """

    def __init__(self, spelt_out: bool) -> None:
        self._spelt_out = spelt_out
        self._means: dict[str, Sequence[Array]] = {}

    def __call__(self, step: Evaluation) -> Sequence[Array]:
        op = step.node.op
        if isinstance(op, BatchNorm) and op.statistics == "batch":
            return step.operands[:1]
        if self._spelt_out and op.name == "reduce_mean":
            axes, rank = vars(op)["axes"] or (), step.operands[0].ndim
            if len(axes) == rank - 1 and any(axis % rank == 0 for axis in axes):
                return self._means.setdefault(step.node.name, step.results)
        return step.results


def _compare_samples(name: str, found: Array, expected: Array, kept: Array, allowed: float) -> Comparison:
    """Compare the kept samples, along whichever axis has them. A single number is a loss, which is averaged."""
    if not isinstance(expected, np.ndarray) or expected.size <= 1:
        return Comparison(name, 0.0, allowed)
    readings = [compare(name, found, expected, allowed)]
    for axis, size in enumerate(expected.shape if found.shape == expected.shape else ()):
        if size % len(kept) == 0:
            rows = np.repeat(kept, size // len(kept))
            readings.append(compare(name, found.compress(rows, axis), expected.compress(rows, axis), allowed))
    return min(reversed(readings), key=lambda comparison: comparison.difference is not None)
