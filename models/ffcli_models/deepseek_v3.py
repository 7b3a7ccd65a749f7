"""DeepSeek V3, R1 and Kimi K2: latent attention, and experts chosen by sigmoid scores; by default V3, of 671B."""

from ffcli import Graph
from ffcli_models.parts.deepseek import IGNORED_KEYS, DeepseekConfig, build_deepseek
from ffcli_models.parts.family import Family
from ffcli_models.parts.feed_forward import Groups, Router
from ffcli_models.parts.hugging_face_config import Layers, Width


class Config(DeepseekConfig):
    vocab_size: Width = 129280
    hidden_size: Width = 7168
    intermediate_size: Width = 18432
    num_hidden_layers: Layers = 61
    norm_topk_prob: bool = True
    rope_interleave: bool = True

    def router(self) -> Router:
        return Router(
            experts=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=Groups(self.n_group, self.topk_group, best=2),
            correction_bias=True,
            single_precision=True,
        )


def build(config: Config) -> Graph:
    """A DeepSeek decoder with V3's router."""
    return build_deepseek("deepseek_v3", config, interleaved=config.rope_interleave)


FAMILIES = [
    Family(
        model_type,
        "DeepseekV3",
        defaults={"max_position_embeddings": 4096, "rope_scaling": None},
        aliases={"num_local_experts": "n_routed_experts"},
        ignored_keys=IGNORED_KEYS,
        assumed_values={"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    )
    for model_type in ("deepseek_v3", "kimi_k2")
]
