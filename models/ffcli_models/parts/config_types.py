"""The types of configuration keys. Their limits refuse a model that is too large before any of it is built."""

from typing import Annotated

from pydantic import BeforeValidator, Field

MAX_SIZE = 2**40
MAX_LAYERS = 10_000


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


_NUMBER = BeforeValidator(_not_a_flag)

Size = Annotated[int, Field(ge=1, le=MAX_SIZE), _NUMBER]
Natural = Annotated[int, Field(ge=0, le=MAX_SIZE), _NUMBER]
Sizes = Annotated[tuple[Size, ...], Field(max_length=MAX_LAYERS)]
Layers = Annotated[int, Field(ge=0, le=MAX_LAYERS), _NUMBER]
Seed = Annotated[int, Field(ge=-(2**31), lt=2**31), _NUMBER]
Probability = Annotated[float, Field(ge=0, le=1), _NUMBER]
NonNegative = Annotated[float, Field(ge=0, le=1e30), _NUMBER]
