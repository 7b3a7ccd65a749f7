"""Curves: the few numbers for each device that say how much of its peak a kernel or a collective reaches.

`kernels.py` and `network.py` have the formulas. `curves.json` has the numbers for each measured device, and is
written by `python -m benchmarks.fit_kernels --write`. The defaults below are where a fit starts.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ffcli.costs.devices import PRESETS
from ffcli.ir.fields import Record

FITTED = Path(__file__).with_name("curves.json")

Delay = Annotated[float, Field(ge=0, le=1e3)]
Fraction = Annotated[float, Field(ge=1e-3, le=1)]
Extent = Annotated[float, Field(ge=0, le=1e12)]


class MatmulCurve(Record):
    #: The share of the peak that a very large product reaches.
    efficiency: Fraction = 0.75
    #: The share of the memory's bandwidth that a thin product reaches.
    memory_efficiency: Fraction = 0.75
    #: Starting and storing a tile takes as long as this much more of the inner dimension.
    tile_overhead: Extent = 100.0
    #: The last wave of tiles leaves idle what could have computed this many elements of the output.
    idle_outputs: Extent = 2e5


class AttentionCurve(Record):
    #: The share of the peak that long sequences reach, with heads of 128 features.
    efficiency: Fraction = 0.6
    #: Starting a block of queries takes as long as this many more keys.
    tile_overhead: Extent = 200.0
    #: The last wave of blocks leaves idle what could have computed this many queries of one head.
    idle_queries: Extent = 5e3
    #: A score's softmax takes as long as this many more features in its head.
    softmax_features: Extent = 64.0
    latency: Delay = 1e-5


class KernelCurves(Record):
    latency: Delay = 3e-6
    #: The share of the memory's bandwidth that an elementwise kernel reaches.
    memory_efficiency: Fraction = 0.8
    matmul: MatmulCurve = MatmulCurve.model_construct()
    matmul_8bit: MatmulCurve = MatmulCurve.model_construct()
    attention: AttentionCurve = AttentionCurve.model_construct()


class CollectiveCurves(Record):
    #: Seconds to start a collective, besides its links' latency.
    launch: Delay = 2e-6
    #: The share of a link's latency that each step of a ring after the first adds.
    step: Fraction = 0.2
    #: The shares of `intra_node` that a large ring reaches, of `inter_node`, and of `intra_node` in an all-to-all.
    efficiency: Fraction = 0.8
    inter_node_efficiency: Fraction = 0.9
    all_to_all_efficiency: Fraction = 0.75
    #: The share of `intra_node` that an all-reduce in the switch reaches (NVLink SHARP), where the switch can.
    switch_efficiency: Fraction | None = None
    #: A group of n devices opens fewer channels than a large one, and loses this share, over n, of its bandwidth.
    small_group_loss: Annotated[float, Field(ge=0, le=1)] = 0.3
    #: A transfer that would take this long at full bandwidth takes twice as long.
    ramp: Delay = 3e-6


class Curves(Record):
    """All that was measured of a device."""

    kernels: KernelCurves = KernelCurves.model_construct()
    collectives: CollectiveCurves = CollectiveCurves.model_construct()


@cache
def preset_curves(name: str) -> Curves:
    """A preset's curves: its own where it was measured, and else those of the devices that it borrows from."""
    device = PRESETS[name]
    kernels = KernelCurves.parse(_fitted()["kernels"][device.kernels_from])
    lender = PRESETS[device.kernels_from]
    scale = 1.0
    if device.best_matmul and lender.best_matmul:
        scale = (device.best_matmul / device.flops) / (lender.best_matmul / lender.flops)
    scaled = {}
    for field in ("matmul", "matmul_8bit", "attention"):
        curve = getattr(kernels, field)
        scaled[field] = curve.model_copy(update={"efficiency": min(curve.efficiency * scale, 1.0)})
    collectives = CollectiveCurves.parse(_fitted()["collectives"][device.collectives_from])
    return Curves(kernels=kernels.model_copy(update=scaled), collectives=collectives)


@cache
def _fitted() -> Any:
    return json.loads(FITTED.read_bytes())
