"""What DeepSeek V2 and V3 share: latent attention, and shared experts beside routed ones. Their routers differ."""

from ffcli import Graph
from ffcli_models.parts.config_types import Natural
from ffcli_models.parts.decoder import Block, Decoder, LatentAttention
from ffcli_models.parts.decoder_config import DecoderConfig, Theta, check_chosen
from ffcli_models.parts.feed_forward import ExpertActivation, Groups, Mixture, Mlp, Router
from ffcli_models.parts.hugging_face_config import Positions, Positive, Width, check_divides
from ffcli_models.parts.rope import RopeScaling

#: Sizes that follow from others, the loss that balances the load, and the multi-token head, which transformers drops.
IGNORED_KEYS = (
    *("num_key_value_heads", "head_dim", "qk_head_dim"),
    *("aux_loss_alpha", "seq_aux", "ep_size", "auto_map"),
    *("num_nextn_predict_layers", "num_mtp_layers"),
)


class DeepseekConfig(DecoderConfig):
    """The defaults are V3's."""

    num_attention_heads: Width = 128
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Positions = 163840
    rope_theta: Theta = 10000.0
    rope_scaling: RopeScaling | None = RopeScaling(
        rope_type="yarn", factor=40, original_max_position_embeddings=4096, mscale=1, mscale_all_dim=1
    )
    hidden_act: ExpertActivation = "silu"
    attention_bias: bool = False
    #: Null projects the queries in one step.
    q_lora_rank: Width | None = 1536
    kv_lora_rank: Width = 512
    qk_nope_head_dim: Width = 128
    qk_rope_head_dim: Width = 64
    v_head_dim: Width = 128
    #: How many blocks at the start have no experts.
    first_k_dense_replace: Natural = 3
    moe_intermediate_size: Width = 2048
    n_routed_experts: Width = 256
    n_shared_experts: Natural | None = 1
    num_experts_per_tok: Width = 8
    n_group: Width = 8
    topk_group: Width = 4
    routed_scaling_factor: Positive = 2.5

    @property
    def rotary_features(self) -> int:
        return self.qk_rope_head_dim

    def router(self) -> Router:
        """How this version chooses and weighs experts."""
        raise NotImplementedError

    def check(self) -> None:
        check_chosen(self.num_experts_per_tok, "n_routed_experts", self.n_routed_experts)
        if groups := self.router().groups:
            self._check_groups(groups)

    def _check_groups(self, groups: Groups) -> None:
        check_divides("n_group", groups.count, "n_routed_experts", self.n_routed_experts)
        size = self.n_routed_experts // groups.count
        if groups.chosen > groups.count:
            raise ValueError(f"topk_group ({groups.chosen}) is more than n_group ({groups.count}); change one of them")
        if size < groups.best:
            raise ValueError(f"a group needs {groups.best} experts, but n_routed_experts / n_group is {size}")
        check_chosen(self.num_experts_per_tok, "the experts in topk_group groups", groups.chosen * size)


def build_deepseek(name: str, config: DeepseekConfig, *, interleaved: bool = True, mlp_bias: bool = False) -> Graph:
    """Either version, with the router that its configuration gives."""
    scale = None
    if config.rope_scaling and config.rope_scaling.mscale_all_dim:
        features = config.qk_nope_head_dim + config.qk_rope_head_dim
        scale = features**-0.5 * config.rope_scaling.yarn_magnitude(config.rope_scaling.mscale_all_dim) ** 2
    attention = LatentAttention(
        query_rank=config.q_lora_rank,
        key_value_rank=config.kv_lora_rank,
        plain_features=config.qk_nope_head_dim,
        rotary_features=config.qk_rope_head_dim,
        value_features=config.v_head_dim,
        rotation=config.rotation() | {"interleaved": interleaved},
        bias=config.attention_bias,
        scale=scale,
    )
    shared = None
    if config.n_shared_experts:
        shared = Mlp(config.n_shared_experts * config.moe_intermediate_size, config.hidden_act, mlp_bias)
    sparse = Block(attention, Mixture(config.router(), config.moe_intermediate_size, config.hidden_act, shared))
    dense = Block(attention, Mlp(config.intermediate_size, config.hidden_act, mlp_bias))
    blocks = [dense if layer < config.first_k_dense_replace else sparse for layer in range(config.num_hidden_layers)]
    return Decoder(config).build(name, blocks)
