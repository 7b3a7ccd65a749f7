"""Phi-3 and Phi-4: Llama's blocks, with LongRoPE and partly rotated heads; by default Phi-3-mini-4k."""

from typing import Any

from ffcli import Graph
from ffcli_models.parts.config_types import Probability
from ffcli_models.parts.decoder import Attention, Block, Decoder
from ffcli_models.parts.decoder_config import GroupedQueryConfig, Theta
from ffcli_models.parts.family import Family, WeightLayout
from ffcli_models.parts.feed_forward import Mlp
from ffcli_models.parts.hugging_face_config import Positions, Width
from ffcli_models.parts.hugging_face_layers import Activation


class Config(GroupedQueryConfig):
    vocab_size: Width = 32064
    hidden_size: Width = 3072
    intermediate_size: Width = 8192
    num_key_value_heads: Width | None = None
    sliding_window: Positions | None = 2047
    max_position_embeddings: Positions = 4096
    rope_theta: Theta = 10000.0
    hidden_act: Activation = "silu"
    #: The share of a head's features that are rotated.
    partial_rotary_factor: Probability = 1.0
    resid_pdrop: Probability = 0.0

    @property
    def rotary_features(self) -> int:
        return int(self.head_features * self.partial_rotary_factor)


def build(config: Config) -> Graph:
    """A decoder whose blocks are all alike."""
    attention = Attention(
        key_heads=config.key_heads,
        head_features=config.head_features,
        rotation=config.rotation(),
        rotary_features=config.rotary_features,
        window=config.sliding_window,
    )
    block = Block(attention, Mlp(config.intermediate_size, config.hidden_act))
    return Decoder(config, residual_dropout=config.resid_pdrop).build("phi3", [block] * config.num_hidden_layers)


def _with_longrope_as_in_other_families(keys: dict[str, Any]) -> dict[str, Any]:
    """Early files call LongRoPE `su` or `yarn`. Its original length is a key of the file's own, with a default."""
    keys = dict(keys)
    if keys.get("original_max_position_embeddings") is None:
        keys["original_max_position_embeddings"] = 4096
    for name in ("rope_scaling", "rope_parameters"):
        rope = keys.get(name)
        if isinstance(rope, dict) and str(rope.get("rope_type") or rope.get("type")).strip().lower() in ("su", "yarn"):
            keys[name] = rope | {"rope_type": "longrope"}
    return keys


FAMILIES = [
    Family(
        "phi3",
        "Phi3",
        defaults={"sliding_window": None},
        ignored_keys=("auto_map", "embd_pdrop", "full_attn_mod", "interpolate_factor"),
        normalize=_with_longrope_as_in_other_families,
        weights=WeightLayout(
            fused={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
        ),
    )
]
