"""The types of the configuration keys that the Hugging Face architectures share, with their limits."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ffcli import ModelConfig
from ffcli_models.parts.config_types import NonNegative, Probability, Size

MAX_LAYERS = 4096
MAX_WIDTH = 2**24
MAX_POSITIONS = 2**31


def _word(value: object) -> object:
    return value.strip().lower().removeprefix("torch.") if isinstance(value, str) else value


def _pair(value: object) -> object:
    sides = tuple(value) if isinstance(value, list | tuple) else (value,)
    return sides * 2 if len(sides) == 1 else sides


WORD = BeforeValidator(_word)

Layers = Annotated[Size, Field(le=MAX_LAYERS)]
Width = Annotated[Size, Field(le=MAX_WIDTH)]
Positions = Annotated[Size, Field(le=MAX_POSITIONS)]
#: A height and a width, or one number for both.
Extent = Annotated[tuple[Width, Width], BeforeValidator(_pair)]
Positive = Annotated[NonNegative, Field(ge=1e-30)]
DType = Annotated[Literal["float32", "bfloat16", "float16", "float64"], WORD]


class TextConfig(ModelConfig):
    """The keys of every language model."""

    dtype: DType = "float32"
    head: Annotated[Literal["lm", "sequence_classification", "token_classification"], WORD] | None = "lm"
    tie_word_embeddings: bool = False
    num_labels: Width = 2
    classifier_dropout: Probability = 0.1
    #: The standard deviation of a fresh weight.
    initializer_range: NonNegative = 0.02


def check_divides(part: str, size: int, whole: str, total: int) -> None:
    """Raise `ValueError`, naming both keys, unless `size` divides `total`."""
    if total % size:
        raise ValueError(f"{part} ({size}) does not divide {whole} ({total}); change one of them")
