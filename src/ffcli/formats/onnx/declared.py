"""The shapes that a file declares: those of inputs bind, and the rest are only claims.

An input's size may be named with a formula. Exporters write `past + seq` where they mean it, but also `past + 1`
for what is `past + seq`. So each such size first gets a symbol of its own, and inference shows what that symbol
must be. The formula then takes the symbol's place if that demands nothing new of the symbols in it.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress

from onnx import GraphProto, TensorShapeProto, TypeProto

from ffcli.builder.stated import Stated, same_size
from ffcli.errors import Error, Notice, unknown
from ffcli.formats.onnx.wire import texts
from ffcli.ir import dim
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dim_syntax import is_symbol_name, symbol_for, to_dim
from ffcli.ir.graph import Graph
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, spell_shape
from ffcli.ops.constant import Constant
from ffcli.ops.onnx.call import CONTAINER_FIELDS, dtype_of
from ffcli.ops.source import Held, Input
from ffcli.text import listing, quote

#: What tools write for a size that they have no name for. Two such sizes need not be equal.
_PLACEHOLDER = re.compile(r"\W*|\s*(None|null|-\d+)\s*")


class Declared:
    """A graph's inputs as operators, and what it declares of its other tensors."""

    def __init__(
        self,
        graph: GraphProto,
        stored: Collection[str],
        defaults: Mapping[str, Constant],
        input_shapes: Mapping[str, Shape],
    ) -> None:
        inputs = {value.name: value.type for value in graph.input if value.name in defaults or value.name not in stored}
        self._claims = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        texts((*inputs, *self._claims))
        for name in input_shapes:
            if name not in inputs:
                raise unknown("input", name, inputs, hint=f"the model's inputs are {listing(map(quote, inputs))}")
        self._replaced = bool(input_shapes)
        written = {d.dim_param for kind in (*inputs.values(), *self._claims.values()) for d in _tensor(kind).shape.dim}
        #: Every name that a size has in the file or on the command line.
        self.names = {*map(str, written), *dim.symbols(size for shape in input_shapes.values() for size in shape)}
        self._sizes: dict[str, Dim] = {}
        self.inputs: dict[str, Input] = {}
        for name, kind in inputs.items():
            self.inputs[name] = self._input(name, kind, input_shapes.get(name), defaults.get(name))
        self._symbols = frozenset().union(*(op.symbols() for op in self.inputs.values()))

    def adopt_formulas(self, graph: Graph) -> bool:
        """Give the inputs the formulas that their sizes are named with, where `graph` shows that to be harmless.

        Returns whether any input has changed.
        """
        offers = []
        for text, stand_in in self._sizes.items():
            if text != str(stand_in) and str(stand_in) in self._symbols and (formula := self._formula(text)):
                offers.append((str(stand_in), formula))
        stand_ins = {name for name, _ in offers}
        adopted: dict[str, Dim] = {}
        for name, formula in sorted(offers, key=lambda offer: -len(offer[1].symbols)):
            if formula.symbols.isdisjoint(stand_ins) and not _constrains(graph, name, formula, adopted):
                adopted[name] = formula
        self.inputs = {name: op.substitute(adopted) for name, op in self.inputs.items()}
        self._sizes = {text: dim.substitute(size, adopted) for text, size in self._sizes.items()}
        self._symbols -= adopted.keys()
        return bool(adopted)

    def stated(self, name: str, sizes: Sizes) -> Stated:
        """The file's word for a tensor that no rule gives. A size that it leaves open is a fresh symbol."""
        if name not in self._claims or not (claim := self._claims[name]).HasField("tensor_type"):
            return Stated(name)
        tensor = claim.tensor_type
        found = map(self._claimed, tensor.shape.dim)
        shape = tuple(sizes.fresh() if size is None else size for size in found) if tensor.HasField("shape") else None
        dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
        return Stated(name, shape, dtype, declared=shape is not None or dtype is not None)

    def warn_of_contradictions(self, graph: Graph) -> None:
        if self._replaced:
            return  # the claims are about other inputs
        equations = (c for constraint in graph.constraints for c in constraint.options if c.relation == "==")
        tied = frozenset().union(*(equation.symbols for equation in equations))
        tied |= self._stand_ins()
        claims = ((name, claim.tensor_type, graph.tensors.get(name)) for name, claim in self._claims.items())
        wrong = [
            (name, claim, found.type)
            for name, claim, found in claims
            if found and self._differ(claim, found.type, tied)
        ]
        if wrong:
            name, claim, found = wrong[0]
            sizes = ", ".join(
                str(d.dim_value if d.HasField("dim_value") else d.dim_param or "?") for d in claim.shape.dim
            )
            declared = f"[{sizes}] " * claim.HasField("shape") + (dtype_of(claim.elem_type) if claim.elem_type else "")
            others = f" (and {len(wrong) - 1} more tensors differ from their declarations)" * (len(wrong) > 1)
            inferred = f"{spell_shape(found.shape)} {found.dtype}"
            warnings.warn(
                f"the file declares {quote(name)} as {declared.strip()}, but it is {inferred}{others}", Notice, 2
            )

    def _stand_ins(self) -> set[str]:
        """The symbols of the input sizes whose formulas were not taken at their word."""
        return {str(size) for text, size in self._sizes.items() if text != str(size) and self._formula(text)}

    def _claimed(self, size: TensorShapeProto.Dimension) -> Dim | None:
        """A size of a tensor that is no input."""
        text = str(size.dim_param)
        return (None if text in self._sizes else self._formula(text)) or self._size(size)

    def _formula(self, text: str) -> Expr | None:
        """A size's name as a formula in the inputs' symbols, which is how exporters write a derived size."""
        with suppress(Error):
            if dim.symbols([size := to_dim(text)]) <= self._symbols and isinstance(size, Expr):
                return size
        return None

    def _differ(self, claim: TypeProto.Tensor, found: TensorType, tied: frozenset[str]) -> bool:
        if claim.elem_type and found.dtype not in (None, dtype_of(claim.elem_type)):
            return True
        if found.shape is None or not claim.HasField("shape"):
            return False
        if len(claim.shape.dim) != len(found.shape):
            return True
        for size, ours in zip(map(self._size, claim.shape.dim), found.shape, strict=True):
            if size is None or size == ours or not dim.symbols([size, ours]) <= self._symbols - tied:
                continue
            # A minimum or a maximum may be the declared size on every input that the model is meant for.
            if dim.equal(size, ours) is False or not (re.search(r"m(in|ax)\(|//", str(ours)) or same_size(size, ours)):
                return True
        return False

    def _input(self, name: str, kind: TypeProto, replacement: Shape | None, default: Constant | None) -> Input:
        outer, tensor = CONTAINER_FIELDS.get(kind.WhichOneof("value") or ""), _tensor(kind)
        if outer == "map" or kind.optional_type.elem_type.HasField("sequence_type"):
            return Input(shape=None, dtype=str(outer), holds=Held(dtype="sequence") if outer == "optional" else None)
        if not tensor.elem_type and default is None:
            raise Error(f"input {quote(name)} has no data type")
        sizes = [self._size(size) for size in tensor.shape.dim] if replacement is None else list(replacement)
        if outer != "sequence":
            sizes = [self._symbol(f"{name}_{axis}") if size is None else size for axis, size in enumerate(sizes)]
        shape = sizes if tensor.HasField("shape") or replacement is not None else None
        fields = {"shape": shape, "dtype": default.dtype if default else dtype_of(tensor.elem_type)}
        if outer:
            return Input.parse({"shape": None, "dtype": outer, "holds": fields}, "field")
        spellings = [self._spelling(size) for size in tensor.shape.dim] if replacement is None else []
        return Input.parse(fields | {"default": default, "size_names": spellings if any(spellings) else None}, "field")

    def _spelling(self, size: TensorShapeProto.Dimension) -> str | None:
        """The file's name for a size, if it has one that its symbol could not keep."""
        text = str(size.dim_param)
        return text if text in self._sizes and text != str(self._sizes[text]) else None

    def _size(self, size: TensorShapeProto.Dimension) -> Dim | None:
        if size.HasField("dim_value"):
            return size.dim_value if size.dim_value >= 0 else None
        if (text := str(size.dim_param)) not in self._sizes and not _PLACEHOLDER.fullmatch(text):
            self._sizes[text] = dim.symbol(text) if is_symbol_name(text) else self._symbol(text)
        return self._sizes.get(text)

    def _symbol(self, text: str) -> Dim:
        """A new symbol, with a name as near to `text` as a formula allows."""
        stem = name = symbol_for(text)
        count = 1
        while name in self.names:
            name = f"{stem}_{(count := count + 1)}"
        self.names.add(name)
        return dim.symbol(name)


def _tensor(kind: TypeProto) -> TypeProto.Tensor | TypeProto.SparseTensor:
    """The type of a tensor, or of those in a sequence or an optional."""
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, which).elem_type
    return kind.sparse_tensor_type if which == "sparse_tensor_type" else kind.tensor_type


def _constrains(graph: Graph, stand_in: str, formula: Expr, adopted: Mapping[str, Dim]) -> bool:
    """Whether the graph would demand more of a formula's symbols, were the formula put in place of `stand_in`."""
    others = Sizes()
    relating = []
    try:
        for constraint in (constraint.substitute(adopted) for constraint in graph.constraints):
            if stand_in not in constraint.symbols:
                others.assume(constraint)
            elif not constraint.symbols.isdisjoint(formula.symbols):
                relating.append(constraint)
        before = len(others.constraints)
        for constraint in relating:
            others.require(constraint.substitute({stand_in: formula}), "it cannot hold")
    except Error:
        return True
    return len(others.constraints) > before
