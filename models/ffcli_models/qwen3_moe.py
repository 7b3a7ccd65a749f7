"""Qwen3-MoE: normalized queries and keys, and many small experts; by default Qwen3-30B-A3B."""

from ffcli import Graph
from ffcli_models.parts.config_types import Natural
from ffcli_models.parts.decoder import Attention, Block, Decoder
from ffcli_models.parts.decoder_config import GroupedQueryConfig, Theta, check_chosen
from ffcli_models.parts.family import Family
from ffcli_models.parts.feed_forward import ExpertActivation, Mixture, Mlp, Router
from ffcli_models.parts.hugging_face_config import Layers, Positions, Positive, Width


class Config(GroupedQueryConfig):
    vocab_size: Width = 151936
    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_hidden_layers: Layers = 48
    num_key_value_heads: Width | None = 4
    head_dim: Width | None = 128
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Positions = 40960
    rope_theta: Theta = 1e6
    hidden_act: ExpertActivation = "silu"
    attention_bias: bool = False
    use_sliding_window: bool = False
    #: With none, every block is dense.
    num_experts: Natural = 128
    num_experts_per_tok: Width = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = True
    #: One block in this many has experts, unless `mlp_only_layers` lists it.
    decoder_sparse_step: Width = 1
    mlp_only_layers: tuple[Natural, ...] = ()

    def check(self) -> None:
        super().check()
        if self.num_experts:
            check_chosen(self.num_experts_per_tok, "num_experts", self.num_experts)

    def has_experts(self, layer: int) -> bool:
        """Whether a block is a mixture of experts."""
        in_step = (layer + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and in_step and layer not in self.mlp_only_layers


def build(config: Config) -> Graph:
    """A decoder in which each block has either experts or a dense MLP."""
    attention = Attention(
        key_heads=config.key_heads,
        head_features=config.head_features,
        rotation=config.rotation(),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
        window=config.sliding_window if config.use_sliding_window else None,
    )
    router = Router(experts=config.num_experts, chosen=config.num_experts_per_tok, normalize=config.norm_topk_prob)
    sparse = Block(attention, Mixture(router, config.moe_intermediate_size, config.hidden_act))
    dense = Block(attention, Mlp(config.intermediate_size, config.hidden_act))
    blocks = [sparse if config.has_experts(layer) else dense for layer in range(config.num_hidden_layers)]
    return Decoder(config).build("qwen3_moe", blocks)


FAMILIES = [
    Family(
        "qwen3_moe",
        "Qwen3Moe",
        defaults={
            "num_hidden_layers": 24,
            "head_dim": None,
            "max_position_embeddings": 32768,
            "rope_theta": 10000.0,
            "sliding_window": 4096,
            "norm_topk_prob": False,
        },
        aliases={"num_local_experts": "num_experts"},
        ignored_keys=("max_window_layers",),
        assumed_values={"use_qk_norm": True},
    )
]
