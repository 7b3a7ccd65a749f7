"""The decoder that Llama and its descendants share. A family says which parts each of its blocks has.

Scopes and names are those of transformers' modules. What it fuses, such as Phi-3's `qkv_proj`, stays apart here, so
that each projection can be sliced by heads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ffcli import Graph, Tensor
from ffcli_models.parts.decoder_config import DecoderConfig
from ffcli_models.parts.feed_forward import Mixture, Mlp, mixture, mlp
from ffcli_models.parts.hugging_face_layers import Builder, dropout, embed_tokens, heads, merge_heads, text_head

#: transformers gives the norms of DeepSeek's latent vectors this, whatever `rms_norm_eps` is.
LATENT_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Grouped-query attention."""

    key_heads: int
    head_features: int
    #: The attributes of `rotary_embedding`, and how many of a head's first features it rotates, if not all.
    rotation: Mapping[str, Any]
    rotary_features: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention: keys and values, and perhaps queries, pass through a low rank."""

    query_rank: int | None
    key_value_rank: int
    #: A key has features of its head's own, which are not rotated, and then rotated ones that all heads share.
    plain_features: int
    rotary_features: int
    value_features: int
    rotation: Mapping[str, Any]
    bias: bool
    scale: float | None


@dataclass(frozen=True)
class Block:
    """The two halves of a decoder layer."""

    attention: Attention | LatentAttention
    feed_forward: Mlp | Mixture


@dataclass(frozen=True)
class Decoder:
    """Token embeddings, residual blocks with RMS norms, and a head."""

    config: DecoderConfig
    embedding_scale: float | None = None
    residual_dropout: float = 0.0
    #: Each half of a block has a norm after it, as well as one before.
    post_norms: bool = False
    zero_centered_norms: bool = False
    logit_softcap: float | None = None

    def build(self, name: str, blocks: Sequence[Block]) -> Graph:
        """The whole model, with these blocks."""
        config = self.config
        b = Builder(name, config.initializer_range)
        x, table = embed_tokens(b, "embed_tokens", config.vocab_size, config.hidden_size, config.dtype)
        if self.embedding_scale:
            x = b.scalar_mul(x, self.embedding_scale, name="embed_scale")
        for layer, block in enumerate(blocks):
            with b.scope("layers", layer):
                x = self.block(b, x, block)
        y = text_head(b, self.norm(b, x, "norm"), table, config, "score", config.token_classification_bias)
        if self.logit_softcap and config.head == "lm":
            y = b.tanh(b.scalar_div(y, self.logit_softcap, name="softcap_divide"), name="softcap_tanh")
            y = b.scalar_mul(y, self.logit_softcap, name="logits")
        return b.build(y)

    def block(self, b: Builder, x: Tensor, block: Block) -> Tensor:
        """One decoder layer: each half after a norm, and around a residual."""
        y = self.norm(b, x, "input_layernorm")
        with b.scope("self_attn"):
            if isinstance(block.attention, LatentAttention):
                y = self.latent_attention(b, y, block.attention)
            else:
                y = self.attention(b, y, block.attention)
        if self.post_norms:
            y = self.norm(b, y, "post_attention_layernorm")
        x = b.add(x, dropout(b, y, self.residual_dropout, "resid_attn_dropout"), name="attn_residual")

        y = self.norm(b, x, "pre_feedforward_layernorm" if self.post_norms else "post_attention_layernorm")
        with b.scope("mlp"):
            if isinstance(block.feed_forward, Mixture):
                y = mixture(b, y, block.feed_forward)
            else:
                y = mlp(b, y, block.feed_forward)
        if self.post_norms:
            y = self.norm(b, y, "post_feedforward_layernorm")
        return b.add(x, dropout(b, y, self.residual_dropout, "resid_mlp_dropout"), name="mlp_residual")

    def norm(self, b: Builder, x: Tensor, name: str) -> Tensor:
        """An RMS norm of the kind that this family has throughout."""
        return b.rms_norm(x, eps=self.config.rms_norm_eps, zero_centered=self.zero_centered_norms, name=name)

    def attention(self, b: Builder, x: Tensor, layer: Attention) -> Tensor:
        """Causal grouped-query attention, from its projections to `o_proj`."""

        def project(role: str, count: int) -> Tensor:
            return heads(b, x, role, count, layer.head_features, use_bias=layer.qkv_bias)

        def rotated(role: str, count: int) -> Tensor:
            y = project(role, count)
            if layer.qk_norm:
                y = self.norm(b, y, f"{role}_norm")
            if layer.rotary_features in (None, layer.head_features):
                return b.rotary_embedding(y, name=f"{role}_rotary", **layer.rotation)
            rotary, kept = _split_features(b, y, layer.rotary_features, f"{role}_parts")
            rotary = b.rotary_embedding(rotary, name=f"{role}_rotary", **layer.rotation)
            return b.concat([rotary, kept], axis=-1, name=f"{role}_joined")

        y = b.attention(
            rotated("q", self.config.num_attention_heads),
            rotated("k", layer.key_heads),
            project("v", layer.key_heads),
            causal=True,
            scale=layer.scale,
            dropout=self.config.attention_dropout,
            window=layer.window,
            softcap=layer.softcap,
            use_sinks=layer.sinks,
            initializers={"sinks": b.normal()} if layer.sinks else None,
            name="attention",
        )
        return b.linear(merge_heads(b, y), self.config.hidden_size, use_bias=layer.output_bias, name="o_proj")

    def latent_attention(self, b: Builder, x: Tensor, layer: LatentAttention) -> Tensor:
        """Causal latent attention, with keys and values expanded for each head, as in training."""
        count, plain = self.config.num_attention_heads, layer.plain_features
        batch, positions, _ = x.shape

        latent, projection = x, "q_proj"
        if layer.query_rank:
            latent = b.linear(x, layer.query_rank, use_bias=layer.bias, name="q_a_proj")
            latent, projection = b.rms_norm(latent, eps=LATENT_EPS, name="q_a_layernorm"), "q_b_proj"
        q = heads(b, latent, "q", count, plain + layer.rotary_features, use_bias=False, projection=projection)
        q_plain, q_rotated = _split_features(b, q, plain, "q_parts")
        q_rotated = b.rotary_embedding(q_rotated, name="q_rotary", **layer.rotation)
        q = b.concat([q_plain, q_rotated], axis=-1, name="q_joined")

        both = b.linear(x, layer.key_value_rank + layer.rotary_features, use_bias=layer.bias, name="kv_a_proj_with_mqa")
        latent, k_rotated = _split_features(b, both, layer.key_value_rank, "kv_a_parts")
        latent = b.rms_norm(latent, eps=LATENT_EPS, name="kv_a_layernorm")
        kv = heads(b, latent, "kv", count, plain + layer.value_features, use_bias=False, projection="kv_b_proj")
        k_plain, v = _split_features(b, kv, plain, "kv_parts")
        k_rotated = b.rotary_embedding(b.unsqueeze(k_rotated, [1], name="k_shared"), name="k_rotary", **layer.rotation)
        k_rotated = b.broadcast(k_rotated, [batch, count, positions, layer.rotary_features], name="k_repeated")
        k = b.concat([k_plain, k_rotated], axis=-1, name="k_joined")

        rate = self.config.attention_dropout
        y = b.attention(q, k, v, causal=True, scale=layer.scale, dropout=rate, name="attention")
        return b.linear(merge_heads(b, y), self.config.hidden_size, use_bias=layer.bias, name="o_proj")


def _split_features(b: Builder, x: Tensor, first: int, name: str) -> tuple[Tensor, ...]:
    """The first features, and the rest."""
    return b.split(x, [first, x.shape[-1] - first], axis=-1, name=name)
