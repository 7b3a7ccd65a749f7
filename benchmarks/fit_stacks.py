"""Fit each stack's constants on measured runs, and report the error: `python -m benchmarks.fit_stacks`.

The runs are in `$FFCLI_REFERENCE_DATA/measured`. The fit is least squares on the logarithm of the step time, with a
weak pull towards round prior values. Every error that is reported for time is that of a run under constants fitted
without it, and without the other runs of its file on the same model, which differ from it too little to count as new.
"""

import json
import math
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from scipy.optimize import least_squares

from ffcli.builder.binding import bind
from ffcli.costs.hardware import SUSTAINED, Hardware
from ffcli.costs.machine import Machine, preset_machine
from ffcli.costs.step import price_step
from ffcli.formats.hugging_face.reader import read_config
from ffcli.search.adaptation import prepared
from ffcli.search.planner import make_search
from ffcli.step.choices import Pins
from ffcli.step.stacks import STACKS
from ffcli.step.step import Step
from ffcli.step.workload import Workload

FILES = ("b200_dense", "b200_context_expert", "nvidia_dense", "nvidia_experts", "pytorch_times", "pytorch_memory")
#: The constants that the runs can settle, each with its prior and its bounds. The rest are assumed.
FITTED = {
    ("sustained", "a100"): (0.9, 0.5, 1),
    ("sustained", "h100"): (0.9, 0.5, 1),
    ("sustained", "b200"): (0.9, 0.5, 1),
    ("megatron", "attention_speed"): (0.9, 0.4, 1),
    ("megatron", "weight_overlap"): (0.8, 0, 1),
    ("megatron", "activation_overlap"): (0.5, 0, 1),
    ("megatron", "launch_seconds"): (1e-4, 1e-6, 2e-4),
    ("megatron", "routing_seconds"): (1e-3, 0, 1e-2),
    ("megatron", "step_seconds"): (1e-2, 0, 0.1),
    ("pytorch", "attention_speed"): (0.9, 0.4, 1),
    ("pytorch", "weight_overlap"): (0.8, 0, 1),
}
#: A constant that is twice its prior counts as one run that is off by this share.
PULL = 0.02


class Run(NamedTuple):
    file: str
    record: dict
    machine: Machine
    step: Step

    @property
    def name(self):
        return self.record["name"]

    @property
    def relatives(self):
        """What it has in common with the runs that are left out of a fit together with it."""
        config = self.record["config"]
        return self.file, config["hidden_size"], config["num_hidden_layers"]

    def schedule(self, fitted):
        """The run priced under some constants, by their keys in `FITTED`. The rest are as ffcli has them."""
        stack = STACKS[self.step.workload.stack]
        own = {name: value for (owner, name), value in fitted.items() if owner == stack.name}
        sustained = SUSTAINED | {name: value for (owner, name), value in fitted.items() if owner == "sustained"}
        stack = stack._replace(constants=stack.constants._replace(**own))
        return price_step(self.step, Hardware(self.machine, stack, sustained=sustained))

    def time_error(self, fitted):
        return sum(self.schedule(fitted).time()) / self.record["seconds"] - 1

    def memory_error(self):
        return self.schedule({}).peak().bytes / self.record["peak_bytes"] - 1


def read_runs(folder):
    for file in FILES:
        for record in json.loads((folder / f"{file}.json").read_text())["runs"]:
            flags = {key.replace("-", "_"): value for key, value in record["flags"].items()}
            machine = preset_machine(flags.pop("machine"))
            graph = prepared(bind(read_config(record["config"], {}), record["dim"]), splits_batch=True)
            search = make_search(graph, machine, Workload().changed(flags))
            choices = search.run(Pins.of(record["pin"])).best.choices
            yield Run(file, record, machine, search.step(choices))


def fit(runs):
    """The constants that suit these runs best."""

    def constants(ratios):
        return {key: float(ratio * prior) for ratio, (key, (prior, _, _)) in zip(ratios, FITTED.items(), strict=True)}

    def residuals(ratios):
        errors = [math.log1p(run.time_error(constants(ratios))) for run in runs]
        return errors + [PULL * (ratio - 1) for ratio in ratios]

    bounds = [[limits[side] / limits[0] for limits in FITTED.values()] for side in (1, 2)]
    found = least_squares(residuals, [1.0] * len(FITTED), bounds=bounds, ftol=1e-3)
    return constants(found.x)


def summary(errors):
    sizes = [100 * abs(error) for error in errors]
    return f"{len(sizes)} | {mean(sizes):.1f} | {max(sizes):.1f}"


def main():
    runs = list(read_runs(Path(os.environ["FFCLI_REFERENCE_DATA"]) / "measured"))
    in_fit, left_out, memory = defaultdict(list), defaultdict(list), defaultdict(list)
    timed = [run for run in runs if "seconds" in run.record]
    for key, value in fit(timed).items():
        print(*key, f"is fitted as {value:.3g}", file=sys.stderr)
    groups = dict.fromkeys(run.relatives for run in timed)
    without = {group: fit([run for run in timed if run.relatives != group]) for group in groups}
    for run in timed:
        has_experts = any(kind.op.name == "experts" for kind in run.step.model.distinct_kinds)
        key = run.step.workload.stack, run.machine.name, "experts" if has_experts else "dense"
        in_fit[key].append(run.time_error({}))
        left_out[key].append(run.time_error(without[run.relatives]))
    for run in runs:
        if "peak_bytes" in run.record:
            memory[run.step.workload.stack].append(run.memory_error())

    print("| time: stack | device | models | runs | mean % | worst % | runs left out | mean % | worst % |")
    for key, errors in in_fit.items():
        print("|", " | ".join(key), "|", summary(errors), "|", summary(left_out[key]), "|")
    print("\n| memory: stack | runs | mean % | worst % |")
    for stack, errors in memory.items():
        print("|", stack, "|", summary(errors), "|")


if __name__ == "__main__":
    main()
