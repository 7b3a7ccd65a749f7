"""The configuration keys that the decoders share. The defaults are Llama 3 8B's."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ffcli_models.parts.config_types import NonNegative, Probability
from ffcli_models.parts.hugging_face_config import WORD, Layers, Positions, Positive, TextConfig, Width, check_divides
from ffcli_models.parts.rope import RopeScaling

#: Scaled rotary embeddings list a frequency for each pair of a head's features, in every layer.
MAX_SCALED_HEAD_DIM = 1024

Theta = Annotated[NonNegative, Field(gt=1)]
LayerTypes = tuple[Annotated[Literal["full_attention", "sliding_attention"], WORD], ...]


class DecoderConfig(TextConfig):
    """The keys of every decoder. A family overrides the defaults, adds its own keys, and extends `check`."""

    vocab_size: Width = 128256
    hidden_size: Width = 4096
    intermediate_size: Width = 14336
    num_hidden_layers: Layers = 32
    num_attention_heads: Width = 32
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Positions = 8192
    rope_theta: Theta = 500000.0
    rope_scaling: RopeScaling | None = None
    attention_dropout: Probability = 0.0
    token_classification_bias: bool = True

    @property
    def rotary_features(self) -> int:
        """How many of a head's features are rotated."""
        raise NotImplementedError

    def rotation(self) -> dict[str, Any]:
        """The attributes of `rotary_embedding`."""
        if self.rope_scaling is None:
            return {"theta": self.rope_theta}
        scaled = self.rope_scaling.attributes(self.rope_theta, self.rotary_features, self.max_position_embeddings)
        return {"theta": self.rope_theta, **scaled}

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self.check()
        if self.rotary_features % 2 or not self.rotary_features:
            raise ValueError(f"rotary embeddings need an even head_dim, but it is {self.rotary_features}")
        if self.rope_scaling:
            if self.rotary_features > MAX_SCALED_HEAD_DIM:
                raise ValueError(f"with rope_scaling, head_dim may be at most {MAX_SCALED_HEAD_DIM}")
            self.rope_scaling.check(self.rotary_features)
        return self

    def check(self) -> None:
        """Raise `ValueError` if a subclass's keys do not fit together."""


class GroupedQueryConfig(DecoderConfig):
    """For decoders with grouped-query attention."""

    #: Null gives as many as there are attention heads.
    num_key_value_heads: Width | None = 8
    #: By default, hidden_size // num_attention_heads.
    head_dim: Width | None = None
    sliding_window: Positions | None = None

    @property
    def key_heads(self) -> int:
        """`num_key_value_heads`, with null resolved."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_features(self) -> int:
        """`head_dim`, with null resolved."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_features(self) -> int:
        return self.head_features

    def check(self) -> None:
        if self.head_dim is None:
            check_divides("num_attention_heads", self.num_attention_heads, "hidden_size", self.hidden_size)
        check_divides("num_key_value_heads", self.key_heads, "num_attention_heads", self.num_attention_heads)


class MixedWindowsConfig(GroupedQueryConfig):
    """For decoders in which only some layers have the sliding window."""

    #: Where this is empty, the family's pattern holds.
    layer_types: LayerTypes = ()

    def slides(self, layer: int) -> bool:
        """Whether a layer has the window."""
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_pattern(layer)

    def slides_by_pattern(self, layer: int) -> bool:
        """Whether a layer has the window when `layer_types` is empty."""
        return layer % 2 == 0

    def window(self, layer: int) -> int | None:
        """A layer's sliding window, or None if it sees every earlier position."""
        return self.sliding_window if self.slides(layer) else None

    def check(self) -> None:
        super().check()
        if 0 < len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} of the {self.num_hidden_layers} layers")


def check_chosen(chosen: int, key: str, experts: int) -> None:
    """Raise `ValueError` if a token is to go to more experts than there are."""
    if chosen > experts:
        raise ValueError(f"num_experts_per_tok ({chosen}) is more than {key} ({experts}); change one of them")
