"""Mixtral: Llama's attention, with a mixture of experts in every block; by default Mixtral 8x7B."""

from ffcli import Graph
from ffcli_models.parts.decoder import Attention, Block, Decoder
from ffcli_models.parts.decoder_config import GroupedQueryConfig, Theta, check_chosen
from ffcli_models.parts.family import Family, WeightLayout
from ffcli_models.parts.feed_forward import ExpertActivation, Mixture, Router
from ffcli_models.parts.hugging_face_config import Positions, Width


class Config(GroupedQueryConfig):
    """The keys of a config.json, with their defaults. Those that every decoder has are inherited."""

    vocab_size: Width = 32000
    max_position_embeddings: Positions = 32768
    rope_theta: Theta = 1e6
    hidden_act: ExpertActivation = "silu"
    num_local_experts: Width = 8
    num_experts_per_tok: Width = 2

    def check(self) -> None:
        super().check()
        check_chosen(self.num_experts_per_tok, "num_local_experts", self.num_local_experts)


def build(config: Config) -> Graph:
    """A decoder whose blocks are all alike."""
    attention = Attention(
        key_heads=config.key_heads,
        head_features=config.head_features,
        rotation=config.rotation(),
        window=config.sliding_window,
    )
    router = Router(experts=config.num_local_experts, chosen=config.num_experts_per_tok, normalize=True)
    block = Block(attention, Mixture(router, config.intermediate_size, config.hidden_act))
    return Decoder(config).build("mixtral", [block] * config.num_hidden_layers)


FAMILIES = [
    Family(
        "mixtral",
        "Mixtral",
        defaults={"max_position_embeddings": 131072},
        aliases={"num_experts": "num_local_experts"},
        weights=WeightLayout(
            renamed_in_checkpoints={
                r"\.mlp\.": ".block_sparse_moe.",
                r"\*\.gate_proj": "*.w1",  # the star stands for an expert's number
                r"\*\.down_proj": "*.w2",
                r"\*\.up_proj": "*.w3",
            }
        ),
    )
]
