"""Series-parallel trees, n-ary and binary, and the loops that traverse them however deep they are.

A tree is a leaf (any hashable value that is not a `Composition`) or a composition of trees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, cast, get_args

from ffcli.errors import Error, unknown

L = TypeVar("L")
R = TypeVar("R")
Kind: TypeAlias = Literal["series", "parallel"]
Event: TypeAlias = Literal["enter", "leaf", "exit"]


class Composition(Generic[L]):
    """An inner node: an immutable value. Equality ignores the order of parallel children."""

    __slots__ = ("_children",)
    kind: ClassVar[Kind]

    def __init__(self, *children: Tree[L]) -> None:
        self._children = children

    @property
    def children(self) -> tuple[Tree[L], ...]:
        """The subtrees, in order."""
        return self._children

    def _fingerprint(self, number: Callable[[object], int]) -> int:
        def branch(node: Composition[L], below: list[int]) -> int:
            return number((type(node), *(sorted(below) if node.kind == "parallel" else below)))

        return fold(self, lambda leaf: number((None, leaf)), branch)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Composition):
            return NotImplemented
        seen: dict[object, int] = {}

        def number(key: object) -> int:
            return seen.setdefault(key, len(seen))

        return self is other or self._fingerprint(number) == other._fingerprint(number)

    def __hash__(self) -> int:
        return self._fingerprint(hash)

    def __repr__(self) -> str:
        return spell(self, repr, lambda node: f"{type(node).__name__}(", ")")

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying and pickling recurse, so they are given a flat list.
        steps = [
            (None, item) if event == "leaf" else (type(item), len(item.children))
            for event, item in walk(self)
            if event != "enter"
        ]
        return _from_postfix, (steps,)


Tree: TypeAlias = L | Composition[L]


class _Flat(Composition[L]):
    __slots__ = ()

    def __init__(self, *children: Tree[L]) -> None:
        if len(children) < 2 or type(self) in map(type, children):
            raise Error(f"a {self.kind} needs two or more children, none of them a {self.kind}")
        self._children = children


class Series(_Flat[L]):
    """Two or more children that run one after another. None is a `Series`."""

    __slots__ = ()
    kind = "series"


class Parallel(_Flat[L]):
    """Two or more children with no order among them. None is a `Parallel`."""

    __slots__ = ()
    kind = "parallel"


def walk(tree: Tree[Any]) -> Iterator[tuple[Event, Any]]:
    """Depth first, left to right: `("enter", composition)`, `("leaf", value)`, `("exit", composition)`."""
    stack: list[tuple[Composition[Any] | None, Iterator[Any]]] = [(None, iter((tree,)))]
    while stack:
        parent, rest = stack[-1]
        for child in rest:
            if isinstance(child, Composition):
                yield "enter", child
                stack.append((child, iter(child._children)))
                break
            yield "leaf", child
        else:
            stack.pop()
            if parent is not None:
                yield "exit", parent


def fold(tree: Tree[L], leaf: Callable[[L], R], branch: Callable[[Composition[L], list[R]], R]) -> R:
    """Combine from the leaves up: `branch` gets a composition and the values of its children."""
    values: list[R] = []
    for event, item in walk(tree):
        if event == "leaf":
            values.append(leaf(item))
        elif event == "exit":
            count = len(item.children)
            values[-count:] = [branch(item, values[-count:])]
    return values[0]


def spell(tree: Tree[L], leaf: Callable[[L], str], opening: Callable[[Composition[L]], str], end: str) -> str:
    """One line of text, with commas between children. Joining strings in a `fold` would be quadratic."""
    words = []
    comma = ""
    for event, item in walk(tree):
        words.append(end if event == "exit" else comma + (leaf if event == "leaf" else opening)(item))
        comma = "" if event == "enter" else ", "
    return "".join(words)


def leaves(tree: Tree[L]) -> list[L]:
    """From left to right, which is an order that they may run in."""
    return [item for event, item in walk(tree) if event == "leaf"]


def map_leaves(tree: Tree[L], replace: Callable[[L], R]) -> Tree[R]:
    """The same tree with other leaves."""

    def branch(node: Composition[Any], children: list[Tree[R]]) -> Tree[R]:
        return type(node)(*children)

    return fold(tree, replace, branch)


def critical_path(tree: Tree[L], cost: Callable[[L], float]) -> float:
    """The time that the tree takes when parallel children all run at once."""

    def branch(node: Composition[L], below: list[float]) -> float:
        return sum(below) if node.kind == "series" else max(below)

    return fold(tree, cost, branch)


def to_nary(tree: Tree[L]) -> Tree[L]:
    """The flat tree of `Series` and `Parallel` that orders the leaves as `tree` does."""
    done: list[Tree[L]] = []
    # For each open composition: its kind, and where its children start unless they join its parent's.
    stack: list[tuple[Kind | None, int | None]] = [(None, None)]
    for event, item in walk(tree):
        if event == "leaf":
            done.append(item)
        elif event == "enter":
            stack.append((item.kind, None if item.kind == stack[-1][0] else len(done)))
        elif (start := stack.pop()[1]) is not None:
            done[start:] = [(Series if item.kind == "series" else Parallel)(*done[start:])]
    return done[0]


def pruned(tree: Tree[L], replace: Callable[[L], R | None]) -> Tree[R] | None:
    """The flat tree with other leaves, less those that are replaced by None. None if no leaf is left."""

    def branch(node: Composition[L], below: list[Tree[R] | None]) -> Tree[R] | None:
        kept = [child for child in below if child is not None]
        return compose(node.kind, kept) if kept else None

    found = fold(tree, replace, branch)
    return None if found is None else to_nary(found)


def _from_postfix(steps: Iterable[tuple[Any, Any]]) -> Composition[Any]:
    done: list[Any] = []
    for make, value in steps:
        if make is None:
            done.append(value)
        else:
            done[-value:] = [make(*done[-value:])]
    return cast("Composition[Any]", done[0])


class _LooseSeries(Composition[L]):
    __slots__ = ()
    kind = "series"


class _LooseParallel(Composition[L]):
    __slots__ = ()
    kind = "parallel"


def compose(kind: Kind, children: Sequence[Tree[L]]) -> Tree[L]:
    """One or more trees as one, not yet flat: flattening at every step would take quadratic time."""
    if len(children) == 1:
        return children[0]
    return (_LooseSeries if kind == "series" else _LooseParallel)(*children)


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
