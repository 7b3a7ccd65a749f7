"""DeepSeek V3, R1 and Kimi K2: latent attention, and experts chosen by sigmoid scores; by default V3, of 671B."""

from ffcli import Graph
from ffcli_models.deepseek import DeepseekConfig, build_deepseek
from ffcli_models.feed_forward import Groups, Router
from ffcli_models.hugging_face_config import Layers, Width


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
    return build_deepseek("deepseek_v3", config, interleaved=config.rope_interleave)
