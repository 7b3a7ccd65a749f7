"""The `plan` key of a plan: everything that follows from its step and its machine."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ffcli.costs.hardware import Hardware
from ffcli.costs.schedule import Peak
from ffcli.costs.step import price_step
from ffcli.errors import Error
from ffcli.ir.dtype import is_integer
from ffcli.ops.attention import Attending, Attention
from ffcli.ops.source import Input
from ffcli.search.candidates import Candidate
from ffcli.search.trainers import refusal
from ffcli.step.model import Model, NodeKind
from ffcli.step.step import Step


def plan_record(step: Step, hardware: Hardware, baselines: Mapping[str, Candidate | None]) -> dict[str, Any]:
    """The record, as JSON holds it. docs/planner.md describes each key."""
    model, choices = step.model, step.choices
    schedule = price_step(step, hardware)
    time, peak = schedule.time(), schedule.peak()
    workload = step.workload.model_dump(mode="json") | {
        "batch": model.batch.size,
        "batch_axes": dict(model.batch.inputs),
    }
    group = choices.stage_devices
    record = {
        "machine": hardware.machine.model_dump(mode="json"),
        "workload": workload,
        "choices": choices._asdict(),
        **_figures(sum(time), round(peak.bytes), hardware),
        "headroom": hardware.headroom,
        "time": {name: _rounded(seconds) for name, seconds in time._asdict().items()},
        "memory": {name: round(size) for name, size in peak.memory._asdict().items()},
        "peak": {"stage": peak.stage, "phase": peak.phase, "node": _node_at(peak, step)},
        "throughput": _throughput(model, sum(time), hardware),
        "logits": next((name for name, result in model.results.items() if result == model.logits), None),
        "microbatch_statistics": model.has_batch_norm and step.microbatches > 1,
        "cannot_launch": refusal(model, choices),
        "stages": [
            {"stage": stage, "first_device": stage % choices.pipeline * group, "devices": group}
            for stage in range(step.pipeline.stage_count)
        ],
        "baselines": {},
    }
    for name, found in baselines.items():
        figures = found and _figures(found.seconds, found.peak_bytes, hardware) | {"choices": found.choices._asdict()}
        record["baselines"][name] = figures
    return record


def _figures(seconds: float, peak_bytes: int, hardware: Hardware) -> dict[str, Any]:
    return {
        "step_seconds": _rounded(seconds),
        "peak_bytes": peak_bytes,
        "reserve_bytes": hardware.reserve(peak_bytes),
        "fits": hardware.fits(peak_bytes),
    }


def _node_at(peak: Peak, step: Step) -> str | None:
    """The name of the node that runs at the peak, which knows only its twin in the first segment of its kind."""
    if peak.node is None:
        return None
    number = step.pipeline.stage_of.index(peak.stage) + peak.segment
    return step.pipeline.partition.counterparts(number)[peak.node]


def _useful_macs(kind: NodeKind) -> float:
    """By convention a query is counted with every key, causal or not. Under a sliding window, that is the window's."""
    if isinstance(kind.op, Attention) and kind.op.causal and kind.op.window:
        return kind.macs * min(1.0, kind.op.window / kind.operands[1].shape[-2])
    return kind.macs


def _throughput(model: Model, seconds: float, hardware: Hardware) -> dict[str, float | None]:
    """MFU counts the products of the forward and the backward pass, and no recomputation."""
    if not seconds:
        raise Error("a step takes no time on this machine: the model moves no data, and kernel_latency is 0")
    machine = hardware.machine
    flops = 2 * sum(_useful_macs(kind) * (1 + kind.backward_products) for kind in model.kinds)
    tokens = None
    if any(isinstance(kind.op, Attending) for kind in model.distinct_kinds):
        for node in model.graph.nodes:
            if isinstance(node.op, Input) and is_integer(node.op.dtype) and len(node.op.shape or ()) == 2:
                tokens = math.prod(model.info[node.outputs[0].name].shape)
                break
    return {
        "samples_per_second": _rounded(model.batch.size / seconds),
        "tokens_per_second": _rounded(tokens / seconds) if tokens else None,
        "mfu": _rounded(flops / (seconds * machine.devices * machine.flops)),
    }


def _rounded(value: float) -> float:
    """More digits than these would differ between processors."""
    return float(f"{value:.8g}")
