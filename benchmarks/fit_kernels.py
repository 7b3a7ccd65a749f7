"""Fit each measured device's curves, and report their error on timings that were left out of the fit.

    python -m benchmarks.fit_kernels [--write]

It reads `measured/` in the folder that FFCLI_REFERENCE_DATA names. The error is by four-fold cross-validation: every
timing is estimated by curves that were fitted on the other three quarters. `--write` saves the curves that are fitted
on all timings as those of the presets.
"""

import argparse
import csv
import json
import os
from collections import defaultdict
from pathlib import Path
from statistics import mean, median, quantiles

from ffcli.costs import fitting
from ffcli.costs.curves import FITTED, CollectiveCurves, Curves
from ffcli.costs.fitting import AttentionTiming, CollectiveTiming, MatmulTiming
from ffcli.costs.machine import read_machine

#: The devices whose switches can add: NVSwitch from its third generation on.
ADDS_IN_THE_SWITCH = ("h100", "h200", "b200", "gb200")


def rows(name):
    with (Path(os.environ["FFCLI_REFERENCE_DATA"]) / "measured" / name).open() as file:
        return list(csv.DictReader(file))


def kernel_timings():
    timings = defaultdict(list)
    for row in rows("matmul.csv"):
        if row["dtype"] == "float8" and int(row["rows"]) % 16:
            continue  # training pads 8-bit products to multiples of 16, and other sizes get slower kernels
        sizes = (int(row[key]) for key in ("rows", "out_features", "in_features"))
        timing = MatmulTiming(row["dtype"], *sizes, float(row["seconds"]), casts=row["dtype"] == "float8")
        timings[row["device"]].append(timing)
    for row in rows("attention.csv"):
        sizes = (int(row[key]) for key in ("batch", "heads", "seq", "head_size"))
        timings[row["device"]].append(AttentionTiming(*sizes, float(row["seconds"])))
    return timings


def collective_timings():
    timings = defaultdict(list)
    for row in rows("collectives.csv"):
        timing = CollectiveTiming(row["collective"], int(row["devices"]), int(row["bytes"]), float(row["seconds"]))
        timings[row["device"]].append(timing)
    return timings


def unfitted(device):
    collectives = CollectiveCurves(switch_efficiency=0.6 if device in ADDS_IN_THE_SWITCH else None)
    return read_machine({"preset": device, "devices": 1, "curves": Curves(collectives=collectives).model_dump()})


def group_of(timing):
    if isinstance(timing, MatmulTiming):
        return f"matmul, {timing.dtype}"
    if isinstance(timing, AttentionTiming):
        return "attention"
    return "collectives in a node" if timing.devices <= 8 else f"all-reduce on {timing.devices}"


def held_out_errors(machine, timings, fit, errors):
    found = defaultdict(list)
    for timing, error in fitting.held_out_errors(machine, timings, fit, errors):
        found[group_of(timing)].append(abs(error))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="save the curves as the presets'")
    write = parser.parse_args().write
    parts = {
        "kernels": (kernel_timings(), fitting.fit_kernels, fitting.kernel_errors),
        "collectives": (collective_timings(), fitting.fit_collectives, fitting.collective_errors),
    }
    saved = defaultdict(dict)
    print("| device | timings | count | median | mean | 90th percentile |\n|---|---|--:|--:|--:|--:|")
    for part, (timings_by_device, fit, errors) in parts.items():
        for device, timings in timings_by_device.items():
            machine = unfitted(device)
            saved[part][device] = getattr(fit(machine, timings).curves, part).model_dump()
            for group, found in sorted(held_out_errors(machine, timings, fit, errors).items()):
                tail = quantiles(found, n=10, method="inclusive")[-1]
                print(f"| {device} | {group} | {len(found)} | {median(found):.1%} | {mean(found):.1%} | {tail:.1%} |")
    if write:
        FITTED.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
