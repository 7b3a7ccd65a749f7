"""Sizes as the exported model computes them.

A graph here holds a symbolic size as a formula in an attribute, and ONNX needs nodes that work it out. An exporter
recomputes it at every use, from whichever tensor was at hand. Since equal formulas are equal sizes, each is found once
here: read off the first tensor that has it, or else computed from those that can be read.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ffcli.errors import Error
from ffcli.formats.onnx.writing.emitter import Computed, Emitter
from ffcli.ir import dim
from ffcli.ir.dim import Atom, Dim, Expr, Monomial
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape


class RuntimeSizes:
    """Makes the tensors that hold sizes, from the shapes of the tensors written so far."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        #: What the shapes so far show of the formulas' signs.
        self.facts = Sizes()
        self._shapes: dict[Shape, str] = {}
        #: The shape and the axis where each formula is first seen.
        self._places: dict[Expr, tuple[Shape, int]] = {}
        #: By the formula and the rank, which is 0 or 1.
        self._tensors: dict[tuple[Expr, int], str] = {}
        self._vectors: dict[Shape, str] = {}

    def note(self, name: str, shape: Shape | None) -> None:
        """Record that a tensor of this shape has been written."""
        if shape is None or shape in self._shapes:
            return
        self._shapes[shape] = name
        for axis, size in enumerate(shape):
            if isinstance(size, Expr) and size not in self._places:
                self._places[size] = shape, axis
                self.facts.observe(size)

    def is_at_hand(self, sizes: Shape) -> bool:
        """Whether a vector of these sizes has been made, or is some tensor's shape."""
        return sizes in self._vectors or sizes in self._shapes

    def can_read(self, size: Dim) -> bool:
        """Whether a size is a number or that of some tensor, so that it takes no arithmetic."""
        return isinstance(size, int) or size in self._places

    def scalar(self, size: Dim) -> Any:
        """A size as a parameter: a number, or a tensor of no dimensions."""
        return size if isinstance(size, int) else Computed(self._tensor(size, 0))

    def vector(self, sizes: Sequence[Dim]) -> Any:
        """Sizes as a parameter: numbers, or a tensor of one dimension."""
        sizes = tuple(sizes)
        if all(isinstance(size, int) for size in sizes):
            return sizes
        if sizes not in self._vectors:
            self._vectors[sizes] = self._vector(sizes)
        return Computed(self._vectors[sizes])

    def _vector(self, sizes: Shape) -> str:
        if sizes in self._shapes:
            return self._shape(sizes)
        parts = []
        for fixed, group in groupby(sizes, lambda size: isinstance(size, int)):
            run = tuple(group)
            if fixed:
                parts.append(self.emitter.tensor(run))
            elif run[1:] and run in self._shapes and not self._are_made(run):
                parts.append(self._shape(run))
            else:
                parts += [self._tensor(size, 1) for size in run]
        return parts[0] if len(parts) == 1 else self.emitter.helper("Concat", *parts, axis=0)

    def _are_made(self, sizes: Shape) -> bool:
        return all((size, 1) in self._tensors for size in sizes)

    def _shape(self, shape: Shape) -> str:
        return self.emitter.helper("Shape", self._shapes[shape], dtype="int64")

    def _tensor(self, size: Dim, rank: int) -> str:
        if isinstance(size, int):
            return self.emitter.tensor([size] if rank else size)
        if (size, rank) not in self._tensors:
            if (size, 1 - rank) in self._tensors:
                made = self.emitter.helper("Unsqueeze" if rank else "Squeeze", self._tensors[size, 1 - rank], axes=(0,))
            elif size in self._places:
                made = self._read(*self._places[size], rank)
            else:
                made = self._polynomial(size, rank)
            self._tensors[size, rank] = made
        return self._tensors[size, rank]

    def _read(self, shape: Shape, axis: int, rank: int) -> str:
        emitter = self.emitter
        if rank and len(shape) == 1:
            return self._shape(shape)
        if rank and emitter.opset >= 15:
            return emitter.helper("Shape", self._shapes[shape], dtype="int64", start=axis, end=axis + 1)
        return emitter.helper("Gather", self._shape(shape), emitter.tensor([axis] if rank else axis))

    def _apply(self, kind: str, rank: int, *sizes: Dim) -> str:
        return self.emitter.helper(kind, *(self._tensor(size, rank) for size in sizes))

    def _polynomial(self, size: Expr, rank: int) -> str:
        """One step from simpler formulas, and if it can be, from one that is known already."""
        for known in self._known_alike(size, rank):
            if isinstance(gap := size - known, int):
                return self._apply("Add", rank, known, gap)
            if isinstance(factor := dim.exact_quotient(size, known), int):
                return self._apply("Mul", rank, known, factor)
        if len(size.terms) > 1:
            monomial, coefficient = size.terms[-1]
            last = _formula(monomial) * coefficient
            if coefficient < 0 and monomial:
                return self._apply("Sub", rank, size - last, -last)
            if size.terms[0][1] < 0 and len(size.terms) == 2:
                return self._apply("Sub", rank, last, last - size)
            return self._apply("Add", rank, size - last, last)
        ((monomial, coefficient),) = size.terms
        if coefficient != 1:
            return self._apply("Mul", rank, _formula(monomial), coefficient)
        if len(monomial) > 1:
            return self._apply("Mul", rank, _formula(monomial[:-1]), _formula(monomial[-1:]))
        return self._atom(monomial[0], rank)

    def _known_alike(self, size: Expr, rank: int) -> list[Expr]:
        """The formulas in the same symbols that have been computed, and then those that can be read."""
        made = [known for known, known_rank in self._tensors if known_rank == rank]
        return [known for known in (*made, *self._places) if known.symbols == size.symbols]

    def _atom(self, atom: Atom, rank: int) -> str:
        if atom.kind == "symbol":
            return self._solved(dim.symbol(atom.text), rank)
        if atom.kind != "//":
            return self._apply(atom.kind.title(), rank, *atom.args)
        dividend, divisor = atom.args
        if self.facts.at_most(0, dividend) and self.facts.at_most(0, divisor):
            return self._apply("Div", rank, dividend, divisor)
        # Div rounds towards zero, and Mod has the sign of the divisor.
        multiple = self.emitter.helper("Sub", self._tensor(dividend, rank), self._apply("Mod", rank, dividend, divisor))
        return self.emitter.helper("Div", multiple, self._tensor(divisor, rank))

    def _solved(self, symbol: Expr, rank: int) -> str:
        """A symbol that is no tensor's size by itself, as `past` where only `past + seq` and `seq` are."""
        for size in self._places:
            for monomial, coefficient in size.terms:
                if _formula(monomial) is not symbol:
                    continue
                rest = size - coefficient * symbol
                if all(dim.symbol(name) in self._places for name in dim.symbols([rest])):
                    multiple = self._apply("Sub", rank, size, rest) if rest else self._tensor(size, rank)
                    if coefficient == 1:
                        return multiple
                    return self.emitter.helper("Div", multiple, self._tensor(coefficient, rank))
        raise Error(
            f"it needs the size {symbol}, which the shape of no input or earlier tensor gives",
            hint=f"add --dim {symbol}=N",
        )


def _formula(monomial: Monomial) -> Dim:
    """The product of some atoms."""
    factors: list[Dim] = []
    for atom in monomial:
        if atom.kind == "symbol":
            factors.append(dim.symbol(atom.text))
        elif atom.kind == "//":
            factors.append(atom.args[0] // atom.args[1])
        else:
            factors.append((dim.minimum if atom.kind == "min" else dim.maximum)(*atom.args))
    return dim.product(factors)
