"""Gemma 3's language model: normalized queries and keys, and a window in five blocks of six; by default the 1B."""

from ffcli import Graph
from ffcli_models.gemma2 import GemmaConfig, build_gemma
from ffcli_models.parts.decoder import Attention
from ffcli_models.parts.decoder_config import Theta
from ffcli_models.parts.family import Family
from ffcli_models.parts.hugging_face_config import Positions, Positive, Width


class Config(GemmaConfig):
    vocab_size: Width = 262144
    hidden_size: Width = 1152
    intermediate_size: Width = 6912
    num_attention_heads: Width = 4
    num_key_value_heads: Width | None = 1
    sliding_window: Positions | None = 512
    max_position_embeddings: Positions = 32768
    final_logit_softcapping: Positive | None = None
    #: This and `rope_scaling` are for the blocks with no window.
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 10000.0
    #: One block in this many has no window, unless `layer_types` lists them all.
    sliding_window_pattern: Width = 6

    def slides_by_pattern(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0


def build(config: Config) -> Graph:
    """A Gemma decoder whose blocks with a window have their own rotary frequencies."""
    local, distant = {"theta": config.rope_local_base_freq}, config.rotation()
    attentions = []
    for layer in range(config.num_hidden_layers):
        attention = Attention(
            key_heads=config.key_heads,
            head_features=config.head_features,
            rotation=local if config.slides(layer) else distant,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.window(layer),
        )
        attentions.append(attention)
    return build_gemma("gemma3", config, attentions)


FAMILIES = [
    Family(
        "gemma3_text",
        "Gemma3",
        heads={"ForCausalLM": "lm", "TextForSequenceClassification": "sequence_classification", "TextModel": None},
        defaults={
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "sliding_window": 4096,
            "max_position_embeddings": 131072,
        },
        aliases={"_sliding_window_pattern": "sliding_window_pattern"},
        ignored_keys=("hidden_act", "sliding_window_size"),
    )
]
