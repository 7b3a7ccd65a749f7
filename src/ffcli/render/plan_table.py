"""A plan explained on the terminal, and the table of machines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph
from ffcli.plan.candidates import Candidate
from ffcli.plan.choices import Choices
from ffcli.plan.machine import MEASURED_ERROR, PRESETS
from ffcli.render.terminal import Columns, Facts, paragraph
from ffcli.units import spell_bytes, spell_seconds

_BAR = 24


def plan_table(graph: Graph, runners_up: Sequence[Candidate] = (), rewrites: Sequence[str] = ()) -> RenderableType:
    plan = thaw(graph.plan)
    machine = plan["machine"]
    memory = f"{spell_bytes(plan['peak_bytes'])} of {spell_bytes(machine['memory_bytes'])} on the fullest device"
    facts = {
        "model": f"{graph.name}, batch {plan['workload']['batch']:,}",
        "machine": f"{machine['devices']:,} x {machine['name']}, {machine['devices_per_node']} to a node",
        "layout": str(Choices(**plan["choices"])),
        "layers": _layers(graph),
        "note": _repetition(graph),
        "rewrites": ", ".join(rewrites),
        "step": f"{spell_seconds(plan['step_seconds'])} (estimate); {_throughput(plan['throughput'])}",
        "memory": f"{memory} (estimate)" + ("" if plan["fits"] else ": it does not fit"),
    }
    columns = ("compared with", "step", "vs plan", "memory", "layout")
    return Group(
        Facts(list(facts.items())),
        "",
        _shares("time", {name: (seconds, spell_seconds(seconds)) for name, seconds in plan["time"].items()}),
        "",
        _shares("memory", {name: (size, spell_bytes(size)) for name, size in plan["memory"].items()}),
        "",
        Columns(columns, list(_rivals(plan, runners_up)), right=columns[1:4]),
        "",
        paragraph(f"These are estimates. {MEASURED_ERROR}", "dim"),
    )


def machines_table() -> RenderableType:
    columns = ("preset", "device", "TFLOP/s", "memory", "memory GB/s", "in node GB/s", "between GB/s", "constants of")
    rows = [
        (
            name,
            p.device,
            f"{p.flops / 1e12:,.0f}",
            spell_bytes(p.memory_bytes),
            *(f"{rate / 1e9:,.0f}" for rate in p[3:6]),
            p.fitted_on,
        )
        for name, p in PRESETS.items()
    ]
    notes = "Peak figures, with eight devices to a node; bandwidths are per device, each way. Write h100:64 for 64."
    sources = Facts([(name, preset.source) for name, preset in PRESETS.items()])
    return Group(Columns(columns, rows, right=columns[2:7]), "", paragraph(notes, "dim"), "", sources)


def _throughput(rates: Mapping[str, Any]) -> str:
    unit = "tokens" if rates["tokens_per_second"] else "samples"
    rate = rates[f"{unit}_per_second"]
    return f"{rate:,.{0 if rate >= 100 else 2}f} {unit}/s; MFU {rates['mfu']:.1%}"


def _layers(graph: Graph) -> str:
    """How the tensor axis divides the layers that have a weight matrix."""
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        axis = next((axis for axis in node.mapping if "tensor" in axis.mesh_axes), None)
        if axis and node.op.family == "matrix":
            by_weight = len(axis.inputs) > 1 and isinstance(axis.inputs[1], int)
            sliced = "row-parallel" if axis.outputs[0] == "sum" else "column-parallel"
            counts[sliced if by_weight else "replicated" if axis.outputs[0] == "copy" else "data-parallel"] += 1
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


def _repetition(graph: Graph) -> str:
    """Says so if the tensor axis only holds copies, as it does where the model is too small or does not divide."""
    degree = dict(graph.mesh).get("tensor", 1)
    roles = (tensor.type.parallel.role_on("tensor") for tensor in graph.tensors.values() if tensor.type.parallel)
    if degree == 1 or any(isinstance(role, int) for role in roles):
        return ""
    return f"nothing is split along the tensor axis, so its {degree:,} devices repeat the same work"


def _shares(heading: str, parts: Mapping[str, tuple[float, str]]) -> Columns:
    total = sum(amount for amount, _ in parts.values())
    rows = [
        (
            f"{name.replace('_', ' '):22}",
            f"{text:>10}",
            f"{amount / total:.1%}",
            "\u2588" * round(_BAR * amount / total),
        )
        for name, (amount, text) in parts.items()
        if amount
    ]
    return Columns((heading, "estimate", "share", ""), rows, right=("estimate", "share"), styles=("", "", "", "cyan"))


def _rivals(plan: Mapping[str, Any], runners_up: Sequence[Candidate]) -> Iterator[tuple[str, ...]]:
    def row(name: str, seconds: float, peak_bytes: int, fits: bool, choices: Choices) -> tuple[str, ...]:
        ratio = f"{seconds / plan['step_seconds']:.2f} x" if fits else "too large"
        return name, spell_seconds(seconds), ratio, spell_bytes(peak_bytes), str(choices)

    for key, name in (("data_parallel", "data parallel"), ("megatron", "Megatron")):
        if found := plan["baselines"][key]:
            yield row(name, found["step_seconds"], found["peak_bytes"], found["fits"], Choices(**found["choices"]))
        else:
            cause = "there is one device" if plan["machine"]["devices"] == 1 else "the sizes do not divide"
            yield name, "", "", "", f"cannot be applied: {cause}"
    for other in runners_up:
        yield row("runner-up", other.seconds, other.peak_bytes, other.fits, other.choices)
