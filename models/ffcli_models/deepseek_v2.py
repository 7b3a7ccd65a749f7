"""DeepSeek V2: latent attention, and experts chosen by softmax scores; by default the one of 236B."""

from typing import Annotated, Literal

from ffcli import Graph
from ffcli_models.parts.config_types import Natural
from ffcli_models.parts.deepseek import IGNORED_KEYS, DeepseekConfig, build_deepseek
from ffcli_models.parts.family import Family
from ffcli_models.parts.feed_forward import Groups, Router
from ffcli_models.parts.hugging_face_config import WORD, Layers, Positive, Width
from ffcli_models.parts.rope import RopeScaling


class Config(DeepseekConfig):
    vocab_size: Width = 102400
    hidden_size: Width = 5120
    intermediate_size: Width = 12288
    num_hidden_layers: Layers = 60
    rope_scaling: RopeScaling | None = RopeScaling(
        rope_type="yarn", factor=40, original_max_position_embeddings=4096, mscale=0.707, mscale_all_dim=0.707
    )
    mlp_bias: bool = False
    first_k_dense_replace: Natural = 1
    moe_intermediate_size: Width = 1536
    n_routed_experts: Width = 160
    n_shared_experts: Natural | None = 2
    num_experts_per_tok: Width = 6
    topk_method: Annotated[Literal["greedy", "group_limited_greedy"], WORD] = "group_limited_greedy"
    topk_group: Width = 3
    routed_scaling_factor: Positive = 16.0

    def router(self) -> Router:
        return Router(
            experts=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            scale=self.routed_scaling_factor,
            groups=None if self.topk_method == "greedy" else Groups(self.n_group, self.topk_group, best=1),
            single_precision=True,
        )


def build(config: Config) -> Graph:
    """A DeepSeek decoder with V2's router."""
    return build_deepseek("deepseek_v2", config, mlp_bias=config.mlp_bias)


FAMILIES = [
    Family(
        "deepseek_v2",
        "DeepseekV2",
        heads={"ForCausalLM": "lm", "ForSequenceClassification": "sequence_classification", "Model": None},
        defaults={
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "max_position_embeddings": 2048,
            "rope_scaling": None,
            "first_k_dense_replace": 0,
            "moe_intermediate_size": 1407,
            "n_routed_experts": 64,
            "topk_method": "greedy",
            "routed_scaling_factor": 1.0,
        },
        aliases={"num_experts": "n_routed_experts"},
        ignored_keys=IGNORED_KEYS,
        assumed_values={"moe_layer_freq": 1, "scoring_func": "softmax", "norm_topk_prob": False},
    )
]
