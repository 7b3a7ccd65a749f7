"""Binary series-parallel trees. `to_nary` turns them back, and every traversal in `tree` takes them."""

from __future__ import annotations

from functools import reduce
from typing import Literal, TypeAlias, get_args

from ffcli.errors import unknown
from ffcli.sp.tree import Composition, L, Tree, fold, to_nary

Associativity: TypeAlias = Literal["left", "right"]


class _Pair(Composition[L]):
    __slots__ = ()

    def __init__(self, left: Tree[L], right: Tree[L]) -> None:
        super().__init__(left, right)

    @property
    def left(self) -> Tree[L]:
        return self.children[0]

    @property
    def right(self) -> Tree[L]:
        return self.children[1]


class BinarySeries(_Pair[L]):
    """`left`, then `right`."""

    __slots__ = ()
    kind = "series"


class BinaryParallel(_Pair[L]):
    """`left` beside `right`."""

    __slots__ = ()
    kind = "parallel"


def to_binary(tree: Tree[L], associativity: Associativity = "right") -> Tree[L]:
    """Any tree in pairs: `a b c` becomes `(a b) c` if left-associative, and `a (b c)` if right."""
    if associativity not in get_args(Associativity):
        raise unknown("associativity", associativity, get_args(Associativity))

    def branch(node: Composition[L], children: list[Tree[L]]) -> Tree[L]:
        pair = BinarySeries if node.kind == "series" else BinaryParallel
        if associativity == "left":
            return reduce(pair, children)
        return reduce(lambda right, left: pair(left, right), reversed(children))

    return fold(to_nary(tree), lambda leaf: leaf, branch)
