"""The ways in which an operator's work can be divided, read from its factors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ffcli.ir.dim import Dim, exact_quotient, product
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op
from ffcli.ir.tensor import OMITTED, Role, Shape, TensorType

#: For each dimension of one tensor, its factors, outermost first.
Term: TypeAlias = tuple[tuple[str, ...], ...]

WHOLE = "_"
COPY = "copy"


class Split(NamedTuple):
    """One way to divide the work: the role that each operand and output then has.

    Its name is a factor's, `sumN` for partial sums in the Nth linear group, or `copy`.
    """

    name: str
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    #: The factor's size. None for the splits that divide no work.
    size: Dim | None = None


@dataclass(frozen=True)
class Splits:
    """Every split of one node, outer factors ahead of inner ones."""

    operands: tuple[Term, ...]
    outputs: tuple[Term, ...]
    allowed: Mapping[str, Split]
    #: Splits that would be sound if the result could be partial sums, and what prevents that.
    barred: Mapping[str, Split]
    barrier: str | None

    def outer(self, name: str) -> set[str]:
        """The factors that must be fully split before this one may be."""
        return self._outer.get(name, set())

    @cached_property
    def _outer(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for term in (*self.operands, *self.outputs):
            for factors in term:
                for index, name in enumerate(factors[1:], 1):
                    found.setdefault(name, set()).update(factors[:index])
        return found

    def contiguous(self, degrees: Mapping[str, int]) -> bool:
        """Whether splitting by these degrees leaves every slice in one block."""
        return not self.scattered(degrees)

    def scattered(self, degrees: Mapping[str, int]) -> list[str]:
        """The factors that are split although one outside them is not split fully."""
        if not self._outer:
            return []
        full = {name for name, split in self.allowed.items() if degrees.get(name, 1) == split.size}
        return [name for name, degree in degrees.items() if degree > 1 and not self.outer(name) <= full]


def splits_of(op: Op, operands: Sequence[TensorType], outputs: Sequence[TensorType]) -> Splits:
    tensors = (*operands, *outputs)
    present = (*(tensor for tensor in operands if tensor != OMITTED), *outputs)
    rule = op.factors(*operands) if all(tensor.shape is not None for tensor in present) else None
    shapes = [tensor.shape or () for tensor in tensors]
    terms, sizes = _bind(rule, shapes, len(operands)) if rule else ([((WHOLE,),) * len(s) for s in shapes], {})
    rule = rule or Factors("")
    ins, outs = tuple(terms[: len(operands)]), tuple(terms[len(operands) :])

    found = []
    for name, size in sizes.items():
        inputs, results = ([_axis_of(name, term) for term in side] for side in (ins, outs))
        if all(axis is None for axis in inputs):
            continue  # nothing to divide: each task would make its slice from the same operands
        if None not in results:
            found.append(Split(name, _roles(inputs, ()), _roles(results, ()), size))
        elif all(axis is None for axis in results):
            found.append(Split(name, _roles(inputs, rule.bias), _all("sum", outs), size))
    for number, group in enumerate(rule.linear):
        found.append(Split(f"sum{number}", _roles([None] * len(ins), [*group, *rule.bias]), _all("sum", outs)))
    found.append(Split(COPY, _all("copy", ins), _all("copy", outs)))

    barrier = rule.then or ("bool" if any(tensor.dtype == "bool" for tensor in outputs) else None)
    barred = {split.name: split for split in found if barrier and "sum" in split.outputs}
    return Splits(ins, outs, {s.name: s for s in found if s.name not in barred}, barred, barrier)


def _all(role: Role, tensors: Sequence[Term]) -> tuple[Role, ...]:
    return (role,) * len(tensors)


def _roles(axes: Sequence[int | None], summed: Sequence[int]) -> tuple[Role, ...]:
    sums = set(summed)
    return tuple(axis if axis is not None else "sum" if i in sums else "copy" for i, axis in enumerate(axes))


def _axis_of(name: str, term: Term) -> int | None:
    return next((axis for axis, factors in enumerate(term) if name in factors), None)


def _bind(rule: Factors, shapes: Sequence[Shape], operands: int) -> tuple[list[Term], dict[str, Dim]]:
    """Each tensor's factors, and the size of each factor that can be split."""
    before, after = (side.split(",") for side in rule.spec.split("->"))
    texts = before[:operands] + after[: len(shapes) - operands]
    terms = [_term(text, len(shape)) for text, shape in zip(texts, shapes, strict=True)]
    # A dimension of size 1 is broadcast, and has no factor.
    terms = [tuple(() if n == 1 else f for f, n in zip(t, s, strict=True)) for t, s in zip(terms, shapes, strict=True)]
    dimensions = [pair for t, s in zip(terms, shapes, strict=True) for pair in zip(t, s, strict=True) if pair[0]]

    sizes = dict(rule.sizes)
    for factors, size in sorted(dimensions, key=lambda pair: len(pair[0])):
        missing = [name for name in factors if name not in sizes]
        if len(missing) == 1 and missing != [WHOLE]:
            rest = product(sizes[name] for name in factors if name in sizes)
            if (quotient := exact_quotient(size, rest)) is not None:
                sizes[missing[0]] = quotient
    # Where sizes differ, or might, the tensors' slices would not line up.
    unsure = {
        name
        for factors, size in dimensions
        if WHOLE not in factors and size != product(sizes.get(name, 0) for name in factors)
        for name in factors
    }
    terms = [tuple(tuple(name for name in f if sizes.get(name) != 1) for f in term) for term in terms]
    names = dict.fromkeys(name for term in terms for factors in term for name in factors)
    return terms, {name: sizes[name] for name in names if name in sizes and name not in unsure}


def _term(text: str, rank: int) -> Term:
    tokens = re.findall(r"\([^)]*\)|[^\s()]+", text)
    if "..." in tokens:  # numbered from the right, as broadcasting lines them up
        tokens[:1] = [f".{place}" for place in reversed(range(rank - len(tokens) + 1))]
    return tuple(tuple(token.strip("()").split()) for token in tokens)
