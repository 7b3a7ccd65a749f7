"""One use of an ONNX operator as its rules see it, and the tables that rules are declared in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import CONTAINERS
from ffcli.ir.factors import Factors
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import MAX_RANK, OMITTED, Element, Shape, TensorType, axis_index
from ffcli.lazy import Array
from ffcli.text import quote

T = TypeVar("T")

#: ONNX's data types, in the order of their codes.
DTYPES: tuple[str | None, ...] = (
    *(None, "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16"),
    *("float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
    *("float6_e2m3fn", "float6_e3m2fn"),
)


#: The type for each field of a TypeProto that is not a tensor.
CONTAINER_FIELDS = {f"{name}_type": name for name in CONTAINERS}


def dtype_of(code: int) -> str:
    """Our name for one of ONNX's codes for data types."""
    if not 0 < code < len(DTYPES):
        raise Error(f"unknown data type {code}", hint="a newer ffcli may know it")
    return str(DTYPES[code])


class Unknown(Exception):
    """A rule asked for a shape or a value that is not known."""


@dataclass(slots=True)
class Call:
    """An ONNX operator with the types of its operands. Asking for what is not known raises `Unknown`."""

    domain: str
    type: str
    opset: int
    attributes: Mapping[str, Any]
    outputs: tuple[int, ...]
    captures: tuple[str, ...]
    operands: Sequence[TensorType]
    sizes: Sizes
    #: The multiply-accumulates in its subgraphs, which the shape rule finds as it goes through them.
    inner_macs: Dim | None = None

    @property
    def kind(self) -> str:
        """The type, after its domain where that is not ONNX's own."""
        return f"{self.domain}.{self.type}" if self.domain else self.type

    def __getitem__(self, name: str) -> Any:
        """An attribute that must be there."""
        if name not in self.attributes:
            raise Error(f"attribute {quote(name)} is missing")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or its default."""
        value = self.attributes.get(name, default)
        return float(value["float"]) if type(value) is FrozenMap and "float" in value else value

    def changed(self, **attributes: Any) -> Call:
        """The same call with other values for some attributes."""
        return replace(self, attributes={**self.attributes, **attributes})

    def has(self, index: int) -> bool:
        """Whether an optional operand is given."""
        return index < len(self.operands) and self.operands[index] is not OMITTED

    def operand(self, index: int) -> TensorType:
        """An operand's type. An `Error` if the node has too few."""
        if index >= len(self.operands):
            raise Error(f"expected at least {index + 1} inputs, found {len(self.operands)}")
        return self.operands[index]

    def shape(self, index: int = 0) -> Shape:
        """An operand's shape."""
        return known(self.operand(index).shape)

    def rank(self, index: int = 0) -> int:
        """An operand's number of dimensions."""
        return len(self.shape(index))

    def dtype(self, index: int = 0) -> str | None:
        """An operand's data type, or None if that is not known."""
        return self.operand(index).dtype

    def like(self, shape: Sequence[Dim] | None, index: int = 0) -> TensorType:
        """A tensor with the data type of an operand."""
        return TensorType(None if shape is None else tuple(shape), self.dtype(index))

    def axis(self, default: int = 0, index: int = 0) -> int:
        """The attribute `axis`, counted from the front of an operand."""
        return axis_index(self.get("axis", default), self.rank(index))

    def elements(self, index: int, attribute: str = "") -> tuple[Any, ...]:
        """An operand's elements, None for each that depends on data. Older opsets have them in an attribute."""
        if attribute and attribute in self.attributes:
            value = self[attribute]
            return value if isinstance(value, tuple) else (value,)
        tensor = self.operand(index)
        if tensor.value is not None:
            return tensor.value
        match self.shape(index):
            case []:
                return (None,)
            case [int(count)] if count <= 16 * MAX_RANK:
                return (None,) * count
        raise Unknown

    def dims(self, index: int, attribute: str = "") -> tuple[Dim, ...]:
        """An operand's elements, each an integer or a formula."""
        elements = self.elements(index, attribute)
        if not all(isinstance(element, int | Expr) for element in elements):
            raise Unknown
        return elements

    def ints(self, index: int, attribute: str = "") -> tuple[int, ...]:
        """An operand's elements, each an integer."""
        return integers(self.elements(index, attribute))

    def given(self, index: int, attribute: str) -> bool:
        """Whether a setting is given, as an operand or as the attribute that older opsets have for it."""
        return attribute in self.attributes or self.has(index)

    def number(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """The one number in an optional operand."""
        if not self.given(index, attribute):
            return default
        element = self.elements(index, attribute)[0]
        if not isinstance(element, int | float):
            raise Unknown
        return element

    def sizes_in(self, index: int, attribute: str = "") -> Shape:
        """The sizes that an operand holds, with a fresh symbol for each that depends on data."""
        return self.filled(self.elements(index, attribute))

    def filled(self, elements: Sequence[Element]) -> Shape:
        """Elements as a shape, with a fresh symbol for each that is not known."""
        return tuple(size if isinstance(size, int | Expr) else self.sizes.fresh() for size in elements)


def known(value: T | None) -> T:
    """The value. Raises `Unknown` for None."""
    if value is None:
        raise Unknown
    return value


def integers(elements: Sequence[Element]) -> tuple[int, ...]:
    """The elements. Raises `Unknown` unless each is an integer."""
    if not all(isinstance(element, int) for element in elements):
        raise Unknown
    return tuple(elements)  # type: ignore[arg-type]


_DOMAINS = {"ms": "com.microsoft", "ml": "ai.onnx.ml"}


class Rules(Generic[T]):
    """One kind of rule, by operator. `ms.` is short for onnxruntime's `com.microsoft.`, and `ml.` for `ai.onnx.ml.`"""

    def __init__(self) -> None:
        self.by_kind: dict[str, T] = {}

    def __call__(self, kinds: str) -> Callable[[T], T]:
        def declare(rule: T) -> T:
            for kind in kinds.split():
                short, _, name = kind.partition(".")
                self.by_kind[f"{_DOMAINS[short]}.{name}" if short in _DOMAINS else kind] = rule
            return rule

        return declare


#: The operator of ours that means the same on the same inputs, if there is one.
equivalent: Rules[Callable[[Call], Op | None]] = Rules()
#: The outputs' types, for a node with no equivalent. Without one of these, ONNX's own inference is asked.
shape_rule: Rules[Callable[[Call], TensorType | Sequence[TensorType]]] = Rules()
#: How it may be split. The spec has a term for each operand and for each output that the operator can have.
factor_rule: Rules[Callable[[Call], Factors | None]] = Rules()
#: The multiply-accumulates, given the shape of the node's first output.
mac_rule: Rules[Callable[[Call, Shape], Dim]] = Rules()
#: How many numbers its weight holds, given the node's attributes and the shape and type that the weight is packed in.
packing_rule: Rules[Callable[[Mapping[str, Any], Shape, str], Dim]] = Rules()
#: Its outputs in NumPy, where the onnx package's reference is wrong or missing in some opset. onnxruntime comes first.
kernel: Rules[Callable[[Call, Sequence[Array]], Sequence[Array]]] = Rules()
#: The same, ahead of any library, for what needs the run itself: subgraphs, random numbers, the sizes of a shard.
runner: Rules[Callable[[Call, LocalShards, Sequence[Array]], Sequence[Array]]] = Rules()
#: Its first output in PyTorch, from the call, the piece and the operands, for where a gradient must flow through it.
torch_kernel: Rules[Callable[..., Array]] = Rules()
#: Whether onnxruntime departs from the specification for this node.
wrong_in_onnxruntime: Rules[Callable[[Call], bool]] = Rules()


def along_batch(n: Call, operands: Mapping[int, int], outputs: Sequence[tuple[int, int | None]]) -> Factors:
    """Factors that split only the batch: its axis in each operand that has one, and each output's rank and axis."""

    def term(rank: int, axis: int | None) -> str:
        return " ".join("b" if place == axis else "_" for place in range(rank))

    before = (term(len(tensor.shape or ()), operands.get(index)) for index, tensor in enumerate(n.operands))
    return Factors(f"{', '.join(before)} -> {', '.join(term(*output) for output in outputs)}")
