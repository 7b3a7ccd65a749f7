"""The cost model's error on one GPU, over the built-ins: `python -m benchmarks.gpu_error h100`.

Each distinct operator is timed alone, forward and backward in bfloat16, and then each model's whole forward and
backward pass through `PlanModule`. It needs PyTorch with CUDA, and SciPy. `--operators` lists every timing.
"""

import argparse
import math
import time
import warnings
from collections import Counter
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch
from scipy.optimize import least_squares

import ffcli
from ffcli.ir.piece import Piece, Region
from ffcli.ops.indexing import Lookup
from ffcli.ops.unary import Dropout
from ffcli.plan.entries import Compute, Setting
from ffcli.plan.machine import Constants
from ffcli.plan.pricing import Plan
from ffcli.run.uses import Kind, uses

#: Each built-in's settings and sizes, with a batch that people would give one GPU.
MODELS = {
    "llama": ({"num_hidden_layers": 8}, {"batch": 2, "seq": 4096}),
    "gpt2": ({}, {"batch": 16, "seq": 1024}),
    "vit": ({}, {"batch": 128}),
    "bert": ({}, {}),
    "transformer": ({}, {}),
    "resnet50": ({}, {"batch": 256}),
    "inception_v3": ({"batch_size": 128}, {}),
    "candle_uno": ({"batch_size": 4096}, {}),
    "dlrm": ({"batch_size": 4096}, {}),
}
FITTED = {"matmul_efficiency": 0.7, "attention_efficiency": 0.4, "memory_efficiency": 0.8}
KINDS = {"linear": "linear", "conv": "convolution", "embedding": "embedding"}
REPEATS = 7


class Timing(NamedTuple):
    """One kind of node in one model: how many there are, and the seconds that one took."""

    plan: Plan
    entry: Compute
    nodes: int
    seconds: float

    @property
    def kind(self) -> str:
        op = self.entry.task.op
        return KINDS.get(op.name, op.family)

    def estimate(self, constants: Constants) -> float:
        machine = self.plan.machine.model_copy(update={"constants": constants})
        cost = self.entry.cost(Setting(machine, self.plan.choices.sizes, 1, True))
        return cost.forward + cost.backward


def planned(name: str, preset: str) -> Plan:
    settings, dims = MODELS[name]
    graph = ffcli.load(name, settings=settings, dims=dims)
    batch = next(node for node in graph.nodes if node.op.name == "input").outputs[0].shape[0]
    return Plan(ffcli.parallelize(graph, f"{preset}:1", pins={"microbatch": batch, "recompute": "none"}, budget=0))


def drawn(plan: Plan, name: str, rows: int) -> torch.Tensor:
    """Random numbers, since kernels run faster on zeros. `rows` bounds a tensor of indices."""
    data = plan.program.data[name]
    if "float" not in plan.program.graph.tensors[name].dtype:
        return torch.randint(rows, data.shape)
    scale = math.prod(data.shape[1:]) ** -0.5 if data.weight else 1
    return (torch.randn(data.shape, dtype=torch.bfloat16) * scale).requires_grad_(data.learns)


def device_seconds(work, backlog: torch.Tensor) -> float:
    """The median time on the device. Clearing `backlog` first empties the cache, and lets Python get ahead."""
    times = []
    for _ in range(2 + REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        backlog.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return median(times[2:])


def operator_timings(plan: Plan) -> list[Timing]:
    backlog = torch.empty(8 << 30, dtype=torch.uint8)
    charges = [(place, entry) for place, entry in plan.ledger.charges() if isinstance(entry, Compute)]
    counts, places = Counter(entry for _, entry in charges), {entry: place for place, entry in charges}
    return [
        Timing(plan, entry, count, device_seconds(both_passes(plan, places[entry]), backlog))
        for entry, count in counts.items()
        if not entry.task.op.view
    ]


def both_passes(plan: Plan, place: int):
    node, graph = plan.program.nodes[place], plan.program.graph
    rows = node.op.num_embeddings if isinstance(node.op, Lookup) else 1
    operands = [drawn(plan, name, rows) for name in node.operands]
    gradient = drawn(plan, node.outputs[0].name, 1).detach()
    at = Piece([Region.of(tensor) for tensor in graph.operand_types(node)], [Region.of(node.outputs[0].type)])

    def work():
        result = node.op.pytorch(at, *operands)
        if result.requires_grad:
            torch.autograd.grad(result, [x for x in operands if x.requires_grad], gradient)

    return work


def whole_pass(plan: Plan) -> tuple[float, int]:
    """The seconds by the clock, Python's included, and the most bytes that were allocated."""
    graph, use = plan.program.graph, uses(plan.program.graph)
    values = {name: drawn(plan, name, 1).detach() for name in plan.program.weights}
    module = ffcli.PlanModule(plan.graph, dtype=torch.bfloat16, values=values)
    del values
    names = [node.outputs[0].name for node in graph.nodes if node.op.name == "input"]
    inputs = {name: drawn(plan, name, int(use[name].size) if use[name].kind == Kind.INDEX else 1) for name in names}
    times = []
    for step in range(2 + REPEATS):
        if step == 2:  # the first passes try kernels out, with room to do so
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        outputs = module(**inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.autograd.backward(outputs, [y.detach() for y in outputs])
        del outputs
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        module.zero_grad()
    return median(times[2:]), torch.cuda.max_memory_allocated()


def fit(timings: list[Timing], shipped: Constants) -> Constants:
    """Least squares on the logarithm, with each operator weighed by its share of its model's time."""
    totals = Counter()
    for timing in timings:
        totals[timing.plan] += timing.nodes * timing.seconds

    def constants(values):
        return shipped.model_copy(update=dict(zip(FITTED, map(float, values), strict=True)))

    def residuals(values):
        trial = constants(values)
        return [
            math.log(t.estimate(trial) / t.seconds) * (t.nodes * t.seconds / totals[t.plan]) ** 0.5 for t in timings
        ]

    return constants(least_squares(residuals, list(FITTED.values()), bounds=(0.05, 1), diff_step=1e-3).x.round(2))


def error(timings: list[Timing], constants: Constants, seconds: float | None = None) -> str:
    """Of the sum, against the operators' own time or against `seconds`."""
    estimate = sum(timing.nodes * timing.estimate(constants) for timing in timings)
    return f"{estimate / (seconds or total(timings)) - 1:+.0%}"


def total(timings: list[Timing]) -> float:
    return sum(timing.nodes * timing.seconds for timing in timings)


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="the machine preset that this GPU is")
    parser.add_argument("--operators", action="store_true")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    torch.backends.cudnn.benchmark = True
    plans = {name: planned(name, options.preset) for name in MODELS}
    # The runner's dropout is the identity, and the cost model prices a real one.
    real_dropout = mock.patch.object(Dropout, "pytorch", lambda op, at, x: torch.nn.functional.dropout(x, op.rate))
    with real_dropout, warnings.catch_warnings(action="ignore"):
        by_model = {name: operator_timings(plan) for name, plan in plans.items()}
        passes = {name: whole_pass(plan) for name, plan in plans.items()}
    timings = [timing for found in by_model.values() for timing in found]
    shipped = timings[0].plan.machine.constants
    fitted = fit(timings, shipped)

    for name, timing in ((name, t) for name, found in by_model.items() for t in found if options.operators):
        task, times = timing.entry.task, (timing.seconds, timing.estimate(shipped))
        show(name, task.op.name, [x.shape for x in task.operands], timing.nodes, *(f"{t * 1e6:.0f} us" for t in times))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\nfitted: {fitted}\n")
    show("operators", "distinct", "measured", "preset's error", "fitted error")
    for kind in dict.fromkeys(timing.kind for timing in timings):
        found = [timing for timing in timings if timing.kind == kind]
        show(kind, len(found), f"{total(found) * 1e3:.1f} ms", error(found, shipped), error(found, fitted))
    print()
    show("model", "operators", "preset's error", "whole pass", "preset's error", "fitted error", "memory", "error")
    for name, found in by_model.items():
        (seconds, peak), memory = passes[name], plans[name].estimate().memory
        estimate = sum(memory.values()) - memory["optimizer"]
        alone = f"{total(found) * 1e3:.1f} ms", error(found, shipped)
        whole = f"{seconds * 1e3:.1f} ms", error(found, shipped, seconds), error(found, fitted, seconds)
        show(name, *alone, *whole, f"{peak / 2**30:.1f} GiB", f"{estimate / peak - 1:+.0%}")


if __name__ == "__main__":
    main()
