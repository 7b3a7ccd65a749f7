"""The tree of a graph's scopes, and its outline: that tree as indented lines, with repeated scopes listed once."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from ffcli.analysis.repeats import Listing
from ffcli.ir.graph import Node

#: What must be equal in two scopes' nodes for one scope to be a repeat of the other.
Likeness: TypeAlias = Callable[[Node], Hashable]


class Scoped(Protocol):
    """A node, or anything that stands for one."""

    @property
    def scope(self) -> tuple[str, ...]:
        """The scopes around it, outermost first."""


T = TypeVar("T", bound=Scoped)


@dataclass(frozen=True, eq=False)
class Scope(Generic[T]):
    """A scope's own nodes and inner scopes, in the order in which they first appear."""

    label: str
    depth: int
    members: list[Scope[T] | T] = field(default_factory=list)

    def nodes(self) -> Iterator[T]:
        """All the nodes inside, at any depth."""
        pending = self.members[::-1]
        while pending:
            member = pending.pop()
            if isinstance(member, Scope):
                pending += reversed(member.members)
            else:
                yield member

    @property
    def path(self) -> tuple[str, ...]:
        """Its label, after those of the scopes around it."""
        return next(self.nodes()).scope[: self.depth] if self.depth else ()


def scope_tree(nodes: Iterable[T], *, keep_order: bool = False) -> Scope[T]:
    """The root of the tree.

    A scope's nodes are gathered at its first one. With `keep_order` nothing moves, so a scope that other nodes
    interrupt, as they do a module that is called twice, is in the tree once for each of its parts.
    """
    root: Scope[T] = Scope("", 0)
    inner: dict[tuple[Scope[T], str], Scope[T]] = {}
    for node in nodes:
        scope = root
        for label in node.scope:
            child = inner.get((scope, label))
            if child is None or (keep_order and scope.members[-1] is not child):
                child = inner[scope, label] = Scope(label, scope.depth + 1)
                scope.members.append(child)
            scope = child
        scope.members.append(node)
    return root


def stem(label: str) -> str:
    """A name without its numbers, which is the same for `layers.0` and `layers.1`."""
    return re.sub(r"[._-]?\d+", "", label)


def relative(name: str, scope: Sequence[str]) -> str:
    """`name` without the leading parts that spell the scope, with dots or with slashes as exporters do."""
    rest = name
    for part in scope:
        inner = rest.lstrip("./")
        if not inner.startswith((f"{part}.", f"{part}/")):
            break
        rest = inner[len(part) + 1 :]
    return rest or name


class Line(NamedTuple):
    """A line of an outline. A scope's members follow it, one level in."""

    level: int
    parent: Scope[Node]
    member: Scope[Node] | Node
    #: The later scopes that are like this one. They get no lines of their own.
    repeats: tuple[Scope[Node], ...] = ()

    @property
    def label(self) -> str:
        """The member's name, less what the lines above it have said."""
        if isinstance(self.member, Scope):
            return ".".join(self.member.path[self.parent.depth :])
        return relative(self.member.name, self.member.scope[: self.parent.depth])


def outline(root: Scope[Node], likeness: Likeness | None) -> Iterator[Line]:
    """The tree from the top down, with repeats folded unless `likeness` is None.

    A scope that holds only one other shares its line.
    """
    pending = _lines(root, 0, likeness)[::-1]
    while pending:
        line = pending.pop()
        while isinstance(scope := line.member, Scope) and not line.repeats and _holds_one_scope(scope):
            line = line._replace(member=scope.members[0])
        yield line
        if isinstance(line.member, Scope):
            pending += reversed(_lines(line.member, line.level + 1, likeness))


def _holds_one_scope(scope: Scope[Node]) -> bool:
    return len(scope.members) == 1 and isinstance(scope.members[0], Scope)


def _lines(parent: Scope[Node], level: int, likeness: Likeness | None) -> list[Line]:
    """A scope can repeat another if their labels differ only in numbers, with no other scope between them."""
    later: dict[Scope[Node], tuple[Scope[Node], ...]] = {}
    if likeness is not None:
        scopes = [member for member in parent.members if isinstance(member, Scope)]
        for _, numbered in groupby(scopes, lambda scope: stem(scope.label)):
            for first, *rest in _repeated_scopes(list(numbered), likeness):
                later[first] = tuple(rest)
    hidden = {scope for rest in later.values() for scope in rest}
    lines = []
    for member in parent.members:
        if not isinstance(member, Scope):
            lines.append(Line(level, parent, member))
        elif member not in hidden:
            lines.append(Line(level, parent, member, later.get(member, ())))
    return lines


def _repeated_scopes(scopes: list[Scope[Node]], likeness: Likeness) -> list[list[Scope[Node]]]:
    if len(scopes) < 2:
        return []
    nodes: list[Node] = []
    bounds = [0]
    for scope in scopes:
        nodes += scope.nodes()
        bounds.append(len(nodes))
    kinds = [(node.scope[scopes[0].depth :], likeness(node)) for node in nodes]
    repeats = Listing.of_nodes(nodes, kinds).repeats(bounds, longest_period=1)
    return [scopes[repeat.start : repeat.stop] for repeat in repeats]
