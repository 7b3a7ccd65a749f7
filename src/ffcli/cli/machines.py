"""The commands about machines: comparing them, listing the presets, and measuring the local one."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from ffcli.cli.options import check_standard_input, command, pairs
from ffcli.cli.output import Output, Report, say
from ffcli.cli.workload import WorkloadOptions
from ffcli.errors import Error, unknown, within
from ffcli.formats.source import Source
from ffcli.text import printable, quote

if TYPE_CHECKING:
    from ffcli.search.comparison import Offering

#: Amounts of data are counted in powers of 1,000, as in "15T tokens".
_MAGNITUDES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


@command
def compare_machines(
    source: Source,
    report: Report,
    options: WorkloadOptions,
    machine: Annotated[
        list[str],
        typer.Option(
            "--machine",
            metavar="M",
            help="PRESET:COUNT, a JSON file, or a preset alone for the fewest devices that fit. It repeats.",
            show_default=False,
        ),
    ],
    tokens: Annotated[
        str | None, typer.Option(metavar="N", help="The tokens to train on, such as 300B or 15e12, for the days.")
    ] = None,
    samples: Annotated[str | None, typer.Option(metavar="N", help="The same in samples, such as 1.3M.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="MACHINE=PRICE", help="The price of a device for an hour. It repeats.")
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Fix a choice on every machine, as in parallelize.")
    ] = None,
) -> None:
    """Plan for several machines, and compare the devices needed, the time and the cost."""
    from ffcli.formats.machine_list import comparison_json
    from ffcli.search.comparison import Comparison, Row, TrainingRun
    from ffcli.search.planner import workload_for
    from ffcli.step.choices import Pins

    if tokens is not None and samples is not None:
        raise typer.BadParameter("give --tokens or --samples, not both", param_hint="--samples")
    run = None
    for unit, text in (("tokens", tokens), ("samples", samples)):
        if text is not None:
            run = TrainingRun(_amount(text, f"--{unit}"), unit)
    check_standard_input(source, "--machine", *machine)
    with within("--pin"):
        pins = Pins.of(pairs(pin, "--pin"))
    offerings = _offerings(machine, pairs(price, "--price"))
    model = source.load()
    workload = workload_for(model, options.given)

    rows: list[Row] = []
    with within(source.label), _progress() as progress:
        comparison = Comparison(model, workload, pins, options.headroom, run)
        for offering in offerings:

            def trying(devices: int, name: str = offering.machine.name) -> None:
                progress(f"Planning for {name}:{devices}", len(rows), len(offerings))

            rows.append(comparison.row(offering, trying))

    def table() -> object:
        from ffcli.render.machine_table import comparison_table

        return comparison_table(model.name, workload, run, rows)

    report.emit(json=lambda: comparison_json(model.name, workload, run, rows), table=table)


def _amount(text: str, flag: str) -> float:
    """A count such as `15e12`, `15T`, `300B` or `1,000,000`."""
    found = re.fullmatch(
        r"((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\+?\d+)?) ?([kmbgt]?)", text.strip().lower()
    )
    amount = float(found[1].replace(",", "")) * _MAGNITUDES[found[2]] if found else 0
    if not 1 <= amount <= 1e24:
        raise typer.BadParameter(f"expected a count such as 300B or 15e12, found {quote(text)}", param_hint=flag)
    return amount


def _offerings(names: Sequence[str], prices: dict[str, str]) -> "list[Offering]":
    """The machines, each with the price that was given for its name in any spelling."""
    from ffcli.costs.machine import match_preset, preset_machine, split_preset
    from ffcli.formats.machine_file import load_machine, names_a_file
    from ffcli.search.comparison import Offering

    offerings = []
    for name in names:
        with within("--machine"):
            preset, count = (None, None) if names_a_file(name) else split_preset(name)
        if preset and count is None:
            offerings.append(Offering(preset_machine(f"{preset}:1"), has_count=False))
        else:
            offerings.append(Offering(load_machine(name), has_count=True))

    for key, text in prices.items():
        try:
            price = float(text.removeprefix("$"))
        except ValueError:
            price = math.nan
        if not 0 <= price <= 1e12:
            raise typer.BadParameter(f"expected a price such as h100=2.5, found {quote(text)}", param_hint="--price")
        spellings = (key, match_preset(key))
        named = [i for i, offering in enumerate(offerings) if offering.machine.name in spellings or names[i] == key]
        if not named:
            known = dict.fromkeys(offering.machine.name for offering in offerings)
            raise unknown("machine", key, known, hint="name one of those given with --machine").within("--price")
        for index in named:
            offerings[index] = offerings[index]._replace(price=price)
    return offerings


@command
def list_machines(report: Report) -> None:
    """List the machine presets, with what is assumed or borrowed in each."""
    from ffcli.formats.machine_list import presets_json

    def table() -> object:
        from ffcli.render.machine_table import presets_table

        return presets_table()

    report.emit(json=presets_json, table=table)


@command
def calibrate(
    output: Output,
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="What to measure, such as cuda:1 or cpu.")
    ] = None,
    seconds: Annotated[float, typer.Option("--seconds", metavar="S", help="About how long to measure for.")] = 60,
    preset: Annotated[
        str | None,
        typer.Option("--preset", metavar="NAME", help="Take the peaks and links from this preset, whatever the GPU."),
    ] = None,
) -> None:
    """Measure the local GPU with PyTorch, and print a machine file for --machine."""
    if not 0 < seconds <= 3600:
        raise typer.BadParameter(f"expected more than 0 and at most 3600, found {seconds:g}", param_hint="--seconds")

    def measured() -> str:
        from ffcli.costs import calibration
        from ffcli.costs.machine import find_preset
        from ffcli.formats.machine_list import machine_json

        with within("--preset"):
            name = None if preset is None else find_preset(preset)
        if find_spec("torch") is None:
            raise Error("calibrate needs PyTorch", hint="pip install 'ffcli[torch]'")
        with _progress() as progress:
            result = calibration.calibrate(device, seconds, name, partial(progress, "Timing kernels"))
        say(f"timed {len(result.timings)} kernels; on those left out of the fit, the mean error is {result.error:.0%}")
        if result.preset is None:
            say("this device is no preset, so its peaks, which MFU is measured against, are estimates")
        else:
            say(f"the peaks and the links are those of the preset {result.preset}")
        return machine_json(result.machine)

    output.emit("json", measured)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal's stderr, and the function that takes its title, how much is done and how much there is."""
    if not sys.stderr.isatty():
        yield lambda title, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading the model", total=None)
        yield lambda title, done, total: bar.update(task, description=printable(title), completed=done, total=total)
