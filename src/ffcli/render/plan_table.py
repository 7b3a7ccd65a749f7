"""A plan explained on the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from ffcli.costs.accuracy import describe_error
from ffcli.costs.machine import read_machine
from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph
from ffcli.ops.attention import Attending
from ffcli.parallel.routes import is_padded_weight
from ffcli.render.terminal import Columns, Facts, paragraph
from ffcli.search.adaptation import REPEATED
from ffcli.search.candidates import Candidate
from ffcli.step.choices import Choices
from ffcli.step.mesh import TENSOR
from ffcli.step.workload import Workload
from ffcli.units import spell_bytes, spell_seconds

_BAR = 24


def plan_table(graph: Graph, runners_up: Sequence[Candidate] = (), rewrites: Sequence[str] = ()) -> RenderableType:
    """The layout, where time and memory go, the other plans that were considered, and how far to trust it all."""
    plan = thaw(graph.plan)
    machine = plan["machine"]
    facts = [
        ("model", f"{graph.name}, batch {plan['workload']['batch']:,}"),
        ("machine", f"{machine['devices']:,} x {machine['name']}, {machine['devices_per_node']} to a node"),
        ("workload", f"{Workload.parse(plan['workload'])}, {_loss(plan)}"),
        ("layout", str(Choices(**plan["choices"]))),
        ("layers", _layers(graph)),
        *(("note", note) for note in _notes(graph, plan)),
        ("rewrites", ", ".join(rewrites)),
        ("step", f"{spell_seconds(plan['step_seconds'])} (estimate); {_throughput(plan['throughput'])}"),
        ("memory", _memory(plan)),
        ("peak", _moment(plan)),
    ]
    columns = ("compared with", "step", "vs plan", "memory", "layout")
    return Group(
        Facts(facts),
        "",
        _shares("time", {name: (seconds, spell_seconds(seconds)) for name, seconds in plan["time"].items()}),
        "",
        _shares("live at the peak", {name: (size, spell_bytes(size)) for name, size in plan["memory"].items()}),
        "",
        Columns(columns, list(_rivals(plan, runners_up)), right=columns[1:4]),
        "",
        paragraph(f"These are estimates. {_error(graph, plan)}", "dim"),
    )


def _loss(plan: Mapping[str, Any]) -> str:
    if plan["logits"] is None:
        return "no loss"
    name = "chunked cross-entropy" if plan["workload"]["loss"] == "chunked" else "cross-entropy"
    return f"{name} on a sliced vocabulary" if plan["choices"]["loss_parallel"] else name


def _memory(plan: Mapping[str, Any]) -> str:
    peak, reserve = spell_bytes(plan["peak_bytes"]), spell_bytes(plan["reserve_bytes"])
    text = f"{peak} (estimate) and {reserve} in reserve, of {spell_bytes(plan['machine']['memory_bytes'])}"
    return text if plan["fits"] else f"{text}: it does not fit"


def _moment(plan: Mapping[str, Any]) -> str:
    stage, phase, node = (plan["peak"][key] for key in ("stage", "phase", "node"))
    when = "in the optimizer's update" if phase == "update" else f"in the {phase} pass of {node or 'the loss'}"
    return f"{when}, in stage {stage}" if len(plan["stages"]) > 1 else when


def _error(graph: Graph, plan: Mapping[str, Any]) -> str:
    operators = {node.op.name for node in graph.nodes}
    is_language_model = "embedding" in operators and any(isinstance(node.op, Attending) for node in graph.nodes)
    machine, stack = read_machine(plan["machine"]), plan["workload"]["stack"]
    return describe_error(stack, machine, is_language_model=is_language_model, has_experts="experts" in operators)


def _notes(graph: Graph, plan: Mapping[str, Any]) -> Iterator[str]:
    degree = plan["choices"]["tensor"]
    if degree > 1 and not _slices_along_the_tensor_axis(graph):
        yield f"nothing is split along the tensor axis, so its {degree:,} devices repeat the same work"
    padded = next((node for node in graph.nodes if is_padded_weight(graph, node)), None)
    if padded:
        rows = graph.tensors[padded.inputs[0]].shape[0]
        yield f"the vocabulary is padded from {rows:,} to {padded.outputs[0].shape[0]:,}"
    repeated = next((node for node in graph.nodes if node.name.endswith(REPEATED) and node.inputs), None)
    if repeated:
        heads = graph.tensors[repeated.inputs[0]].shape[-3]
        yield f"the {heads} key heads are copied to make {repeated.outputs[0].shape[-3]}"
    if plan["microbatch_statistics"]:
        yield "batch norms see one microbatch's statistics at a time, not the whole batch's"
    if plan["cannot_launch"]:
        yield f"the {plan['workload']['stack']} stack cannot launch this plan: {plan['cannot_launch']}"


def _slices_along_the_tensor_axis(graph: Graph) -> bool:
    layouts = {tensor.type.layout for tensor in graph.tensors.values()}
    return any(axis.startswith(TENSOR.name) for layout in layouts for axes in layout.shard for axis in axes)


def _throughput(rates: Mapping[str, Any]) -> str:
    unit = "tokens" if rates["tokens_per_second"] else "samples"
    rate = rates[f"{unit}_per_second"]
    return f"{rate:,.{0 if rate >= 100 else 2}f} {unit}/s; MFU {rates['mfu']:.1%}"


def _layers(graph: Graph) -> str:
    """How the tensor axis divides the layers that have a weight matrix."""
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        axis = next(
            (axis for axis in node.mapping if any(name.startswith(TENSOR.name) for name in axis.mesh_axes)), None
        )
        if axis and node.op.family == "matrix" and node.op.name != "experts":
            by_weight = len(axis.inputs) > 1 and isinstance(axis.inputs[1], int)
            sliced = "row-parallel" if axis.outputs[0] == "sum" else "column-parallel"
            counts[sliced if by_weight else "data-parallel" if axis.outputs[0] == 0 else "replicated"] += 1
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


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
        name = "cannot launch" if other.refusal else "runner-up"
        yield row(name, other.seconds, other.peak_bytes, other.fits, other.choices)
