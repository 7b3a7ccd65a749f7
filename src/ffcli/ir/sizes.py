"""What shape rules may ask of sizes, and the record of what had to be assumed.

With symbols, a rule's demand such as `a == b` has three answers. It holds for all values, and nothing happens. It
holds for none, and the node is an error. Or it is undecided, and inference goes on with the demand recorded as a
constraint, in its simplest form, unless those on record imply it. PyTorch's guards on dynamic shapes are the same idea.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice

from ffcli.errors import Error, Mismatch
from ffcli.ir import dim
from ffcli.ir.constraints import (
    Condition,
    Constraint,
    any_of,
    broadcastable,
    cancelled,
    complexity,
    conjuncts,
    equality,
    implies,
    simplest,
)
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.tensor import Shape, spell_shape

#: How many of the latest sizes are tried as evidence in one comparison.
MAX_EVIDENCE = 12
#: How many values of a symbol one observation may rule out.
MAX_RULED_OUT = 16
#: How many of a symbol's constraints are asked whether they imply a new one.
MAX_PREMISES = 32
#: A size that is past any window or padding.
LARGE = 1 << 16


class Sizes:
    """Answers a shape rule's demands: met, refused with the rule's `cause`, or noted as a constraint."""

    def __init__(self, stem: str = "u") -> None:
        self.constraints: dict[Condition, None] = {}
        #: Symbols that stand for sizes which depend on data, in the order that they were made.
        self.fresh_symbols: list[str] = []
        #: Whether the model was written with `//`, and its exporter took the dividends not to be negative.
        self.divisions_floor = False
        self._taken: set[str] = set()
        self._stem = stem
        self._next = 0
        self._seen: set[Expr] = set()
        # Formulas that cannot be negative only because a tensor has that size, by the symbols in them.
        self._evidence: dict[frozenset[str], dict[Expr, None]] = {}
        # The least value that those leave each symbol.
        self._least: dict[str, int] = {}
        # The constraints, each under the first of its symbols. A rewrite may have taken some back since.
        self._by_symbol: dict[str, list[Condition]] = {}

    def scratch(self) -> Sizes:
        """A record for a part that may never run. It assumes nothing here, and its fresh symbols are its own."""
        inner = Sizes(f"?{self._stem}")
        inner._evidence = {names: dict(known) for names, known in self._evidence.items()}
        inner._least = dict(self._least)
        return inner

    def observe(self, size: Dim) -> None:
        """Note that a formula is not negative, as when a tensor has that size."""
        if not isinstance(size, Expr) or size in self._seen:
            return
        self._seen.add(size)
        if dim.at_most(0, size) or not isinstance(least := size // dim.stride(size), Expr):
            return
        self._evidence.setdefault(least.symbols, {})[least] = None
        if len(least.symbols) == 1:
            (name,) = least.symbols
            self._least[name] = _first_fit(least, name, self._least.get(name, 0))

    def at_most(self, a: Dim, b: Dim) -> bool | None:
        """Whether `a <= b`, given what has been observed."""
        verdict, gap = dim.at_most(a, b), b - a
        if verdict is not None or not self._evidence or isinstance(gap, int):
            return verdict
        gap //= dim.stride(gap)
        known = self._evidence.get(dim.symbols([gap]), {})
        if gap in known or -gap - 1 in known:
            return gap in known
        raised = {name: dim.symbol(name) + self._least[name] for name in dim.symbols([gap]) if self._least.get(name)}
        if raised and (verdict := dim.at_most(0, dim.substitute(gap, raised))) is not None:
            return verdict
        for size in islice(reversed(known), MAX_EVIDENCE):
            if (holds := dim.at_most(size, gap)) or dim.at_most(size, -gap - 1):
                return bool(holds)
        return None

    def unless_empty(self, least: int, size: Dim) -> bool:
        """Whether `size >= least`. If only a symbol that is 0 stands in the way, that is assumed and listed."""
        return self._given_symbols_from(1, least, size)

    def can_floor(self, dividend: Dim) -> bool:
        """Whether a division that rounds towards zero rounds down here: its dividend is not negative."""
        return self._given_symbols_from(LARGE if self.divisions_floor else 1, 0, dividend)

    def _given_symbols_from(self, start: int, least: int, size: Dim) -> bool:
        if (verdict := self.at_most(least, size)) is not None:
            return verdict
        offset = sum(coefficient for monomial, coefficient in dim.terms(size) if not monomial)
        assumption = Constraint(size - offset, ">=", least - offset)
        raised = {name: dim.symbol(name) + start for name in dim.symbols([size])}
        missing = [part for part in conjuncts(assumption) if not part.holds and not self.implies(part)]
        if missing and not dim.at_most(least, dim.substitute(size, raised)):
            return False
        for part in missing:
            self.assume(part)
        self.observe(size - least)
        return True

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """The lesser of two sizes, simplified by what has been observed."""
        return a if self.at_most(a, b) else b if self.at_most(b, a) else dim.minimum(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        """The greater of two sizes, simplified by what has been observed."""
        return a if self.at_most(b, a) else b if self.at_most(a, b) else dim.maximum(a, b)

    def reserve(self, names: Iterable[str]) -> None:
        """Keep fresh symbols away from these names."""
        self._taken.update(names)

    def fresh(self) -> Expr:
        """A new symbol, for a size that depends on the values in a tensor."""
        while (name := f"{self._stem}{self._next}") in self._taken:
            self._next += 1
        self._taken.add(name)
        self.fresh_symbols.append(name)
        return dim.symbol(name)

    def assume(self, condition: Condition) -> None:
        """Record a condition as it is written, as when it comes from a file or from the graph being rewritten."""
        if condition not in self.constraints:
            self.constraints[condition] = None
            self._by_symbol.setdefault(min(condition.symbols, default=""), []).append(condition)

    def require(self, condition: Condition, cause: str, hint: str | None = None) -> None:
        """Refuse a condition that cannot hold, and record the simplest form of one that may."""
        if not self._may_hold(condition):
            raise Error(cause, hint=hint)

    def _may_hold(self, condition: Condition) -> bool:
        if (holds := condition.holds) is not None:
            return holds
        if condition in self.constraints:
            return True
        for part in _plain_parts(condition):
            if (holds := part.holds) is False:
                return False
            if holds is None and not self.implies(part):
                self.assume(part)
        return True

    def implies(self, condition: Condition) -> bool:
        """Whether a condition can be shown to follow from those on record."""
        return condition in self.constraints or _follows(condition, list(self._premises(condition)))

    def _premises(self, condition: Condition) -> Iterator[Condition]:
        """The other constraints on record that have no symbol but this condition's."""
        names = condition.symbols
        for name in sorted(names):
            for known in self._by_symbol.get(name, [])[-MAX_PREMISES:]:
                if known != condition and known in self.constraints and known.symbols <= names:
                    yield known

    def summary(self) -> tuple[Condition, ...]:
        """The constraints as a graph lists them: those on one symbol merged, and none that the others imply."""
        groups: dict[object, list[Condition]] = {}
        for condition in self.constraints:
            mergeable = len(condition.symbols) == 1 and not _is_bound(condition)
            groups.setdefault(condition.symbols if mergeable else condition, []).append(condition)
        result = Sizes()
        for group in groups.values():
            merged = _on_one_symbol(group, self._least_value(group[0]))
            for condition in merged if all(part.options for part in merged) else group:
                result.assume(condition)
        for condition in list(result.constraints)[::-1]:
            if _follows(condition, list(result._premises(condition))):
                del result.constraints[condition]
        return tuple(result.constraints)

    def _least_value(self, condition: Condition) -> int:
        """The least that a condition's first symbol can be, by the sizes of tensors and by the bounds on record."""
        name = min(condition.symbols, default="")
        least = self._least.get(name, 0)
        for known in self._premises(condition):
            if isinstance(known, Constraint) and known.is_bound and isinstance(known.right, int):
                least = max(least, known.right)
        return least

    def equal(self, a: Dim, b: Dim, cause: str, hint: str | None = None) -> Dim:
        """Demand `a == b`, and return the simpler of the two."""
        if a == b:
            return a
        if not self._may_hold(equality(a, b)):
            raise Mismatch(cause, (a, b), hint=hint)
        return min(a, b, key=complexity)

    def at_least(self, a: Dim, b: Dim, cause: str) -> None:
        """Demand `a >= b`."""
        if not self._may_hold(Constraint(a, ">=", b)):
            raise Mismatch(cause, (a, b))

    def divide(self, a: Dim, b: Dim, cause: str, hint: str | None = None) -> Dim:
        """Demand that `b` divides `a`, and return the quotient."""
        if (quotient := dim.exact_quotient(a, b)) is not None:
            return quotient
        dividend, divisor = cancelled(a, b)
        if not self._may_hold(Constraint(dividend, "%", divisor)):
            raise Mismatch(cause, (a, b), hint=hint)
        return dividend // divisor

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's broadcasting. Demands that sizes which meet are equal, or that one of them is 1."""
        distinct = set(shapes) - {()}
        if len(distinct) <= 1:
            return distinct.pop() if distinct else ()
        result = broadcast(*shapes)
        for axis in range(-len(result), 0) if any(map(dim.symbols, distinct)) else ():
            meeting = dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1)
            for a, b in combinations(meeting, 2):
                members = dict.fromkeys([*self._broadcast_from(a), *self._broadcast_from(b)])
                if not all(self._may_hold(broadcastable(*pair)) for pair in combinations(members, 2)):
                    raise _cannot_broadcast(a, b, axis)
        return result

    def broadcast_to(self, shape: Shape, target: Shape, what: str) -> Shape:
        """One-way broadcasting, as of a bias: each size of `shape` must be 1 or that of `target`, which is returned."""
        cause = f"{what} has shape {spell_shape(shape)}, which cannot be broadcast to {spell_shape(target)}"
        if len(shape) > len(target):
            raise Error(cause)
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if size not in (1, wanted):
                self.require(any_of([equality(size, wanted), Constraint(size, "==", 1)]), cause)
        return target

    def _broadcast_from(self, size: Dim) -> Sequence[Dim]:
        """The sizes that were broadcast together to give `size`. What suits each of those suits it."""
        members = dim.arguments(size, "max")
        for pair in combinations(members, 2):
            needed = broadcastable(*pair)
            if not all(isinstance(member, Expr) for member in pair) or needed.holds is not None:
                return (size,)
            if not all(map(self.implies, _plain_parts(needed))):
                return (size,)
        return members


def _plain_parts(condition: Condition) -> Iterator[Condition]:
    """A condition in its simplest form, which may be several that must all hold."""
    for part in conjuncts(simplest(condition)):
        yield from _on_one_symbol([part])


def _is_bound(condition: Condition) -> bool:
    return isinstance(condition, Constraint) and condition.is_bound


def _on_one_symbol(conditions: Sequence[Condition], least: int = 0) -> Sequence[Condition]:
    """Conditions restated by solving them, if they have one symbol and could be any plainer."""
    first = conditions[0]
    if len(first.symbols) != 1 or (len(conditions) == 1 and _is_bound(first)):
        return conditions
    from ffcli.ir.solutions import restated  # few models need it

    return restated(conditions, least)


def _follows(condition: Condition, premises: Sequence[Condition]) -> bool:
    if any(implies(simplest(premise), condition) for premise in premises):
        return True
    if not premises or len(condition.symbols) != 1 or all(map(_is_bound, [condition, *premises])):
        return False
    from ffcli.ir.solutions import covers, solve

    wanted = solve((condition,))
    known = solve(tuple(premises)) or solve(tuple(premise for premise in premises if not _is_bound(premise)))
    return wanted is not None and known is not None and covers(wanted, known)


def _first_fit(size: Expr, name: str, start: int) -> int:
    """A value of a size's one symbol, below which the size is negative or divides by zero."""
    for value in range(start, start + MAX_RULED_OUT):
        with suppress(Error):
            if dim.at_most(0, dim.substitute(size, {name: value})):
                return value
    return start + MAX_RULED_OUT


def broadcast(*shapes: Shape) -> Shape:
    """The shape that broadcasting gives, where two undecided sizes give their maximum.

    It records nothing, so a shape rule calls `Sizes.broadcast` instead.
    """
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_size(result[axis], size, axis - rank)
    return tuple(result)


def _broadcast_size(a: Dim, b: Dim, axis: int) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if dim.equal(*cancelled(a, b)) is dim.equal(a, 1) is dim.equal(b, 1) is False:
        raise _cannot_broadcast(a, b, axis)
    return a if isinstance(a, int) else b if isinstance(b, int) else dim.maximum(a, b)


def _cannot_broadcast(a: Dim, b: Dim, axis: int) -> Mismatch:
    cause = f"sizes {a} and {b} cannot be broadcast together (axis {axis})"
    return Mismatch(cause, (a, b), hint="along each axis, counted from the last, sizes must be equal or 1")
