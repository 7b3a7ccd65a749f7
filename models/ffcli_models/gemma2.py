"""Gemma 2: norms on both sides of each layer, capped scores, and a window in every other block; by default the 2B."""

from collections.abc import Sequence

from ffcli import Graph
from ffcli_models.parts.decoder import Attention, Block, Decoder
from ffcli_models.parts.decoder_config import MixedWindowsConfig, Theta
from ffcli_models.parts.family import Family
from ffcli_models.parts.feed_forward import Mlp
from ffcli_models.parts.hugging_face_config import Layers, Positions, Positive, Width
from ffcli_models.parts.hugging_face_layers import Activation


class GemmaConfig(MixedWindowsConfig):
    """The keys that Gemma 3 has too."""

    vocab_size: Width = 256000
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Width = 8
    num_key_value_heads: Width | None = 4
    head_dim: Width | None = 256
    sliding_window: Positions | None = 4096
    rms_norm_eps: Positive = 1e-6
    rope_theta: Theta = 10000.0
    tie_word_embeddings: bool = True
    hidden_activation: Activation = "gelu_pytorch_tanh"
    attention_bias: bool = False
    #: Scores are divided by its square root.
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: Positive | None = 30.0


class Config(GemmaConfig):
    attn_logit_softcapping: Positive | None = 50.0


def build(config: Config) -> Graph:
    """A Gemma decoder with capped attention scores."""
    rotation, attentions = config.rotation(), []
    for layer in range(config.num_hidden_layers):
        attention = Attention(
            key_heads=config.key_heads,
            head_features=config.head_features,
            rotation=rotation,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.window(layer),
            softcap=config.attn_logit_softcapping,
        )
        attentions.append(attention)
    return build_gemma("gemma2", config, attentions)


def build_gemma(name: str, config: GemmaConfig, attentions: Sequence[Attention]) -> Graph:
    """Either version, given each block's attention."""
    decoder = Decoder(
        config,
        embedding_scale=config.hidden_size**0.5,
        post_norms=True,
        zero_centered_norms=True,
        logit_softcap=config.final_logit_softcapping,
    )
    feed_forward = Mlp(config.intermediate_size, config.hidden_activation)
    return decoder.build(name, [Block(attention, feed_forward) for attention in attentions])


FAMILIES = [Family("gemma2", "Gemma2", ignored_keys=("hidden_act", "sliding_window_size"))]
