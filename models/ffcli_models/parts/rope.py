"""The ways of stretching rotary embeddings over a longer context than a model was first trained on."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ffcli import ModelConfig
from ffcli_models.parts.config_types import NonNegative
from ffcli_models.parts.hugging_face_config import WORD, Positions, Positive


class RopeScaling(ModelConfig):
    """Each kind divides some frequencies by `factor`: all of them (linear), or the slow ones (llama3, yarn).

    longrope divides each by a number of its own, from one list for a short sequence and another for a long one.
    """

    rope_type: Annotated[Literal["linear", "llama3", "yarn", "longrope"], WORD] = Field(
        validation_alias=AliasChoices("rope_type", "type")
    )
    #: For longrope, by default the ratio of max_position_embeddings to the original.
    factor: Annotated[NonNegative, Field(ge=1)] | None = None
    #: By default, the model's max_position_embeddings.
    original_max_position_embeddings: Positions | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        if self.factor is None and self.rope_type != "longrope":
            raise ValueError(f"the type {self.rope_type} needs a factor")
        return self

    def check(self, features: int) -> None:
        """Raise `ValueError` unless it suits heads of this many features."""
        if self.rope_type == "longrope" and not len(self.short_factor) == len(self.long_factor) == features // 2:
            found = f"{len(self.short_factor)} and {len(self.long_factor)}"
            raise ValueError(f"longrope needs {features // 2} numbers in short_factor and long_factor, found {found}")

    def yarn_magnitude(self, mscale: float = 1.0) -> float:
        """What YaRN multiplies queries and keys by, to make up for the flatter scores of a longer context."""
        return 1 + mscale * math.log(self.factor or 1) / 10

    def attributes(self, theta: float, features: int, positions: int) -> dict[str, Any]:
        """Those of the `rotary_embedding` operator, for heads of this many features."""
        if self.rope_type == "longrope":
            return self._longrope(theta, features, positions)
        positions = self.original_max_position_embeddings or positions
        frequencies = []
        for pair in range(features // 2):
            plain = theta ** (-2 * pair / features)
            if self.rope_type == "llama3":
                turns = positions * plain / math.tau
                slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
            elif self.rope_type == "yarn":
                slowed = _ramp(pair, *self._blended_pairs(theta, features, positions))
            else:
                slowed = 1
            frequencies.append(plain * (1 - slowed + slowed / (self.factor or 1)))
        return {"frequencies": frequencies, "magnitude": self._magnitude()}

    def _longrope(self, theta: float, features: int, positions: int) -> dict[str, Any]:
        original = self.original_max_position_embeddings or positions
        stretch = max(self.factor or positions / original, 1)

        def slowed(divisors: tuple[float, ...]) -> list[float]:
            return [theta ** (-2 * pair / features) / divisor for pair, divisor in enumerate(divisors)]

        return {
            "frequencies": slowed(self.short_factor),
            "long_frequencies": slowed(self.long_factor),
            "short_positions": original,
            "magnitude": self.attention_factor or math.sqrt(1 + math.log(stretch, max(original, 2))),
        }

    def _blended_pairs(self, theta: float, features: int, positions: int) -> tuple[float, float]:
        """The pairs of features that turn `beta_fast` and `beta_slow` times over the original context."""
        first, last = (
            features / 2 * (math.log(positions / math.tau, theta) - math.log(turns, theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, features - 1)

    def _magnitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.yarn_magnitude(self.mscale) / self.yarn_magnitude(self.mscale_all_dim)
        return self.attention_factor or self.yarn_magnitude()


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return float(x > start) if start == end else min(1.0, max(0.0, (x - start) / (end - start)))
