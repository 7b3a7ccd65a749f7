"""GPT-2, the decoder with learned positions; by default the smallest, of 124 million parameters."""

from typing import Self

from pydantic import model_validator

from ffcli import Graph, Tensor
from ffcli_models.parts.config_types import Probability
from ffcli_models.parts.family import CLASSIFIERS, Family, WeightLayout
from ffcli_models.parts.hugging_face_config import Layers, Positions, Positive, TextConfig, Width, check_divides
from ffcli_models.parts.hugging_face_layers import (
    Activation,
    Builder,
    activate,
    dropout,
    embed_tokens,
    heads,
    merge_heads,
    text_head,
)


class Config(TextConfig):
    vocab_size: Width = 50257
    n_positions: Positions = 1024
    n_embd: Width = 768
    n_layer: Layers = 12
    n_head: Width = 12
    #: By default, 4 * n_embd.
    n_inner: Width | None = None
    activation_function: Activation = "gelu_new"
    resid_pdrop: Probability = 0.1
    embd_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        check_divides("n_head", self.n_head, "n_embd", self.n_embd)
        return self


def build(config: Config) -> Graph:
    """From `input_ids` to what the head gives."""
    b = Builder("gpt2", config.initializer_range)
    b.assume(f"seq <= {config.n_positions}")
    tokens, table = embed_tokens(b, "wte", config.vocab_size, config.n_embd, config.dtype)
    ids = b.arange("seq", name="position_ids")
    positions = b.embedding(ids, config.n_positions, config.n_embd, dtype=config.dtype, name="wpe")
    x = dropout(b, b.add(tokens, positions, name="embeddings"), config.embd_pdrop, "drop")
    for layer in range(config.n_layer):
        with b.scope("h", layer):
            x = block(b, x, layer, config)
    x = b.layer_norm(x, eps=config.layer_norm_epsilon, name="ln_f")
    return b.build(text_head(b, x, table, config, "classifier"))


def block(b: Builder, x: Tensor, layer: int, config: Config) -> Tensor:
    """Attention and an MLP, each after a layer norm and around a residual."""
    normed = b.layer_norm(x, eps=config.layer_norm_epsilon, name="ln_1")
    x = b.add(x, self_attention(b, normed, layer, config), name="attn_residual")
    normed = b.layer_norm(x, eps=config.layer_norm_epsilon, name="ln_2")
    return b.add(x, feed_forward(b, normed, config), name="mlp_residual")


def self_attention(b: Builder, x: Tensor, layer: int, config: Config) -> Tensor:
    """Causal attention, with `c_attn` as three projections."""
    features = config.n_embd // config.n_head
    scale = None if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale = (scale or features**-0.5) / (layer + 1)
    with b.scope("attn"):
        q, k, v = (heads(b, x, role, config.n_head, features, use_bias=True) for role in "qkv")
        x = b.attention(q, k, v, causal=True, scale=scale, dropout=config.attn_pdrop, name="attention")
        x = into_residual(b, merge_heads(b, x), config)
        return dropout(b, x, config.resid_pdrop, "resid_dropout")


def feed_forward(b: Builder, x: Tensor, config: Config) -> Tensor:
    """The MLP of a block."""
    with b.scope("mlp"):
        x = b.linear(x, config.n_inner or 4 * config.n_embd, name="c_fc")
        x = into_residual(b, activate(b, x, config.activation_function), config)
        return dropout(b, x, config.resid_pdrop)


def into_residual(b: Builder, x: Tensor, config: Config) -> Tensor:
    """The last projection of half a block. All are added up, so each starts smaller by the root of their number."""
    return b.linear(x, config.n_embd, initializers={"weight": b.normal((2 * config.n_layer) ** -0.5)}, name="c_proj")


FAMILIES = [
    Family(
        "gpt2",
        "GPT2",
        heads={"LMHeadModel": "lm", **CLASSIFIERS},
        aliases={
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
        weights=WeightLayout(
            base_model="transformer", fused={"c_attn": ("q_proj", "k_proj", "v_proj")}, transposed=r"\.c_\w+\.weight$"
        ),
    )
]
