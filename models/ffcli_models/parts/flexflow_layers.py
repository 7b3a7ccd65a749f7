"""What FlexFlow's models share, where FlexFlow's defaults are not PyTorch's."""

import math
from typing import Self

from pydantic import model_validator

from ffcli import GraphBuilder, ModelConfig, Tensor
from ffcli_models.parts.config_types import Size

KAIMING_NORMAL = {"type": "kaiming_normal", "a": math.sqrt(5)}


class AttentionConfig(ModelConfig):
    """FlexFlow sizes a head by the feed-forward width, not by the model's."""

    dim_feedforward: Size
    num_heads: Size

    @property
    def head_size(self) -> int:
        return self.dim_feedforward // self.num_heads

    @model_validator(mode="after")
    def _heads_have_features(self) -> Self:
        if not self.head_size:
            raise ValueError(
                f"num_heads ({self.num_heads}) is above dim_feedforward ({self.dim_feedforward}), "
                "which leaves a head with no features"
            )
        return self


def dense(b: GraphBuilder, x: Tensor, features: int, *, name: str, activation: str | None = None) -> Tensor:
    """A linear layer with a Kaiming normal weight, and a bias whose bounds follow from the fan out."""
    bound = 1 / math.sqrt(features)
    initializers = {"weight": KAIMING_NORMAL, "bias": {"type": "uniform", "low": -bound, "high": bound}}
    return b.linear(x, features, activation=activation, initializers=initializers, name=name)
