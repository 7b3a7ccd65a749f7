"""What each process does to verify a plan: one training step, which the first compares with the reference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ffcli.ir.piece import Region
from ffcli.lazy import Array
from ffcli.run.compare import RESIDUE, Comparison, compare, worst
from ffcli.run.pytorch.devices import join_group, local
from ffcli.run.pytorch.recorder import Recorder
from ffcli.run.pytorch.reference import Reference
from ffcli.run.pytorch.runner import Runner
from ffcli.run.pytorch.script import Value
from ffcli.run.pytorch.spread import Spread
from ffcli.run.pytorch.traffic import Call, compare_traffic
from ffcli.run.pytorch.verdict import TOLERANCE, TorchVerdict
from ffcli.run.values import SeededValues, generator


class _Found(NamedTuple):
    """One device's piece of an output in one microbatch, or of a gradient."""

    name: str
    microbatch: int
    region: Region
    array: Array


class _Report(NamedTuple):
    outputs: list[_Found]
    gradients: list[_Found]
    calls: list[Call]


def check(spread: Spread, seed: int) -> TorchVerdict | None:
    """Every process of the group calls this, and the first gets the verdict."""
    trial = _Trial(spread, seed)
    reports = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(trial.run(), reports)
    return reports and trial.judge(reports)  # type: ignore[arg-type, return-value]


def check_under_torchrun(spread: Spread, seed: int) -> TorchVerdict | None:
    join_group()
    try:
        return check(spread, seed)
    finally:
        dist.destroy_process_group()


class _Trial:
    """The loss is the outputs' dot product with seeded numbers, so that every element has its own gradient."""

    def __init__(self, spread: Spread, seed: int) -> None:
        self.spread, self.seed = spread, seed
        self.runner = Runner(spread, torch.float64)
        self.values = SeededValues(spread.program.graph, seed=seed)
        self.sources = self._drawn((*self.runner.inputs, *self.runner.constants))

    def run(self) -> _Report:
        runner, weights = self.runner, self.runner.weights
        parameters = {name: weights.parameter(name, self.values, self.seed) for name in weights.names}
        outputs: list[_Found] = []

        def objective(pieces: Sequence[torch.Tensor], index: int) -> torch.Tensor:
            loss = self._zero()
            for piece, value in zip(pieces, runner.script.outputs, strict=True):
                region = runner.stages[-1].region(value)
                outputs.append(_Found(value.name, index, region, piece.numpy(force=True).copy()))
                # The gradient of copies is partial sums, of which the first device takes the whole.
                seeded = tuple((axis, "sum" if role == "copy" else role) for axis, role in value.placement)
                loss = loss + _dot(piece, runner.devices.cut(self._cotangent(value, index), seeded))
            return loss

        # A pipeline's first step begins with a handshake, so it is the second whose collectives count.
        for _ in range(2 if self.spread.is_chain and self.spread.stage_count > 1 else 1):
            outputs.clear()
            for parameter in parameters.values():
                parameter.grad = None
            with Recorder(runner.devices) as recorder:
                runner.step(self.sources, parameters, objective)
        gradients = [
            _Found(name, 0, runner.devices.region(tuple(p.shape), "", weights.placement(name)), _gradient(p))
            for name, p in parameters.items()
            if p.requires_grad
        ]
        return _Report(outputs, gradients, recorder.calls)

    def judge(self, reports: Sequence[_Report]) -> TorchVerdict:
        outputs, gradients = self._reference()
        # A gradient that is zero on paper, as a key's bias has, is the residue of terms as large as the others.
        scale = max((np.abs(array[np.isfinite(array)]).max(initial=1) for array in gradients.values()), default=1)
        return TorchVerdict(
            self.spread.graph,
            self.seed,
            dist.get_backend(),
            _compared([report.outputs for report in reports], outputs, RESIDUE),
            _compared([report.gradients for report in reports], gradients, RESIDUE * scale)[::-1],
            tuple(compare_traffic(self.spread, [report.calls for report in reports])),
            tuple(name for (name, _), array in gradients.items() if array.size and not np.isfinite(array).any()),
        )

    def _reference(self) -> tuple[dict[tuple[str, int], Array], dict[tuple[str, int], Array]]:
        program, script = self.spread.program, self.runner.script
        weights = self._drawn(name for name in program.graph.tensors if name in program.weights)
        trained = {name: weight.requires_grad_() for name, weight in weights.items() if program.data[name].learns}
        reference = Reference(program, script.microbatches, self.runner.kernels, self.sources | weights)
        outputs, loss = {}, self._zero()
        for value in script.outputs:
            for index in range(script.microbatches.count):
                tensor = reference.tensor(value.name, value.axis, index)
                outputs[value.name, index] = tensor.numpy(force=True)
                loss = loss + _dot(tensor, self._cotangent(value, index))
        if loss.requires_grad:
            loss.backward()
        return outputs, {(name, 0): _gradient(weight) for name, weight in trained.items()}

    def _drawn(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name: self.runner.weights.whole(name, self.values[name]) for name in names}

    def _cotangent(self, value: Value, index: int) -> torch.Tensor:
        shape = self.runner.script.microbatches.shape(self.spread.program.data[value.name].shape, value.axis)
        numbers = generator(self.seed, f"gradient {index} {value.name}").standard_normal(shape)
        return self.runner.kernels.tensor(numbers, "float64")

    def _zero(self) -> torch.Tensor:
        return self.runner.kernels.tensor(0, "float64")


def _dot(output: torch.Tensor, cotangent: torch.Tensor) -> torch.Tensor | int:
    return (output * cotangent).sum() if output.requires_grad else 0


def _gradient(parameter: torch.Tensor) -> Array:
    gradient = torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)
    return gradient.numpy(force=True)


def _compared(
    by_rank: Sequence[Sequence[_Found]], expected: Mapping[tuple[str, int], Array], slack: float
) -> tuple[Comparison, ...]:
    """For each tensor, the comparison of its worst piece. Every copy of a piece is compared."""
    comparisons: dict[str, list[Comparison]] = {name: [] for name, _ in expected}
    for rank, pieces in enumerate(by_rank):
        for name, index, region, array in pieces:
            found = compare(name, array, expected[name, index][region.box], TOLERANCE, slack)
            where = found.difference and f"in the piece of process {rank}, {found.difference}"
            comparisons[name].append(found._replace(difference=where))
    return tuple(worst(found) for found in comparisons.values() if found)
