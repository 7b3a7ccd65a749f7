"""Fit the cost model's constants to published runs, and measure its error: `python -m benchmarks.fit_constants`.

The fit uses `measured/megatron.json` and `measured/fsdp.json` of the reference data, and needs SciPy.
`mpt_runs.csv` is left out of it. That file has figures from MosaicML's MPT training benchmarks
(llm-foundry, scripts/train/benchmarking/README.md, commit 061f2c7): every other bf16 run of 1B parameters or
more on 80 GB devices.
"""

import csv
import json
import math
import sys
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from scipy.optimize import least_squares

import ffcli
from benchmarks.measure import reference_data
from ffcli.plan.choices import Pins
from ffcli.plan.entries import Setting
from ffcli.plan.machine import Constants, preset_machine
from ffcli.plan.planner import parallelize
from ffcli.plan.pricing import Plan

#: Each fitted constant's prior value and bounds. A few runs cannot settle them all, so the fit leans on the prior.
PRIORS = {
    "matmul_efficiency": (0.7, 0.3, 0.95),
    "attention_efficiency": (0.4, 0.1, 0.9),
    "memory_efficiency": (0.8, 0.4, 0.95),
    "network_efficiency": (0.75, 0.4, 0.95),
    "overlap": (0.7, 0.0, 0.95),
}
PRIOR_WEIGHT = 0.12

MPT = {"1b": (2048, 24), "3b": (2560, 32), "7b": (4096, 32), "13b": (5120, 40), "30b": (7168, 48), "70b": (8192, 80)}


class Run(NamedTuple):
    name: str
    plan: Plan
    seconds: float

    def error(self, constants: Constants) -> float:
        plan, old = self.plan, self.plan.setting
        machine = plan.machine.model_copy(update={"constants": constants})
        plan.setting = Setting(machine, old.sizes, old.microbatches, old.flash)
        return plan.estimate().step_seconds / self.seconds - 1


def planned(run: dict) -> Run:
    graph = ffcli.load(run["model"], settings=run["set"], dims=run["dim"])
    plan = parallelize(graph, preset_machine(run["machine"]), Pins(**run["pin"]), budget=0).plan
    return Run(run["name"], Plan(plan), run["measured_seconds"])


def held_out() -> list[dict]:
    runs = []
    with (Path(__file__).parent / "mpt_runs.csv").open() as file:
        for row in csv.DictReader(file):
            (width, layers), seq, batch = MPT[row["model"]], int(row["seq"]), int(row["batch"])
            pins = {"data": row["devices"], "microbatch": row["microbatch"], "shard_weights": True}
            runs.append(
                {
                    "name": "{model} seq {seq} on {devices} {device}".format(**row),
                    "model": "gpt2",
                    "machine": "{device}:{devices}".format(**row),
                    "set": {
                        "n_embd": width,
                        "n_head": width // 128,
                        "n_layer": layers,
                        "n_positions": seq,
                        "vocab_size": 50368,
                    },
                    "dim": {"batch": batch, "seq": seq},
                    "pin": pins | {"recompute": "full" if row["recomputed"] == "1" else "none"},
                    "measured_seconds": batch * seq / int(row["tokens_per_second"]),
                }
            )
    return runs


def fit(runs: list[Run]) -> Constants:
    def residuals(values):
        constants = Constants(**dict(zip(PRIORS, values, strict=True)))
        pull = [PRIOR_WEIGHT * (value - prior) for value, (prior, _, _) in zip(values, PRIORS.values(), strict=True)]
        return [math.log1p(run.error(constants)) for run in runs] + pull

    start, low, high = zip(*PRIORS.values(), strict=True)
    values = least_squares(residuals, start, bounds=(low, high), diff_step=1e-3).x
    return Constants(**{name: round(value, 2) for name, value in zip(PRIORS, values, strict=True)})


def report(label: str, errors: dict[str, float]) -> None:
    worst = max(errors, key=lambda name: abs(errors[name]))
    print(f"  {label}: {len(errors)} runs, mean {mean(map(abs, errors.values())):.1%}, {errors[worst]:+.1%} at {worst}")


def main() -> None:
    folder = reference_data() or sys.exit("set FFCLI_REFERENCE_DATA")
    files = [json.loads((folder / "measured" / name).read_text()) for name in ("megatron.json", "fsdp.json")]
    training, others = [planned(run) for file in files for run in file["runs"]], list(map(planned, held_out()))
    for device in ("a100", "h100"):
        runs, unseen = ([run for run in group if run.plan.machine.name == device] for group in (training, others))
        shipped = preset_machine(f"{device}:8").constants
        print(f"{device}\n  fitted now: {fit(runs)}\n  shipped:    {shipped}")
        report("in the fit", {run.name: run.error(shipped) for run in runs})
        report("each left out in turn", {r.name: r.error(fit([o for o in runs if o is not r])) for r in runs})
        report("never in the fit", {run.name: run.error(shipped) for run in unseen})


if __name__ == "__main__":
    main()
