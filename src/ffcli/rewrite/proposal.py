"""One rewrite: building a replacement, checking it, and putting it in the place of what it replaces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ffcli.builder.stated import same_size
from ffcli.errors import Error
from ffcli.ir.graph import Node
from ffcli.ir.tensor import Tensor, TensorType, spell_shape
from ffcli.rewrite.draft import Draft, is_lowering, is_raising
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.matching import Match
from ffcli.rewrite.rule import Declined, Rule, pair_up
from ffcli.text import quote

_STORED = "it would change how an input or a weight is stored"


class Proposal(NamedTuple):
    """A checked replacement, whose nodes are in the draft but not yet read by any other."""

    #: The nodes that were matched or are replaced.
    nodes: tuple[Node, ...]
    #: Each tensor that is replaced, and the one that stands for it.
    results: Mapping[str, str]


def propose(draft: Draft, rule: Rule, match: Match) -> Proposal:
    """Raises `Declined`, with the draft as it was, where the rule does not apply."""
    node = match.nodes[0]
    draft.begin(node)
    try:
        proposal = _build(Builder(draft, node), rule, match)
        _check(draft, rule, proposal)
    except Error as error:
        draft.abandon()
        if isinstance(error, Declined):
            raise
        if rule.origin is None:  # built-in rules leave it to inference to say where they do not fit
            raise Declined(error.cause) from None
        raise error.within(f"at {node}").within(f"rule {quote(rule.name)}").within(rule.origin) from None
    return proposal


def commit(draft: Draft, proposal: Proposal) -> tuple[list[Node], list[Node]]:
    """Carry a proposal out. Returns the nodes that it made, and those that it removed."""
    made = set(draft.made)
    taken: dict[str, str] = {}
    for old, new in proposal.results.items():
        if old in draft.outputs or draft.producer(new).name in made:
            taken.setdefault(new, old)
    heirs = [(draft.producer(new).name, draft.producer(old)) for new, old in taken.items()]
    draft.take_over({old: new for new, old in taken.items()})
    for old, new in proposal.results.items():
        if taken.get(new) != old:
            draft.redirect(old, taken.get(new, new))
    removed = draft.collect([*draft.made, *(node.name for node in proposal.nodes)])
    return _pass_names_on(draft, proposal.nodes, heirs), removed


def _pass_names_on(draft: Draft, matched: Sequence[Node], heirs: Sequence[tuple[str, Node]]) -> list[Node]:
    """A removed node's name goes to a new node with the same operator, or else to the one that makes its output."""
    names = {name: name for name in draft.made if name in draft.nodes}
    last = {draft.nodes[name].op.name: name for name in names}
    direct = [(name, node) for name, node in heirs if name in names]
    both = [(name, node) for name, node in direct if draft.nodes[name].op.name == node.op.name]
    alike = [(last[node.op.name], node) for node in matched if node.op.name in last]
    for name, former in [*both, *alike, *direct]:
        if names[name] == name and former.name not in draft.nodes:
            draft.rename(draft.nodes[name], former)
            names[name] = former.name
    return [draft.nodes[name] for name in names.values()]


def _build(builder: Builder, rule: Rule, match: Match) -> Proposal:
    draft = builder.draft
    names = {name: _wrapped(builder, value) for name, value in match.names.items()}
    for text, condition in rule.compiled.conditions:
        try:
            holds = condition(builder, names)
        except Error as error:
            raise Declined(error.cause) from None  # such as an axis that this tensor lacks
        if not holds:
            raise Declined(f"{quote(text)} does not hold")
    built = rule.compiled.build(builder, names)
    if built is None:
        raise Declined("the rule does not apply")
    results: dict[str, str] = {}
    for old, new in (built if isinstance(built, Mapping) else pair_up(builder, built)).items():
        if not isinstance(new, Value):
            raise Error(f"{old} is replaced by {quote(new)}, which is not a tensor")
        if new.name != old.name:
            kept = old.name in draft.outputs and (new.name in results.values() or not _can_be_renamed(new))
            if kept and old.op == "identity" and old.node.inputs[0] == new.name:
                raise Declined("the output's name must be kept")
            results[old.name] = builder.identity(new).name if kept else new.name
    nodes = {node.name: node for node in (*match.nodes, *map(draft.producer, results))}
    return Proposal(tuple(nodes.values()), results)


def _wrapped(builder: Builder, value: Any) -> Any:
    if isinstance(value, Tensor):
        return builder.value(value.name)
    return tuple(_wrapped(builder, item) for item in value) if type(value) is tuple else value


def _can_be_renamed(value: Value) -> bool:
    """Sources are told apart by their names, which also seed the values that `verify` draws."""
    draft, node = value.builder.draft, value.node
    return node.name in draft.made or not (node.op.family == "source" or value.name in draft.outputs)


def _check(draft: Draft, rule: Rule, proposal: Proposal) -> None:
    nodes, results = proposal
    if not results:
        raise Declined("it changes nothing")
    for old, new in results.items():
        _check_type(old, draft.tensors[old].type, draft.tensors[new].type, respells=rule.respells)
        if draft.is_stored(new) and not draft.is_stored(old) and any(map(is_raising, draft.readers(old))):
            raise Declined(_STORED)
    raised = {node.outputs[0].name for node in nodes if is_raising(node)}
    if any(is_lowering(node) and node.inputs[0] in raised and draft.is_stored(node.inputs[0]) for node in nodes):
        raise Declined(_STORED)
    if len({node.stage for node in nodes}) > 1:
        raise Declined("its nodes are in different pipeline stages")
    if draft.assumed_more and not rule.assumes:
        raise Declined(f"it would have to assume {next(reversed(draft.sizes.constraints))}")
    if draft.depends(results.values(), on=list(results)):
        raise Declined("the replacement reads what it replaces, which would make a cycle")


def _check_type(name: str, old: TensorType, new: TensorType, *, respells: bool) -> None:
    if old[:3] == new[:3]:
        return
    hint = "a rule must keep the shape and the type of each tensor that it replaces"
    shapes = f"the shape of {quote(name)} from {spell_shape(old.shape)} to {spell_shape(new.shape)}"
    if None in (old.dtype, new.dtype, old.shape, new.shape):
        raise Declined(f"the shape or the type of {quote(name)} is unknown")
    if old.dtype != new.dtype:
        raise Error(f"it changes the type of {quote(name)} from {old.dtype} to {new.dtype}", hint=hint)
    if len(old.dims) != len(new.dims) or not all(map(same_size, old.dims, new.dims)):
        raise Error(f"it changes {shapes}", hint=hint)
    if old.shape != new.shape and not respells:
        raise Declined(f"it would respell {shapes}")
    if old.parallel != new.parallel:
        raise Declined(f"it would change {quote(name)} from {old.degrees} to {new.degrees}")
