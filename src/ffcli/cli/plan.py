"""The planner's commands."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ffcli.cli.options import check_standard_input, command, pairs
from ffcli.cli.output import Report
from ffcli.errors import Notice, within
from ffcli.formats.graph_file import to_json
from ffcli.formats.source import Source
from ffcli.ir.graph import Graph
from ffcli.plan import DEFAULT_BUDGET

_MACHINE = "PRESET:COUNT, such as h100:64, or a JSON file."


@command
def parallelize(
    source: Source,
    report: Report,
    machine: Annotated[str, typer.Option("--machine", metavar="M", help=_MACHINE, show_default=False)],
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Fix a choice: data, tensor, pipeline, interleave, microbatch, recompute, sequence_parallel, "
            "shard_optimizer, shard_weights, flash_attention, mixed or branches.",
        ),
    ] = None,
    budget: Annotated[
        int, typer.Option(min=0, help="How many algebraically rewritten graphs to try.")
    ] = DEFAULT_BUDGET,
) -> None:
    """Find a plan for training the model on a machine, with its estimated time and memory."""
    from ffcli.formats.machine_file import load_machine
    from ffcli.plan import planner
    from ffcli.plan.choices import Pins

    check_standard_input(source, "--machine", machine)
    with within("--pin"):
        pins = Pins.parse(pairs(pin, "--pin"), "choice")
    target, model = load_machine(machine), source.load()
    with within(source.label), _progress() as progress:
        outcome = planner.parallelize(model, target, pins, budget, progress)
    _mind_batch(source, outcome.plan)

    def table() -> object:
        from ffcli.render.plan_table import plan_table

        return plan_table(outcome.plan, outcome.runners_up, outcome.rewrites)

    report.emit(json=lambda: to_json(outcome.plan), table=table)
    if report.path and report.form == "json" and sys.stdout.isatty():
        _explain(table())


@command
def cost(
    source: Source,
    report: Report,
    machine: Annotated[str | None, typer.Option("--machine", metavar="M", help=_MACHINE)] = None,
) -> None:
    """Price a plan again, on its own machine or on another."""
    from ffcli.formats.machine_file import load_machine
    from ffcli.plan import pricing

    check_standard_input(source, "--machine", machine)
    target, graph = load_machine(machine) if machine else None, source.load()
    with within(source.label):
        plan = pricing.cost(graph, target)

    def table() -> object:
        from ffcli.render.plan_table import plan_table

        return plan_table(plan)

    report.emit(json=lambda: to_json(plan), table=table)


@command
def list_machines(report: Report) -> None:
    """List the machine presets."""
    from ffcli.formats.machine_file import presets_json

    def table() -> object:
        from ffcli.render.plan_table import machines_table

        return machines_table()

    report.emit(json=presets_json, table=table)


def _mind_batch(source: Source, plan: Graph) -> None:
    """The planner sees only numbers, so it may take another size for the batch than the one that is named so."""
    named = source.dims.get("batch", source.dims.get("batch_size"))
    if plan.plan and named not in (None, taken := plan.plan["workload"]["batch"]):
        warnings.warn(
            f"the plan's batch is {taken}, not {named}: the planner finds it from the shapes alone", Notice, 1
        )


def _explain(table: object) -> None:
    """A person who saves a plan to a file still wants to know what it is."""
    from rich.console import Console

    Console(stderr=True, markup=False, highlight=False).print(table, crop=False)


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        searching = bar.add_task("Searching meshes", total=None)
        finishing = bar.add_task("Refining the best plans", total=None, visible=False)

        def show(done: int, total: int) -> None:
            bar.update(searching, completed=done, total=total, visible=done < total)
            bar.update(finishing, visible=done == total)

        yield show
