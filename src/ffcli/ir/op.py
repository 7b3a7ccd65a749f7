"""The base of every operator: all that is true of one is declared in one subclass."""

# Annotations here are not postponed: pydantic would evaluate them again for every operator, at start-up.
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar

from ffcli.errors import Error, unknown
from ffcli.ir.dim import Dim
from ffcli.ir.factors import Factors
from ffcli.ir.fields import Record
from ffcli.ir.initializer import Initializer
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.text import counted, quote

T = TypeVar("T")

Family: TypeAlias = Literal[
    "source", "matrix", "attention", "norm", "elementwise", "reduction", "movement", "parallel", "foreign"
]

#: What the backward pass needs to have kept from the forward pass. A mask is one byte an element.
Saves: TypeAlias = Literal["nothing", "operands", "output", "mask"]


#: Every operator, by name. Declaring a subclass of `Op` with a `name` adds to it.
OPERATORS: dict[str, type["Op"]] = {}
_SPELLINGS: dict[str, type["Op"]] = {}

#: What PyTorch's layers must be told, since they are made before they see an input.
_FROM_THE_INPUT = ("in_features", "in_channels", "num_features", "num_channels", "normalized_shape")


class WeightSpec(NamedTuple):
    """A weight that an operator takes after its other operands."""

    name: str
    shape: Shape
    initializer: Initializer
    #: The type, if it is not that of the first operand.
    dtype: str | None = None
    #: A running statistic: neither trained nor counted as a parameter.
    statistic: bool = False


class Op(Record):
    """An operator with its attributes, which are the fields of a subclass."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    family: ClassVar[Family]

    #: A node's inputs are `operands`, then any of `optional` or the weights, then up to `folded_inputs` more.
    operands: ClassVar[tuple[str, ...]] = ("input",)
    optional: ClassVar[tuple[str, ...]] = ()
    #: Imported graphs compute sizes with tensors. Their values are constant-folded into the attributes, and the
    #: edges are kept so that the graph is still the one that was imported. No rule looks at such inputs.
    folded_inputs: ClassVar[int] = 0
    #: Whether the last operand may be repeated.
    variadic: ClassVar[bool] = False

    saves: ClassVar[Saves] = "operands"
    #: Whether the result is the operand's own memory, seen differently.
    view: ClassVar[bool] = False
    #: Whether outputs follow from the operands alone, so that small constants can be folded.
    foldable: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            OPERATORS[cls.name] = cls
            _SPELLINGS.update(dict.fromkeys(map(_spelling, (cls.name, *cls.aliases)), cls))

    def __reduce__(self) -> tuple[Any, ...]:
        return make_op, (self.name, self.attrs())  # classes made from table rows have no importable name

    @property
    def output_count(self) -> int:
        """How many tensors a node of this operator makes."""
        return 1

    @property
    def title(self) -> str:
        """What people call it."""
        return self.name

    @property
    def fused(self) -> str | None:
        """The activation that is applied to its result, where it has that attribute."""
        return vars(self).get("activation")

    def weight_names(self) -> Sequence[str]:
        """The weights that follow its other operands, such as `weight` and `bias`."""
        return ()

    if TYPE_CHECKING:
        # Subclasses name their operands, so these are declared loosely. Where an operator has several
        # outputs, the rules return a list and the references a tuple.

        def weights(self, *args: Any, **kwargs: Any) -> Sequence[WeightSpec]:
            """`(*shapes of operands)`: one for each of `weight_names`."""

        def infer_shape(self, *args: Any, **kwargs: Any) -> Shape | list[Shape]:
            """`(sizes, *shapes of operands and weights)`: the shape rule."""

        def infer_dtype(self, *args: Any, **kwargs: Any) -> str | list[str]:
            """`(*dtypes)`: by default, the one type that all operands have."""

        def factors(self, *args: Any, **kwargs: Any) -> Factors | None:
            """`(*types)`: by default None, for an operator that can only be copied."""

        def macs(self, *args: Any, **kwargs: Any) -> Dim:
            """`(output shape, *shapes)`: multiply-accumulates of products, convolutions and attention."""

        def numpy(self, *args: Any, **kwargs: Any) -> Any:
            """`(shards, *arrays)`: the reference. The caller converts the result to the output's type."""

        def pytorch(self, *args: Any, **kwargs: Any) -> Any:
            """`(shards, *tensors)`: the same in PyTorch, differentiable."""

        def on_sizes(self, *args: Any, **kwargs: Any) -> Any:
            """`(shards, *object arrays)`: the same on symbolic elements, or None if that cannot be done."""

    else:

        def weights(self, *shapes):
            return ()

        def infer_dtype(self, *dtypes):
            return same_dtype(*dtypes)

        def factors(self, *operands):
            return None

        def macs(self, *shapes):
            return 0

        def on_sizes(self, at, *arrays):
            return None

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        """The outputs' shapes and types. What is unknown of an operand is unknown of the outputs."""
        shapes, dtypes = [t.shape for t in operands], [t.dtype for t in operands]
        shape = None if None in shapes else self.infer_shape(sizes, *shapes)
        dtype = None if None in dtypes else self.infer_dtype(*dtypes)
        count = self.output_count
        return list(map(TensorType, _each(shape, count), _each(dtype, count)))

    def operands_among(self, inputs: Sequence[T]) -> Sequence[T]:
        """The inputs that the operator computes with: all but the constant-folded ones."""
        return inputs[: len(self.operands) + len(self.weight_names())] if self.folded_inputs else inputs

    def operand_name(self, index: int) -> str:
        """What messages call one of its operands."""
        names = (*self.operands, *self.optional, *self.weight_names())
        return names[index] if index < len(names) and not self.variadic else f"input {index}"

    @classmethod
    def parse_attributes(cls, attrs: object) -> Self:
        """The operator with these attributes, checked."""
        for key in attrs if isinstance(attrs, dict) else ():
            if key in _FROM_THE_INPUT and key not in cls.model_fields:
                raise Error(f"unknown attribute {quote(key)}", hint="leave it out: it follows from the input's shape")
        return cls.parse(attrs, "attribute")

    def attrs(self) -> dict[str, Any]:
        """The attributes, as JSON can hold them."""
        return self.model_dump(mode="json", exclude_none=True)


def find_operator(name: str) -> type[Op]:
    """An operator's class, by its name or an alias in any letter case."""
    if kind := OPERATORS.get(name) or _SPELLINGS.get(_spelling(name)):
        return kind
    raise unknown("operator", name, OPERATORS, hint="`ffcli list-ops` lists them")


def make_op(name: str, attrs: Mapping[str, Any] | None = None) -> Op:
    """The operator of that name with those attributes, as a graph file would give it."""
    return find_operator(name).parse_attributes(attrs or {})


def same_dtype(*dtypes: str) -> str:
    """The one type that some operands have. An `Error` if they differ."""
    for dtype in dtypes:
        if dtype != dtypes[0]:
            raise Error(f"operands have different types, {dtypes[0]} and {dtype}", hint="cast one of them")
    return dtypes[0]


def need_rank(shape: Shape, least: int, what: str = "the input") -> None:
    """Refuse a shape with too few dimensions."""
    if len(shape) < least:
        raise Error(f"{what} must have at least {counted(least, 'dimension')}, but has {len(shape)}")


def need_rank_of_alias(alias: str, shape: Shape | None) -> None:
    """An alias such as `conv2d` says how many dimensions follow the batch and the channels."""
    if shape is not None and (stated := re.search(r"(\d)d$", _spelling(alias))):
        rank = int(stated[1]) + 2
        if len(shape) != rank and (rank, len(shape)) != (3, 2):  # as in PyTorch, batch_norm1d needs no length
            raise Error(
                f"{quote(alias)} takes an input of {rank} dimensions, but this has {len(shape)}",
                hint=f"the batch and the channels come first; {quote(find_operator(alias).name)} takes any number more",
            )


def _spelling(name: str) -> str:
    return "".join(name.lower().replace("_", " ").replace("-", " ").split())


def _each(result: Any, count: int) -> list[Any]:
    return result if isinstance(result, list) else [result] * count
