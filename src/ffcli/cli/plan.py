"""The planner's commands."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ffcli.cli.options import check_standard_input, command, pairs
from ffcli.cli.output import Report
from ffcli.cli.workload import WorkloadOptions
from ffcli.errors import within
from ffcli.formats.graph_file import to_json
from ffcli.formats.source import Source
from ffcli.search import DEFAULT_BUDGET

_MACHINE = "PRESET:COUNT, such as h100:64, or a JSON file."


@command
def parallelize(
    source: Source,
    report: Report,
    options: WorkloadOptions,
    machine: Annotated[str, typer.Option("--machine", metavar="M", help=_MACHINE, show_default=False)],
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Fix a choice: data, context, tensor, pipeline, expert, shard_group, interleave, microbatch, "
            "recompute, context_style, sequence_parallel, loss_parallel, shard_optimizer, shard_weights, "
            "flash_attention, tensor_overlap, mixed or branches.",
        ),
    ] = None,
    budget: Annotated[
        int, typer.Option(min=0, help="How many algebraically rewritten graphs to try.")
    ] = DEFAULT_BUDGET,
    ignore_memory: Annotated[
        bool, typer.Option("--ignore-memory", help="If no plan fits, print the one that needs least memory.")
    ] = False,
) -> None:
    """Find a plan for training the model on a machine, with its estimated time and memory."""
    from ffcli.formats.machine_file import load_machine
    from ffcli.search import planner
    from ffcli.step.choices import Pins

    check_standard_input(source, "--machine", machine)
    with within("--pin"):
        pins = Pins.of(pairs(pin, "--pin"))
    target, model = load_machine(machine), source.load()
    workload = planner.workload_for(model, options.given)
    with within(source.label), _progress() as progress:
        outcome = planner.parallelize(
            model,
            target,
            workload,
            pins,
            budget,
            headroom=options.headroom,
            ignore_memory=ignore_memory,
            progress=progress,
        )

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
    options: WorkloadOptions,
    machine: Annotated[str | None, typer.Option("--machine", metavar="M", help=_MACHINE)] = None,
) -> None:
    """Price a plan again: as it is, on another machine, or for another workload."""
    from ffcli.formats.machine_file import load_machine
    from ffcli.search import planner

    check_standard_input(source, "--machine", machine)
    target, graph = load_machine(machine) if machine else None, source.load()
    with within(source.label):
        plan = planner.cost(graph, target, options.given, options.headroom)

    def table() -> object:
        from ffcli.render.plan_table import plan_table

        return plan_table(plan)

    report.emit(json=lambda: to_json(plan), table=table)


def _explain(table: object) -> None:
    """A person who saves a plan to a file still wants to know what it is."""
    from rich.console import Console

    Console(stderr=True, markup=False, highlight=False).print(table, crop=False)


@contextmanager
def _progress() -> Iterator[Callable[[float], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        searching = bar.add_task("Searching strategies", total=1)
        yield lambda done: bar.update(searching, completed=done)
