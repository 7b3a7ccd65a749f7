"""The commands about machines: listing the presets, and measuring the local one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Annotated

import typer

from ffcli.cli.options import command
from ffcli.cli.output import Output, Report, say
from ffcli.errors import Error, within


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
        with _progress("Timing kernels") as progress:
            result = calibration.calibrate(device, seconds, name, progress)
        say(f"timed {len(result.timings)} kernels; on those left out of the fit, the mean error is {result.error:.0%}")
        if result.preset is None:
            say("this device is no preset, so its peaks, which MFU is measured against, are estimates")
        else:
            say(f"the peaks and the links are those of the preset {result.preset}")
        return machine_json(result.machine)

    output.emit("json", measured)


@contextmanager
def _progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal's stderr, and the function that takes how much is done and how much there is."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
