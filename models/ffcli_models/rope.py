"""The ways of stretching rotary embeddings over a longer context than a model was first trained on."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ffcli import ModelConfig
from ffcli_models.config_types import NonNegative
from ffcli_models.hugging_face_config import WORD, Positions, Positive


class RopeScaling(ModelConfig):
    """Each kind divides some frequencies by `factor`: all of them (linear), or the slow ones (llama3, yarn)."""

    rope_type: Annotated[Literal["linear", "llama3", "yarn"], WORD] = Field(
        validation_alias=AliasChoices("rope_type", "type")
    )
    factor: Annotated[NonNegative, Field(ge=1)]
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

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be below high_freq_factor")
        return self

    def attributes(self, theta: float, features: int, positions: int) -> dict[str, Any]:
        """Those of the `rotary_embedding` operator, for heads of this many features."""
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
            frequencies.append(plain * (1 - slowed + slowed / self.factor))
        return {"frequencies": frequencies, "magnitude": self._magnitude()}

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
        growth = math.log(self.factor) / 10
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    return float(x > start) if start == end else min(1.0, max(0.0, (x - start) / (end - start)))
