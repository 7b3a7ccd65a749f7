"""The immutable record that operators and configurations are made of, and the types of its fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
)

from ffcli.errors import Error, invalid
from ffcli.ir.dim import Dim, Expr, at_most, substitute
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.dtype import BITS, to_dtype
from ffcli.ir.tensor import MAX_SIZE
from ffcli.text import quote

T = TypeVar("T")


class Record(BaseModel):
    """A validated, immutable, hashable value. Its validator is built on first use, to keep start-up short."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, fields: object, noun: str = "key") -> Self:
        """Validate what a user wrote. `noun` is what the message calls a field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            raise invalid(error, noun, known) from None

    def symbols(self) -> frozenset[str]:
        """The symbols in this record's sizes."""
        found: frozenset[str] = frozenset()
        pending = list(vars(self).values())
        while pending:
            value = pending.pop()
            if type(value) is Expr:
                found |= value.symbols
            elif type(value) is tuple:
                pending += value
            elif isinstance(value, Record):
                pending += vars(value).values()
        return found

    def substitute(self, values: Mapping[str, Dim]) -> Self:
        """This record with the given symbols replaced."""
        replaced: Self = _map_sizes(self, lambda size: substitute(size, values))
        return replaced


def _map_sizes(value: Any, function: Callable[[Expr], Dim]) -> Any:
    if isinstance(value, Expr):
        return function(value)
    if type(value) is tuple:
        items = tuple(_map_sizes(item, function) for item in value)
        return value if items == value else items
    if isinstance(value, Record):
        changed = {k: new for k, old in vars(value).items() if (new := _map_sizes(old, function)) is not old}
        return value.model_copy(update=changed) if changed else value
    return value


def checked(convert: Callable[[Any], T]) -> Callable[[Any], T]:
    """Make a validator of a function that raises `Error`, so that pydantic adds the field's name."""

    def validate(value: Any) -> T:
        try:
            return convert(value)
        except Error as error:
            cause = ": ".join([*error.places, error.cause])
            raise ValueError(cause + (f" ({error.hint})" if error.hint else "")) from None

    return validate


def to_real(value: object) -> float:
    """A float, also from `"inf"`, `"-inf"` and `"nan"`. Every NaN is one object, so that records compare equal."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise Error(f"expected a number, found {quote(value)}") from None
    return math.nan if math.isnan(number) else number


def plain(value: Any) -> Any:
    """A size, a number or a tuple of them as JSON can hold it."""
    if isinstance(value, tuple):
        return list(map(plain, value))
    odd = isinstance(value, Expr) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if odd else value


def _to_scalar(value: object) -> int | float:
    return value if isinstance(value, int) and abs(value) <= 2 * MAX_SIZE + 1 else to_real(value)


def _to_integer(value: object) -> int:
    if type(value) is int and abs(value) <= MAX_SIZE:
        return value
    try:
        number = to_dim(value)
    except Error:  # its message would offer a formula
        number = None
    if not isinstance(number, int):
        raise Error(f"expected an integer, found {quote(value)}")
    if abs(number) > MAX_SIZE:
        raise Error("expected an integer that fits in 64 bits")
    return number


def _bounded(least: int | None) -> Callable[[object], Dim]:
    def convert(value: object) -> Dim:
        if type(value) is int and (least or 0) <= value <= MAX_SIZE:
            return value
        size = to_dim(value)
        if isinstance(size, int) and not -MAX_SIZE - 1 <= size <= MAX_SIZE:
            raise Error("expected an integer that fits in 64 bits")
        if least is not None and at_most(least, size) is False:
            hint = 'name a size that varies, as in "batch"' if size == -1 else None
            raise Error(f"expected a size of at least {least}, found {size}", hint=hint)
        return size

    return convert


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else (value,)


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


_PLAIN = PlainSerializer(plain)
_DIM_SCHEMA = WithJsonSchema({"type": ["integer", "string"]})
_REAL_SCHEMA = WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]})
_INTEGER = BeforeValidator(checked(_to_integer))

#: Marks a `Literal` whose words may be typed in any letter case.
ANY_CASE = BeforeValidator(_word)
#: Marks a tuple for which one bare item may stand.
ONE_OR_MORE = BeforeValidator(_listed)

Integer = Annotated[int, _INTEGER]
Count = Annotated[int, Field(ge=1), _INTEGER]
Natural = Annotated[int, Field(ge=0), _INTEGER]
Axes = Annotated[tuple[Integer, ...], ONE_OR_MORE]
Real = Annotated[float, PlainValidator(checked(to_real)), _PLAIN, _REAL_SCHEMA]
Scalar = Annotated[int | float, PlainValidator(checked(_to_scalar)), _PLAIN, _REAL_SCHEMA]
Finite = Annotated[float, Field(allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]
DType = Annotated[str, PlainValidator(checked(to_dtype)), WithJsonSchema({"enum": list(BITS)})]
Activation = Annotated[Literal["relu", "gelu", "silu", "sigmoid", "tanh"], ANY_CASE]

#: An integer or a formula: of any sign, at least 0, and at least 1.
Offset = Annotated[int | Expr, PlainValidator(checked(_bounded(None))), _PLAIN, _DIM_SCHEMA]
Size = Annotated[int | Expr, PlainValidator(checked(_bounded(0))), _PLAIN, _DIM_SCHEMA]
Width = Annotated[int | Expr, PlainValidator(checked(_bounded(1))), _PLAIN, _DIM_SCHEMA]
