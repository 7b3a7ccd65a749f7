"""gpt-oss: attention sinks, a window in every other block, and experts with a clamped SwiGLU; by default the 120B."""

from ffcli import Graph
from ffcli_models.parts.decoder import Attention, Block, Decoder
from ffcli_models.parts.decoder_config import MixedWindowsConfig, Theta, check_chosen
from ffcli_models.parts.family import FUSED_EXPERTS, Family, WeightLayout
from ffcli_models.parts.feed_forward import Mixture, Router
from ffcli_models.parts.hugging_face_config import Layers, Positions, Positive, Width
from ffcli_models.parts.rope import RopeScaling


class Config(MixedWindowsConfig):
    vocab_size: Width = 201088
    hidden_size: Width = 2880
    intermediate_size: Width = 2880
    num_hidden_layers: Layers = 36
    num_attention_heads: Width = 64
    head_dim: Width | None = 64
    sliding_window: Positions | None = 128
    max_position_embeddings: Positions = 131072
    rope_theta: Theta = 150000.0
    rope_scaling: RopeScaling | None = RopeScaling(
        rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False
    )
    attention_bias: bool = True
    num_local_experts: Width = 128
    num_experts_per_tok: Width = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def check(self) -> None:
        super().check()
        check_chosen(self.num_experts_per_tok, "num_local_experts", self.num_local_experts)


def build(config: Config) -> Graph:
    """A decoder whose blocks all have experts, and differ only in their window."""
    router = Router(
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        scoring="softmax_of_chosen",
        bias=True,
        name="router",
    )
    swiglu = {"use_bias": True, "alpha": config.swiglu_alpha, "limit": config.swiglu_limit, "up_offset": 1.0}
    experts = Mixture(router, config.intermediate_size, "silu", attributes=swiglu)
    rotation, blocks = config.rotation(), []
    for layer in range(config.num_hidden_layers):
        attention = Attention(
            key_heads=config.key_heads,
            head_features=config.head_features,
            rotation=rotation,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            window=config.window(layer),
            sinks=True,
        )
        blocks.append(Block(attention, experts))
    return Decoder(config).build("gpt_oss", blocks)


FAMILIES = [
    Family(
        "gpt_oss",
        "GptOss",
        aliases={"num_experts": "num_local_experts"},
        ignored_keys=("hidden_act", "experts_per_token", "initial_context_length"),
        weights=WeightLayout(
            fused=FUSED_EXPERTS | {"experts.gate_up_proj_bias": ("experts.gate_proj_bias", "experts.up_proj_bias")},
            interleaved=True,
            transposed=r"experts\.\w+_proj$",
            renamed={r"attention\.sinks$": "sinks"},
        ),
    )
]
