"""The rewrite engine: applies rules until none does, in time linear in the graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ffcli.errors import Error
from ffcli.ir.graph import Node
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.matching import find
from ffcli.rewrite.pattern import kinds_of
from ffcli.rewrite.proposal import Proposal, commit, propose
from ffcli.rewrite.rule import Declined, Rule
from ffcli.text import listing, quote

#: How many times over rules may rewrite nothing but their own results.
MAX_GENERATIONS = 100


class Site(NamedTuple):
    """A place where a rule applies: the node that the match ends in, and all of its nodes."""

    rule: str
    node: str
    nodes: tuple[str, ...]


class Engine:
    """Rewrites one draft.

    Each new node is a generation younger than the oldest node that it displaced. Rules that end keep
    consuming old nodes, so a long line of descent shows rules that feed on each other.
    """

    def __init__(self, draft: Draft, rules: Iterable[Rule]) -> None:
        self.draft = draft
        #: The rule behind each rewrite so far.
        self.applied: list[Rule] = []
        #: For each node of a match that was declined, the latest reason.
        self.reasons: dict[str, str] = {}
        self._descent: dict[str, tuple[str, ...]] = {}
        self._rules: dict[str, list[Rule]] = {}
        self._once: set[str] = set()
        for rule in rules:
            if rule.once:
                self._once.add(rule.name)
            for kind in dict.fromkeys(kinds_of(rule.compiled.pattern.roots[0])):
                self._rules.setdefault(kind, []).append(rule)

    def run(self) -> None:
        """Sweep the graph from its inputs on. A rewrite may free an earlier one, so sweep until nothing changes."""
        count = -1
        while count < len(self.applied):
            count = len(self.applied)
            self._sweep(self.draft.in_order())

    def _sweep(self, nodes: Sequence[Node]) -> None:
        """Rewrite at each of `nodes`, and at the nodes that this makes."""
        stack = [node.name for node in reversed(nodes)]
        while stack:
            if (node := self.draft.nodes.get(stack.pop())) and node.op.name in self._rules:
                for rule, proposal in self._proposals(node):
                    stack += [made.name for made in reversed(self._commit(rule, proposal))]
                    break

    def sites(self) -> Iterator[Site]:
        """Where the rules would apply. The draft is left as it is."""
        for node in self.draft.in_order():
            for rule, proposal in self._proposals(node):
                self.draft.abandon()
                yield Site(rule.name, node.name, tuple(matched.name for matched in proposal.nodes))

    def follow(self, nodes: Sequence[Node]) -> None:
        """Rewrite at the matches that hold one of `nodes` and end in it or in a reader, and so on from there."""
        stack = [node.name for node in nodes]
        while stack:
            if node := self.draft.nodes.get(stack.pop()):
                readers = [reader for tensor in node.outputs for reader in self.draft.readers(tensor.name)]
                stack += [made.name for made in self._apply_holding(node.name, [node, *readers]) or ()]

    def apply_at(self, name: str) -> list[Node] | None:
        """Rewrite at the first match that ends in a node, or else holds it. Returns the nodes made, if there is one."""
        return self._apply_holding(name, [self.draft.nodes[name], *self.draft.in_order()])

    def _apply_holding(self, name: str, ends: Sequence[Node]) -> list[Node] | None:
        for node in ends:
            for rule, proposal in self._proposals(node):
                if any(matched.name == name for matched in proposal.nodes):
                    return self._commit(rule, proposal)
                self.draft.abandon()
        return None

    def _proposals(self, node: Node) -> Iterator[tuple[Rule, Proposal]]:
        """Each must be committed or abandoned before the next is asked for."""
        for rule in self._rules.get(node.op.name, ()):
            if rule.once and not self._once.isdisjoint(self._descent.get(node.name, ())):
                continue
            for match in find(rule.compiled.pattern, self.draft, node):
                try:
                    yield rule, propose(self.draft, rule, match)
                except Declined as declined:
                    self.reasons.update((matched.name, declined.cause) for matched in match.nodes)

    def _commit(self, rule: Rule, proposal: Proposal) -> list[Node]:
        made, removed = commit(self.draft, proposal)
        self.applied.append(rule)
        old = {node.name for node in proposal.nodes}
        displaced = [node for node in removed if node.name in old]
        lines = [self._descent.get(node.name, ()) for node in displaced or proposal.nodes]
        descent = (*(min if displaced else max)(lines, key=len), rule.name)
        if len(descent) > MAX_GENERATIONS:
            raise _endless(descent, proposal.nodes[0])
        # Where nothing was displaced, the matched nodes age, or the same match could be rewritten for ever.
        self._descent.update((node.name, descent) for node in (made if displaced else [*made, *proposal.nodes]))
        return made


def _endless(descent: Sequence[str], node: Node) -> Error:
    names = sorted(set(descent[len(descent) // 2 :]))
    subject = f"rules {listing(map(quote, names))} never end" if names[1:] else f"rule {quote(names[0])} never ends"
    return Error(
        f"the {subject}: stopped after {MAX_GENERATIONS} rewrites of the same place, near {quote(node.name, 40)}",
        hint="a replacement is matched again; add a condition, leave a rule out, or apply one match with --at",
    )
