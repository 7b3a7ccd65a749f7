"""The commands that rewrite a graph, and the one that lists the rules."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from ffcli.cli.graph import emit_graph
from ffcli.cli.options import check_standard_input, command
from ffcli.cli.output import Report
from ffcli.errors import Notice, within
from ffcli.formats.source import Source
from ffcli.text import listing, quote

_RulesFiles = Annotated[
    list[str] | None,
    typer.Option("--rules", metavar="FILE", help="Add the rules in a JSON file."),
]
_DIVIDING = "Parallelizing rules"


def _items(values: list[str] | None) -> list[str]:
    """The values of a flag that may be repeated, or given a list with commas."""
    return [item.strip() for value in values or () for item in value.split(",")]


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> object:
    from ffcli.render.terminal import Columns

    return Columns(headers, rows, styles=["bold", "cyan"])


@command
def simplify(
    source: Source,
    report: Report,
    for_training: Annotated[
        bool, typer.Option("--for-training", help="Keep every layer: fold nothing into weights, and merge nothing.")
    ] = False,
) -> None:
    """Fold sizes, constants and batch norms, merge repeated work, and drop what does nothing."""
    from ffcli.rewrite.simplify import simplify

    emit_graph(simplify(source.load(), for_training=for_training), report)


@command
def decompose_ops(
    source: Source,
    report: Report,
    only: Annotated[list[str] | None, typer.Option(metavar="OP", help="Decompose only this operator. Repeats.")] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="OP", help="Leave this operator whole. Repeats.")] = None,
) -> None:
    """Break compound operators, such as norms and attention, down into primitives."""
    from ffcli.rewrite.decompose import decompose_ops

    emit_graph(decompose_ops(source.load(), _items(only), _items(keep)), report)


@command
def substitute(
    source: Source,
    report: Report,
    rule: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A rule or a group from list-rules. Repeats. By default, all of --rules."),
    ] = None,
    rules: _RulesFiles = None,
    at: Annotated[str | None, typer.Option(metavar="NODE", help="Rewrite only the match that holds this node.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the matches, and rewrite nothing.")] = False,
    degree: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many ways to divide: by default 2, or a mesh axis.", rich_help_panel=_DIVIDING
        ),
    ] = None,
    mesh_axis: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The mesh axis to divide over.", rich_help_panel=_DIVIDING),
    ] = None,
    axis: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The axis to slice: by default, the first that fits.", rich_help_panel=_DIVIDING
        ),
    ] = None,
) -> None:
    """Apply rewrite rules, at one match or until none is left."""
    from ffcli.formats.rules_file import load_rules, sites_to_json
    from ffcli.rewrite.catalogue import Catalogue
    from ffcli.rewrite.rules.parallelizing import FIRST_FIT, Division
    from ffcli.rewrite.substitute import apply_rules, find_sites

    if not rule and not rules:
        raise typer.BadParameter("name a rule; `ffcli list-rules` lists them", param_hint="--rule")
    check_standard_input(source, "--rules", *rules or ())
    division = Division(degree, mesh_axis, axis)
    catalogue = Catalogue([own for path in rules or () for own in load_rules(path)], division)
    names = _items(rule) or ["user"]
    chosen_by = {name: catalogue.select([name]) for name in names}
    chosen = list(dict.fromkeys(each for named in chosen_by.values() for each in named))
    divides = any(each.once for each in chosen)
    if division != FIRST_FIT and not divides:
        raise typer.BadParameter("only parallelizing rules take it", param_hint="--degree, --mesh-axis or --axis")
    graph = source.load()
    with within(source.label):
        if divides:
            division.shares(graph.mesh)
    if dry_run:
        sites = find_sites(graph, chosen, at)
        rows = ((site.rule, site.node, listing(site.nodes, 6)) for site in sites)
        report.emit(json=lambda: sites_to_json(sites), table=lambda: _table(["rule", "at", "nodes"], rows))
        return
    result, applied, reason = apply_rules(graph, chosen, at)
    idle = [quote(name) for name in names if applied.isdisjoint(chosen_by[name])]
    if idle and at is None:
        why = f"; {reason}" if reason and not applied else ""
        warnings.warn(f"{listing(idle)} applied nowhere{why}", Notice, 1)
    emit_graph(result, report)


@command
def list_rules(report: Report, rules: _RulesFiles = None) -> None:
    """List the rules that substitute applies, with their groups."""
    from ffcli.formats.rules_file import load_rules, rules_to_json
    from ffcli.rewrite.catalogue import Catalogue

    entries = Catalogue([own for path in rules or () for own in load_rules(path)]).entries()
    rows = ((entry.name, ", ".join(entry.groups), entry.about) for entry in entries)
    report.emit(json=lambda: rules_to_json(entries), table=lambda: _table(["rule", "groups", "what it does"], rows))
