"""Llama: grouped-query attention, rotary embeddings, RMS norm and SwiGLU; by default Llama 3 8B."""

from ffcli import Graph
from ffcli_models.config_types import Natural
from ffcli_models.decoder import Attention, Block, Decoder
from ffcli_models.decoder_config import MixedWindowsConfig
from ffcli_models.feed_forward import Mlp
from ffcli_models.hugging_face_layers import Activation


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
