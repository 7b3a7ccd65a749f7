"""The tree of a graph's scopes, and the blocks in it that repeat."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ffcli.ir.graph import Node

#: What must be equal in two scopes' nodes for one scope to be a repeat of the other.
Likeness: TypeAlias = Callable[[Node], Hashable]


@dataclass(frozen=True, eq=False)
class Scope:
    """A scope's own nodes and inner scopes, in the order in which they first appear."""

    label: str
    depth: int
    members: list[Scope | Node] = field(default_factory=list)

    def nodes(self) -> Iterator[Node]:
        """All the nodes inside, at any depth."""
        pending = self.members[::-1]
        while pending:
            if isinstance(member := pending.pop(), Scope):
                pending += reversed(member.members)
            else:
                yield member

    @property
    def path(self) -> tuple[str, ...]:
        return next(self.nodes()).scope[: self.depth] if self.depth else ()


class Line(NamedTuple):
    """A line of an outline. A scope's members follow it, one level in."""

    level: int
    parent: Scope
    member: Scope | Node
    #: The later scopes that are like this one. They get no lines of their own.
    repeats: tuple[Scope, ...] = ()

    @property
    def label(self) -> str:
        """The member's name, less what the lines above it have said."""
        if isinstance(self.member, Scope):
            return ".".join(self.member.path[self.parent.depth :])
        return relative(self.member.name, self.member.scope[: self.parent.depth])


def relative(name: str, scope: tuple[str, ...]) -> str:
    """`name` without the leading parts that spell the scope, with dots or with slashes as exporters do."""
    rest = name
    for part in scope:
        inner = rest.lstrip("./")
        if not inner.startswith((f"{part}.", f"{part}/")):
            break
        rest = inner[len(part) + 1 :]
    return rest or name


def scope_tree(nodes: Iterable[Node]) -> Scope:
    root = Scope("", 0)
    inner: dict[tuple[Scope, str], Scope] = {}
    for node in nodes:
        scope = root
        for label in node.scope:
            if (scope, label) not in inner:
                inner[scope, label] = Scope(label, scope.depth + 1)
                scope.members.append(inner[scope, label])
            scope = inner[scope, label]
        scope.members.append(node)
    return root


def outline(root: Scope, likeness: Likeness | None) -> Iterator[Line]:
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


def _holds_one_scope(scope: Scope) -> bool:
    return len(scope.members) == 1 and isinstance(scope.members[0], Scope)


def _lines(parent: Scope, level: int, likeness: Likeness | None) -> list[Line]:
    """A run of repeats is scopes whose labels differ only in numbers, with no other scope between them."""
    runs: list[tuple[Scope | Node, list[Scope]]] = []
    first: Scope | None = None
    repeats: list[Scope] = []
    signature = lru_cache(maxsize=2)(_signature)

    def alike(a: Scope, b: Scope) -> bool:
        return likeness is not None and _stem(a) == _stem(b) and signature(a, likeness) == signature(b, likeness)

    for member in parent.members:
        if isinstance(member, Node):
            runs.append((member, []))
        elif first and alike(first, member):
            repeats.append(member)
        else:
            first, repeats = member, []
            runs.append((first, repeats))
    return [Line(level, parent, member, tuple(repeats)) for member, repeats in runs]


def _stem(scope: Scope) -> str:
    return re.sub(r"[._-]?\d+", "", scope.label)


def _signature(scope: Scope, likeness: Likeness) -> list[object]:
    """The nodes and their wiring, with tensors numbered as they are met so that names do not matter."""
    numbers: dict[str, int] = {}

    def wiring(node: Node) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in (*node.inputs, *(t.name for t in node.outputs))]

    return [(node.scope[scope.depth :], likeness(node), wiring(node)) for node in scope.nodes()]
