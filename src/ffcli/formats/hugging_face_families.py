"""What transformers makes of a config.json: for each family, its keys, defaults and classes.

The facts are those of the configuration and model classes of transformers 4 and 5.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    #: The built-in that makes it.
    model: str
    #: What the names of its classes start with, and the built-in's `head` for each ending. The first is the default.
    prefix: str
    heads: Mapping[str, str | None]
    #: The values of keys that a file leaves out, where the built-in's differ.
    defaults: Mapping[str, Any]
    #: The built-in's keys that this family does not read.
    unread: tuple[str, ...] = ()
    aliases: Mapping[str, str] = {}
    #: Keys of the family's published files that change nothing.
    harmless: tuple[str, ...] = ()
    #: Keys of those files that the makers' own code reads, and the values that transformers takes for granted.
    assumed: Mapping[str, object] = {}


_CLASSIFIERS = {
    "ForSequenceClassification": "sequence_classification",
    "ForTokenClassification": "token_classification",
    "Model": None,
}
_TEXT = {"ForCausalLM": "lm", **_CLASSIFIERS}
_IMAGE = {"ForImageClassification": "image_classification"}

_DECODER = {"vocab_size": 32000, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_LLAMA = _DECODER | {"intermediate_size": 11008, "num_key_value_heads": None, "max_position_embeddings": 2048}
_MISTRAL = _DECODER | {"max_position_embeddings": 131072, "sliding_window": 4096}
_QWEN = _DECODER | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_OURS = ("qkv_bias", "qk_norm")
_QWEN_WINDOWS = ("use_sliding_window", "max_window_layers")

_QWEN3_MOE = {
    "num_hidden_layers": 24,
    "head_dim": None,
    "max_position_embeddings": 32768,
    "rope_theta": 10000.0,
    "sliding_window": 4096,
    "norm_topk_prob": False,
}
_DEEPSEEK_V2 = {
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
}
#: Sizes that follow from others, the loss that balances the load, and the multi-token head, which transformers drops.
_DEEPSEEK_HARMLESS = (
    *("num_key_value_heads", "head_dim", "qk_head_dim"),
    *("aux_loss_alpha", "seq_aux", "ep_size", "auto_map"),
    *("num_nextn_predict_layers", "num_mtp_layers"),
)
_DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3",
    _TEXT,
    {"max_position_embeddings": 4096, "rope_scaling": None},
    aliases={"num_local_experts": "n_routed_experts"},
    harmless=_DEEPSEEK_HARMLESS,
    assumed={"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
)
_GEMMA_HARMLESS = ("hidden_act", "sliding_window_size")
_GEMMA3 = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
}

#: By `model_type`.
FAMILIES = {
    "deepseek_v2": Family(
        "deepseek_v2",
        "DeepseekV2",
        {"ForCausalLM": "lm", "ForSequenceClassification": "sequence_classification", "Model": None},
        _DEEPSEEK_V2,
        aliases={"num_experts": "n_routed_experts"},
        harmless=_DEEPSEEK_HARMLESS,
        assumed={"moe_layer_freq": 1, "scoring_func": "softmax", "norm_topk_prob": False},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "gemma2": Family("gemma2", "Gemma2", _TEXT, {}, harmless=_GEMMA_HARMLESS),
    "gemma3_text": Family(
        "gemma3",
        "Gemma3",
        {"ForCausalLM": "lm", "TextForSequenceClassification": "sequence_classification", "TextModel": None},
        _GEMMA3,
        aliases={"_sliding_window_pattern": "sliding_window_pattern"},
        harmless=_GEMMA_HARMLESS,
    ),
    "gpt_oss": Family(
        "gpt_oss",
        "GptOss",
        _TEXT,
        {},
        aliases={"num_experts": "num_local_experts"},
        harmless=("hidden_act", "experts_per_token", "initial_context_length"),
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "mixtral": Family(
        "mixtral", "Mixtral", _TEXT, {"max_position_embeddings": 131072}, aliases={"num_experts": "num_local_experts"}
    ),
    "phi3": Family(
        "phi3",
        "Phi3",
        _TEXT,
        {"sliding_window": None},
        harmless=("auto_map", "embd_pdrop", "full_attn_mod", "interpolate_factor"),
    ),
    "qwen3_moe": Family(
        "qwen3_moe",
        "Qwen3Moe",
        _TEXT,
        _QWEN3_MOE,
        aliases={"num_local_experts": "num_experts"},
        harmless=("max_window_layers",),
        assumed={"use_qk_norm": True},
    ),
    "gpt2": Family("gpt2", "GPT2", {"LMHeadModel": "lm", **_CLASSIFIERS}, {}, aliases=_GPT2_ALIASES),
    "llama": Family("llama", "Llama", _TEXT, _LLAMA, (*_OURS, *_QWEN_WINDOWS, "sliding_window", "layer_types")),
    "mistral": Family("llama", "Mistral", _TEXT, _MISTRAL, (*_OURS, *_QWEN_WINDOWS, "attention_bias", "mlp_bias")),
    "qwen2": Family("llama", "Qwen2", _TEXT, _QWEN | {"qkv_bias": True}, (*_OURS, "attention_bias", "mlp_bias")),
    "qwen3": Family("llama", "Qwen3", _TEXT, _QWEN | {"qk_norm": True, "head_dim": 128}, (*_OURS, "mlp_bias")),
    "resnet": Family("resnet50", "ResNet", _IMAGE | {"Model": None}, {"num_labels": 2}),
    "vit": Family("vit", "ViT", _IMAGE | {"Model": "pooler"}, {"num_labels": 2}),
}

#: The keys for which null is not the same as leaving them out.
NULLABLE = (
    *("num_key_value_heads", "head_dim", "sliding_window", "rope_scaling"),
    *("q_lora_rank", "n_shared_experts", "attn_logit_softcapping", "final_logit_softcapping"),
)

#: Keys with which transformers makes what no built-in does, unless they are null or have the value given here.
TRACED_UNLESS: Mapping[str, object] = {
    "add_cross_attention": False,
    "is_causal": True,
    "per_layer_config": {},
    "router_jitter_noise": 0,
    "use_bidirectional_attention": False,
}
#: Keys that ask for something that transformers would leave out in silence, unless they have such a value.
UNSUPPORTED: Mapping[str, object] = {
    "auto_map": {},
    "is_encoder_decoder": False,
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "position_embedding_type": None,
    "pruned_heads": {},
    "rotary_pct": 1,
}
#: Keys from related architectures, which ask for the same unless they are null, false or 0.
UNSUPPORTED_KINDS = re.compile(
    r"expert|moe|lora_rank|softcap|alibi|_multiplier|clip_qkv|interleave|mrope|qk_(layer)?norm|parallel_(attn|residual)"
    r"|multi_query|attention_chunk|vision_config|text_config|register_tokens"
)

#: Keys about tokens, generation, training, kernels and the file itself.
HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*_version|.*_penalty|.*_ids|(output|summary|num_beam|chunk_size|top|out|return_dict)_?.*"
    r"|(min|max)_(length|new_tokens)|.*suppress_tokens|.*no_repeat_ngram_size|.*_implementation|unsloth.*"
    r"|architectures|model_type|id2label|label2id|problem_type|use_cache|initializer_range|pretraining_tp|n_ctx"
    r"|reorder_and_upcast_attn|task_specific_params|gradient_checkpointing|encoder_stride|stage_names|do_sample"
    r"|temperature|typical_p|early_stopping|num_return_sequences|remove_invalid_values|is_decoder|torchscript"
    r"|tie_encoder_decoder|tie_word_embeddings|tf_legacy_loss|use_bfloat16|tokenizer_class|finetuning_task|prefix"
    r"|transformers\.js_config|is_llama_config|router_aux_loss_coef|n_special|predict_special_tokens"
)
