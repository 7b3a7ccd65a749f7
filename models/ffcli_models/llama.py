"""Llama: grouped-query attention, rotary embeddings, RMS norm and SwiGLU; by default Llama 3 8B."""

from ffcli import Graph
from ffcli_models.parts.config_types import Natural
from ffcli_models.parts.decoder import Attention, Block, Decoder
from ffcli_models.parts.decoder_config import MixedWindowsConfig
from ffcli_models.parts.family import Family
from ffcli_models.parts.feed_forward import Mlp
from ffcli_models.parts.hugging_face_layers import Activation


class Config(MixedWindowsConfig):
    hidden_act: Activation = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    #: Biases on queries, keys and values but not on the output, as in Qwen2.
    qkv_bias: bool = False
    #: An RMS norm on each head's queries and keys, as in Qwen3.
    qk_norm: bool = False
    use_sliding_window: bool = True
    #: The first layer that has the window, unless `layer_types` lists them all.
    max_window_layers: Natural = 0

    def slides_by_pattern(self, layer: int) -> bool:
        return layer >= self.max_window_layers


def build(config: Config) -> Graph:
    """A decoder whose blocks differ only in their window."""
    rotation, blocks = config.rotation(), []
    for layer in range(config.num_hidden_layers):
        attention = Attention(
            key_heads=config.key_heads,
            head_features=config.head_features,
            rotation=rotation,
            qkv_bias=config.attention_bias or config.qkv_bias,
            output_bias=config.attention_bias,
            qk_norm=config.qk_norm,
            window=config.window(layer) if config.use_sliding_window else None,
        )
        blocks.append(Block(attention, Mlp(config.intermediate_size, config.hidden_act, config.mlp_bias)))
    return Decoder(config).build("llama", blocks)


_DEFAULTS = {"vocab_size": 32000, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_QWEN_DEFAULTS = _DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_OUR_KEYS = ("qkv_bias", "qk_norm")
_QWEN_WINDOW_KEYS = ("use_sliding_window", "max_window_layers")

FAMILIES = [
    Family(
        "llama",
        "Llama",
        defaults=_DEFAULTS | {"intermediate_size": 11008, "num_key_value_heads": None, "max_position_embeddings": 2048},
        unread_keys=(*_OUR_KEYS, *_QWEN_WINDOW_KEYS, "sliding_window", "layer_types"),
    ),
    Family(
        "mistral",
        "Mistral",
        defaults=_DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 4096},
        unread_keys=(*_OUR_KEYS, *_QWEN_WINDOW_KEYS, "attention_bias", "mlp_bias"),
    ),
    Family(
        "qwen2",
        "Qwen2",
        defaults=_QWEN_DEFAULTS | {"qkv_bias": True},
        unread_keys=(*_OUR_KEYS, "attention_bias", "mlp_bias"),
    ),
    Family(
        "qwen3",
        "Qwen3",
        defaults=_QWEN_DEFAULTS | {"qk_norm": True, "head_dim": 128},
        unread_keys=(*_OUR_KEYS, "mlp_bias"),
    ),
]
