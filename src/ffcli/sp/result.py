"""What a decomposition gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

from ffcli.sp.dag import Node
from ffcli.sp.tree import Tree
from ffcli.text import quote

Method: TypeAlias = Literal["exact", "sources-first", "synchronize", "duplicate"]
METHODS: tuple[Method, ...] = get_args(Method)


class Comparison(NamedTuple):
    """One measure, of the graph and of its tree."""

    graph: float
    tree: float


class Witness(NamedTuple):
    """An N, which no SP graph has: paths a to c, a to d and b to d, and no other path among the four."""

    a: Node
    b: Node
    c: Node
    d: Node

    def __str__(self) -> str:
        a, b, c, d = map(quote, self)
        return f"paths lead from {a} to {c}, from {a} to {d} and from {b} to {d}, and no other joins these"


class Barrier(NamedTuple):
    """Added orderings: every node in `after` waits for every node in `before`."""

    before: tuple[Node, ...]
    after: tuple[Node, ...]


@dataclass(frozen=True)
class Decomposition:
    """A tree (`None` for an empty graph), the method that made it, and how it differs from the graph."""

    method: Method
    tree: Tree[Node] | None
    critical_path: Comparison
    work: Comparison
    witness: Witness | None = None
    added_orderings: tuple[Barrier, ...] = ()
