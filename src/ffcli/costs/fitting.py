"""Fitting a device's curves to timings, for the presets and for `ffcli calibrate` alike.

The fit is least squares on the logarithm of the time, by Gauss-Newton steps on the logarithms of the curves' numbers.
Two things keep it steady. Rows that are far off count for less (the soft L1 loss), since a library now and then picks
a poor kernel. And a weak pull towards the starting values settles what the timings leave open, such as the effect of
the head size when all heads are alike.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ffcli.costs.curves import Curves
from ffcli.costs.kernels import Kernels
from ffcli.costs.machine import Machine
from ffcli.costs.network import Network
from ffcli.ir.fields import Record

T = TypeVar("T")
R = TypeVar("R", bound=Record)

#: The relative error beyond which a row counts for less.
_USUAL_ERROR = 0.05
#: Moving a number by a factor of e from its start costs as much as this relative error in one row.
_PULL = 0.05
_STEPS = 30
_SETTLED = 1e-3
_FOLDS = 4


class MatmulTiming(NamedTuple):
    dtype: str
    rows: int
    columns: int
    inner: int
    seconds: float
    #: Whether the time includes casting the left operand from 16 bits to 8.
    casts: bool = False

    def estimate(self, kernels: Kernels) -> float:
        cast = kernels.memory(3 * self.rows * self.inner) if self.casts else 0.0
        return cast + kernels.matmul(self.rows, self.columns, self.inner, self.dtype)


class AttentionTiming(NamedTuple):
    """The forward pass of causal self-attention in 16 bits."""

    batch: int
    heads: int
    length: int
    head_size: int
    seconds: float

    @property
    def flops(self) -> float:
        return 4 * self.batch * self.heads * self.length * self.length / 2 * self.head_size

    def estimate(self, kernels: Kernels) -> float:
        sizes = (self.batch, self.heads, self.length, self.length / 2, self.head_size)
        return kernels.attention(self.flops, *sizes, "bfloat16")


class MemoryTiming(NamedTuple):
    bytes: int
    seconds: float

    def estimate(self, kernels: Kernels) -> float:
        return kernels.memory(self.bytes)


class CollectiveTiming(NamedTuple):
    kind: str
    devices: int
    bytes: int
    seconds: float


KernelTiming = MatmulTiming | AttentionTiming | MemoryTiming


def kernel_errors(machine: Machine, timings: Sequence[KernelTiming]) -> list[float]:
    """Each estimate over its measurement, less one."""
    kernels = Kernels(machine)
    return [timing.estimate(kernels) / timing.seconds - 1 for timing in timings]


def collective_errors(machine: Machine, timings: Sequence[CollectiveTiming]) -> list[float]:
    """Each estimate over its measurement, less one. A timing's group is a whole machine of that size."""
    networks = {}
    for devices in {timing.devices for timing in timings}:
        networks[devices] = Network(machine.model_copy(update={"devices": devices}))
    return [networks[t.devices].seconds(t.kind, t.bytes, t.devices) / t.seconds - 1 for t in timings]


def fit_kernels(machine: Machine, timings: Sequence[KernelTiming]) -> Machine:
    """The machine with the kernel curves that fit `timings` best, starting from those that it has."""
    # Only timings of elementwise kernels say what those reach.
    fixed = () if any(isinstance(timing, MemoryTiming) for timing in timings) else ("memory_efficiency",)
    fitted = _fit(machine, "kernels", lambda candidate: kernel_errors(candidate, timings), fixed)
    if any(isinstance(timing, MatmulTiming) and timing.dtype == "float8" for timing in timings):
        return fitted
    kernels = fitted.resolved_curves.kernels
    return _with_curves(fitted, kernels=kernels.model_copy(update={"matmul_8bit": kernels.matmul}))


def fit_collectives(machine: Machine, timings: Sequence[CollectiveTiming]) -> Machine:
    """The machine with the collective curves that fit `timings` best, starting from those that it has."""
    return _fit(machine, "collectives", lambda candidate: collective_errors(candidate, timings))


def held_out_errors(
    machine: Machine,
    timings: Sequence[T],
    fit: Callable[[Machine, Sequence[T]], Machine],
    errors: Callable[[Machine, Sequence[T]], list[float]],
) -> list[tuple[T, float]]:
    """Cross-validation: each timing, with its error under curves that were fitted on the other three quarters."""
    shuffled = random.Random(0).sample(timings, len(timings))
    found: list[tuple[T, float]] = []
    for fold in range(_FOLDS):
        left_out = shuffled[fold::_FOLDS]
        fitted = fit(machine, [timing for index, timing in enumerate(shuffled) if index % _FOLDS != fold])
        found += zip(left_out, errors(fitted, left_out), strict=True)
    return found


def _with_curves(machine: Machine, **parts: Record) -> Machine:
    curves: Curves = machine.resolved_curves.model_copy(update=parts)
    return machine.model_copy(update={"curves": curves})


def _fit(machine: Machine, part: str, errors: Callable[[Machine], list[float]], fixed: Sequence[str] = ()) -> Machine:
    record = getattr(machine.resolved_curves, part)
    names, values = zip(*_numbers(record), strict=True)
    start = np.log(np.maximum(values, 1e-9))
    free = np.array([name not in fixed for name in names])
    shares = [name.endswith(("efficiency", "step", "loss")) for name in names]
    lowest, highest = np.where(shares, np.log(1e-3), start - 12), np.where(shares, 0, start + 12)

    def machine_at(point: Any, digits: int = 17) -> Machine:
        numbers = [float(f"{number:.{digits}g}") for number in np.exp(point)]
        return _with_curves(machine, **{part: _with_numbers(record, numbers)})

    def residuals(point: Any) -> Any:
        return np.log1p(errors(machine_at(point)))

    def loss(point: Any) -> float:
        misfit = 2 * _USUAL_ERROR * np.hypot(_USUAL_ERROR, residuals(point)).sum()
        return float(misfit + ((_PULL * (point - start)) ** 2).sum())

    point, identity = start, np.eye(len(start))
    for _ in range(_STEPS):
        here = residuals(point)
        slopes = np.stack([(residuals(point + 1e-5 * unit) - here) / 1e-5 for unit in identity], axis=1)
        weights = (1 + (here / _USUAL_ERROR) ** 2) ** -0.25
        system = np.vstack([slopes * weights[:, None], _PULL * identity])
        target = np.concatenate([-here * weights, _PULL * (start - point)])
        # A number that presses against its bound stays there, and the others make up for it.
        moving = free & ~((point >= highest) & (system.T @ target > 0))
        step = np.linalg.lstsq(system * moving, target)[0]
        # The slopes hold only nearby, so a step is halved until it helps.
        step, before = np.clip(step, -0.7, 0.7), loss(point)
        while np.abs(step).max() > _SETTLED and loss(np.clip(point + step, lowest, highest)) >= before:
            step /= 2
        if np.abs(step).max() <= _SETTLED:
            break
        point = np.clip(point + step, lowest, highest)
    return machine_at(point, digits=3)


def _numbers(record: Record) -> list[tuple[str, float]]:
    """The numbers of a record and of those in it, in order, with their fields' paths."""
    found = []
    for name, value in vars(record).items():
        if isinstance(value, Record):
            found += [(f"{name}.{inner}", number) for inner, number in _numbers(value)]
        elif value is not None:
            found.append((name, value))
    return found


def _with_numbers(record: R, numbers: list[float]) -> R:
    """The inverse of `_numbers`. It takes what it uses from the front of the list."""
    changed: dict[str, object] = {}
    for name, value in vars(record).items():
        if isinstance(value, Record):
            changed[name] = _with_numbers(value, numbers)
        elif value is not None:
            changed[name] = numbers.pop(0)
    return record.model_copy(update=changed)
