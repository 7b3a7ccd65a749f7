"""Applying chosen rules, everywhere or at one node, and asking where they would apply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ffcli.errors import Error, unknown
from ffcli.ir.graph import Graph
from ffcli.ops.source import Weight
from ffcli.rewrite.catalogue import Catalogue
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine, Site
from ffcli.rewrite.rule import Rule
from ffcli.rewrite.rules import cleanup
from ffcli.rewrite.rules.recognition import RECOGNITION
from ffcli.rewrite.simplify import clean
from ffcli.text import listing, quote


class Outcome(NamedTuple):
    graph: Graph
    #: The rules that applied somewhere.
    applied: frozenset[Rule]
    #: Why the first match that was declined was, if any was.
    reason: str | None


def substitute(graph: Graph, rules: str | Sequence[str], at: str | None = None) -> Graph:
    """Apply built-in rules, by name or by group: until none applies, or at the one match that holds the node `at`."""
    return apply_rules(graph, Catalogue().select([rules] if isinstance(rules, str) else rules), at).graph


def with_lost_weights(rewritten: Graph, original: Graph) -> Graph:
    """Put back the weights that rewrites swept away as dead code. They are parameters still, and take memory."""
    weights = (node for node in original.nodes if isinstance(node.op, Weight))
    lost = [node for node in weights if node.outputs[0].name not in rewritten.tensors]
    return replace(rewritten, nodes=(*rewritten.nodes, *lost))


def find_sites(graph: Graph, rules: Sequence[Rule], at: str | None = None) -> list[Site]:
    """Each match once, from whichever of its nodes it is found first."""
    node = None if at is None else _node_name(graph, at)
    sites: dict[tuple[str, frozenset[str]], Site] = {}
    for site in Engine(_draft(graph, rules), rules).sites():
        if node is None or node in site.nodes:
            sites.setdefault((site.rule, frozenset(site.nodes)), site)
    return list(sites.values())


def apply_rules(graph: Graph, rules: Sequence[Rule], at: str | None = None) -> Outcome:
    if at is not None:
        at = _node_name(graph, at)
    draft = _draft(graph, rules)
    engine = Engine(draft, rules)
    # What recognition leaves may need tidying, and tidying may uncover more to recognize.
    follower = Engine(draft, [*rules, *cleanup.RULES]) if _recognizes(rules) else engine
    if at is None:
        follower.run()
    elif (made := engine.apply_at(at) if at in draft.nodes else None) is None:
        names = listing(dict.fromkeys(quote(rule.name) for rule in rules), 3)
        cause = f"{names} cannot be applied at node {quote(at)}: {engine.reasons.get(at, 'it is part of no match')}"
        raise Error(cause, hint="--dry-run lists the matches")
    elif follower is not engine:
        follower.follow(made)
    reason = next((f"at {quote(node)}, {why}" for node, why in engine.reasons.items()), None)
    return Outcome(draft.result(), frozenset([*engine.applied, *follower.applied]), reason)


def _recognizes(rules: Sequence[Rule]) -> bool:
    return not set(rules).isdisjoint(RECOGNITION)


def _draft(graph: Graph, rules: Sequence[Rule]) -> Draft:
    draft = Draft(graph)
    if _recognizes(rules):
        clean(draft)
    return draft


def _node_name(graph: Graph, name: str) -> str:
    """A node, by its own name or by that of an output."""
    names = [node.name for node in graph.nodes]
    if name in names:
        return name
    if name in graph.producers:
        return graph.producers[name].name
    raise unknown("node", name, names)
