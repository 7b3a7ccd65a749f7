"""The program's symbols as ours, and the check of inferred shapes against those that it records."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from random import Random

from ffcli.errors import Error
from ffcli.formats.pytorch.formulas import parse_formula
from ffcli.formats.pytorch.program import Program, SymbolicSize, TensorMeta
from ffcli.ir import dim
from ffcli.ir.constraints import Condition, Constraint
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dim_syntax import to_constraint
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import MAX_SIZE, Shape

#: PyTorch traces as if no size were 0 or 1, but lets a program run on those too.
_ASSUMED_LEAST = 2
_MAX_GUARDS = 1000
_INPUT_SIZE = re.compile(r"L\['(\w+)'\]\.size\(\)\[(\d{1,2})\]")


class Symbols:
    """A symbol of the inputs keeps its name, unless `names` has another. Any other one stands for a fresh size."""

    def __init__(self, program: Program, sizes: Sizes, names: Mapping[str, str]) -> None:
        self._sizes = sizes
        self._program = program
        self._ours: dict[str, Dim] = {}
        self._unreadable: dict[str, Dim] = {}
        self._examples: dict[str, int] = {}
        for formula in _input_sizes(program):
            size = parse_formula(formula.text)
            for name in sorted(dim.symbols([size])):
                self._ours[name] = dim.symbol(names.get(name, name))
            if isinstance(size, Expr) and size.text in size.symbols and formula.example is not None:
                self._examples[names.get(size.text, size.text)] = formula.example
        self._of_inputs = dict(self._ours)
        sizes.reserve(dim.symbols(self._ours.values()))

    @property
    def names(self) -> frozenset[str]:
        """All of our symbols so far."""
        return dim.symbols(self._of_inputs.values()).union(self._sizes.fresh_symbols)

    def size(self, recorded: int | SymbolicSize) -> Dim:
        """A recorded size in our symbols. One that no formula of ours gives is a fresh symbol."""
        if isinstance(recorded, int):
            return recorded
        size = parse_formula(recorded.text)
        if size is None:
            if recorded.text not in self._unreadable:
                self._unreadable[recorded.text] = self._sizes.fresh()
            return self._unreadable[recorded.text]
        for name in sorted(dim.symbols([size]) - self._ours.keys()):
            self._ours[name] = self._sizes.fresh()
        return dim.substitute(size, self._ours)

    def is_of_shapes(self, recorded: int | SymbolicSize) -> bool:
        """Whether a size is a formula in symbols that are already known."""
        size = recorded if isinstance(recorded, int) else parse_formula(recorded.text)
        return size is not None and dim.symbols([size]) <= self._ours.keys()

    def shape(self, recorded: TensorMeta) -> Shape:
        """A recorded shape in our symbols."""
        return tuple(map(self.size, recorded.shape))

    def agrees(self, recorded: TensorMeta, inferred: Shape) -> bool:
        """Whether two shapes are the same for the example inputs. A symbol that is new here takes the inferred size."""
        if recorded.shape == inferred:
            return True
        if len(recorded.shape) != len(inferred):
            return False
        for theirs, example, ours in zip(recorded.shape, recorded.example_shape, inferred, strict=True):
            if isinstance(theirs, SymbolicSize):
                size = parse_formula(theirs.text)
                if size is None:
                    self._unreadable.setdefault(theirs.text, ours)
                elif isinstance(size, Expr) and size.text in size.symbols:
                    self._ours.setdefault(size.text, ours)
            with suppress(Error):
                found = dim.substitute(ours, self._examples)
                if isinstance(found, int) and example is not None and found != example:
                    return False
        return True

    def constraints(self) -> Iterator[Condition]:
        """The sizes of inputs that the program was exported for: their ranges, and the equations among them."""
        for guard in self._program.guards[:_MAX_GUARDS]:
            with suppress(Error, LookupError):  # a guard on strides or on nested inputs, or one that is no equation
                equation = to_constraint(_INPUT_SIZE.sub(self._spell_input_size, guard))
                is_equation = isinstance(equation, Constraint) and equation.relation != ">="
                if is_equation and equation.symbols <= self.names and _can_fail(equation):
                    yield equation
        for name, size in self._of_inputs.items():
            least, most = self._program.ranges.get(name, (None, None))
            if least is not None and least > _ASSUMED_LEAST:
                yield Constraint(size, ">=", least)
            if most is not None and most < MAX_SIZE // 2:
                yield Constraint(most, ">=", size)

    def _spell_input_size(self, found: re.Match[str]) -> str:
        return f"({self.size(self._program.body.tensors[found[1].lower()].shape[int(found[2])])})"


def _can_fail(equation: Condition) -> bool:
    """Most guards always hold, and are there only because PyTorch could not prove it. A spread of sizes tells."""
    random = Random(0)
    for bits in [*range(1, 16)] * 2:
        values = {name: random.randint(2**bits, 2 ** (bits + 1)) for name in sorted(equation.symbols)}
        with suppress(Error):
            if not equation.substitute(values).holds:
                return True
    return False


def _input_sizes(program: Program) -> Iterator[SymbolicSize]:
    body = program.body
    for placeholder in program.placeholders:
        name = placeholder.reference.name
        sizes = body.tensors[name].shape if name in body.tensors else (body.integers.get(name),)
        yield from (size for size in sizes if isinstance(size, SymbolicSize))
