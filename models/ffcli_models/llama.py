"""Llama: grouped-query attention, rotary embeddings, RMS norm and SwiGLU; by default Llama 3 8B."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ffcli import Graph, GraphBuilder, Tensor
from ffcli_models.config_types import NonNegative, Probability
from ffcli_models.hugging_face_config import WORD, Layers, Positions, Positive, TextConfig, Width, check_divides
from ffcli_models.hugging_face_layers import Activation, activate, embed_tokens, heads, merge_heads, text_head
from ffcli_models.rope import RopeScaling

#: Scaled rotary embeddings list a frequency for each pair of a head's features, in every layer.
MAX_SCALED_HEAD_DIM = 1024


class Config(TextConfig):
    vocab_size: Width = 128256
    hidden_size: Width = 4096
    intermediate_size: Width = 14336
    num_hidden_layers: Layers = 32
    num_attention_heads: Width = 32
    #: Null gives as many as there are attention heads.
    num_key_value_heads: Width | None = 8
    #: By default, hidden_size // num_attention_heads.
    head_dim: Width | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Positions = 8192
    rope_theta: Annotated[NonNegative, Field(gt=1)] = 500000.0
    rope_scaling: RopeScaling | None = None
    attention_dropout: Probability = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    #: Biases on queries, keys and values but not on the output, as in Qwen2.
    qkv_bias: bool = False
    #: An RMS norm on each head's queries and keys, as in Qwen3.
    qk_norm: bool = False
    sliding_window: Positions | None = None
    use_sliding_window: bool = True
    #: The first layer that has the window, unless `layer_types` lists them all.
    max_window_layers: Annotated[int, Field(ge=0)] = 0
    layer_types: tuple[Annotated[Literal["full_attention", "sliding_attention"], WORD], ...] = ()

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.head_dim is None:
            check_divides("num_attention_heads", self.num_attention_heads, "hidden_size", self.hidden_size)
        check_divides("num_key_value_heads", self.key_heads, "num_attention_heads", self.num_attention_heads)
        if self.head_features % 2:
            raise ValueError(f"rotary embeddings need an even head_dim, but it is {self.head_features}")
        if self.rope_scaling and self.head_features > MAX_SCALED_HEAD_DIM:
            raise ValueError(f"with rope_scaling, head_dim may be at most {MAX_SCALED_HEAD_DIM}")
        return self

    @model_validator(mode="after")
    def _windows_fit(self) -> Self:
        if 0 < len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} of the {self.num_hidden_layers} layers")
        return self

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_features(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None

    def rotation(self) -> dict[str, Any]:
        """The attributes of `rotary_embedding`."""
        if self.rope_scaling is None:
            return {"theta": self.rope_theta}
        scaled = self.rope_scaling.attributes(self.rope_theta, self.head_features, self.max_position_embeddings)
        return {"theta": self.rope_theta, **scaled}


def build(config: Config) -> Graph:
    b = GraphBuilder("llama")
    x, table = embed_tokens(b, "embed_tokens", config.vocab_size, config.hidden_size, config.dtype)
    for layer in range(config.num_hidden_layers):
        with b.scope("layers", layer):
            x = block(b, x, layer, config)
    x = b.rms_norm(x, eps=config.rms_norm_eps, name="norm")
    return b.build(text_head(b, x, table, config, "score"))


def block(b: GraphBuilder, x: Tensor, layer: int, config: Config) -> Tensor:
    normed = b.rms_norm(x, eps=config.rms_norm_eps, name="input_layernorm")
    x = b.add(x, self_attention(b, normed, config.window(layer), config), name="attn_residual")
    normed = b.rms_norm(x, eps=config.rms_norm_eps, name="post_attention_layernorm")
    return b.add(x, feed_forward(b, normed, config), name="mlp_residual")


def self_attention(b: GraphBuilder, x: Tensor, window: int | None, config: Config) -> Tensor:
    def project(role: str, count: int) -> Tensor:
        return heads(b, x, role, count, config.head_features, use_bias=config.attention_bias or config.qkv_bias)

    def rotated(role: str, count: int) -> Tensor:
        y = project(role, count)
        if config.qk_norm:
            y = b.rms_norm(y, eps=config.rms_norm_eps, name=f"{role}_norm")
        return b.rotary_embedding(y, name=f"{role}_rotary", **config.rotation())

    with b.scope("self_attn"):
        q, k = rotated("q", config.num_attention_heads), rotated("k", config.key_heads)
        v = project("v", config.key_heads)
        y = b.attention(q, k, v, causal=True, window=window, dropout=config.attention_dropout, name="attention")
        return b.linear(merge_heads(b, y), config.hidden_size, use_bias=config.attention_bias, name="o_proj")


def feed_forward(b: GraphBuilder, x: Tensor, config: Config) -> Tensor:
    with b.scope("mlp"):
        gate = b.linear(x, config.intermediate_size, use_bias=config.mlp_bias, name="gate_proj")
        up = b.linear(x, config.intermediate_size, use_bias=config.mlp_bias, name="up_proj")
        gated = b.mul(activate(b, gate, config.hidden_act), up, name="gated")
        return b.linear(gated, config.hidden_size, use_bias=config.mlp_bias, name="down_proj")
