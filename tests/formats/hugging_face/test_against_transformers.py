"""Parameter counts at full size, and the numbers of tiny models, against transformers itself."""

import numpy as np
import pytest

import ffcli
from ffcli.analysis.summary import summarize
from ffcli.analysis.transformers_names import checkpoint_names, transformers_names
from ffcli.builder.builtin import hugging_face_families
from ffcli.formats.hugging_face.reader import read_config
from tests.run.evaluation import evaluate

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error::ffcli.errors.Notice")

LAYERS = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = LAYERS | {"vocab_size": 40, "num_key_value_heads": 2, "max_position_embeddings": 64}
GPT2 = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
VIT = LAYERS | {"image_size": 12, "patch_size": 4}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}


def rope(kind, **keys):
    return DECODER | {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, "factor": 4.0, **keys}}


MIXTRAL = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = DECODER | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 6}
DEEPSEEK = DECODER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 6,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
GEMMA = DECODER | {"head_dim": 6, "sliding_window": 3, "query_pre_attn_scalar": 5}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 90.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
}
PHI3 = DECODER | {"pad_token_id": 0, "eos_token_id": 1}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0, "short_factor": [1, 1.5], "long_factor": [2, 5]}
PARTLY_TURNED = PHI3 | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}}
ORIGINAL = {"original_max_position_embeddings": 16}
TINY = [
    ("GPT2LMHeadModel", GPT2),
    ("GPT2LMHeadModel", GPT2 | {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 9}),
    ("GPT2Model", GPT2 | {"scale_attn_weights": False, "activation_function": "quick_gelu"}),
    ("GPT2ForSequenceClassification", GPT2 | {"num_labels": 3, "pad_token_id": 0}),
    ("GPT2ForTokenClassification", GPT2),
    ("LlamaForCausalLM", DECODER | {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "hidden_act": "relu2"}),
    ("LlamaForCausalLM", rope("linear")),
    ("LlamaForCausalLM", rope("llama3", low_freq_factor=0.5, high_freq_factor=2.0, **ORIGINAL)),
    ("LlamaForCausalLM", rope("yarn", **ORIGINAL)),
    ("LlamaModel", rope("yarn", truncate=False, beta_fast=2.0, beta_slow=0.5, mscale=2.0, mscale_all_dim=1.0)),
    ("LlamaForSequenceClassification", DECODER | {"num_labels": 1, "pad_token_id": 0}),
    ("MistralForCausalLM", DECODER | {"sliding_window": 3, "tie_word_embeddings": True}),
    ("Qwen2ForCausalLM", DECODER | {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}),
    ("Qwen2ForTokenClassification", DECODER),
    ("Qwen3ForCausalLM", DECODER | {"head_dim": 10, "attention_bias": True}),
    ("LlamaForTokenClassification", DECODER | {"token_classification_bias": False, "hidden_dropout": 0.3}),
    ("MixtralForCausalLM", MIXTRAL),
    ("MixtralModel", MIXTRAL | {"sliding_window": 4, "head_dim": 6, "hidden_act": "gelu_new"}),
    ("Qwen3MoeForCausalLM", QWEN3_MOE | {"norm_topk_prob": True, "mlp_only_layers": [0], "attention_bias": True}),
    ("Qwen3MoeModel", QWEN3_MOE | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 2}),
    ("DeepseekV2ForCausalLM", DEEPSEEK | {"q_lora_rank": None, "routed_scaling_factor": 2.0, "mlp_bias": True}),
    ("DeepseekV2ForCausalLM", DEEPSEEK | {"topk_method": "group_limited_greedy", "attention_bias": True}),
    ("DeepseekV3ForCausalLM", rope("yarn", mscale=1.0, mscale_all_dim=0.7, **ORIGINAL) | DEEPSEEK),
    ("DeepseekV3Model", DEEPSEEK | {"rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
    ("GptOssForCausalLM", MIXTRAL | {"head_dim": 6, "sliding_window": 3, "swiglu_limit": 1.0}),
    ("GptOssModel", MIXTRAL | {"head_dim": 6, "rope_parameters": {"rope_type": "default"}, "intermediate_size": 32}),
    ("Gemma2ForCausalLM", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("Gemma2ForTokenClassification", GEMMA | {"attn_logit_softcapping": None}),
    ("Gemma3ForCausalLM", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE}),
    ("Phi3ForCausalLM", PHI3 | {"sliding_window": 4}),
    ("Phi3ForCausalLM", PARTLY_TURNED | {"original_max_position_embeddings": 9}),
    ("Phi3ForCausalLM", PARTLY_TURNED | {"original_max_position_embeddings": 8}),
    ("ViTForImageClassification", VIT | {"num_labels": 5, "qkv_bias": False}),
    ("ViTModel", VIT | {"image_size": [8, 14], "patch_size": [2, 4], "pooler_output_size": 7}),
    ("ResNetForImageClassification", RESNET),
    ("ResNetForImageClassification", RESNET | {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", RESNET | {"layer_type": "basic"}),
    ("ResNetModel", RESNET | {"hidden_act": "gelu"}),
]
FULL = sorted({next(iter(family.classes)) for family in hugging_face_families().values()})


def both(name, keys, folder, settings=None):
    kind = getattr(transformers, name)
    config = kind.config_class(**keys, architectures=[name])
    config._attn_implementation = "eager"  # the others leave out soft caps
    config._experts_implementation = "eager"  # the others need widths that are multiples of 16 bytes
    config.to_json_file(folder / "config.json", use_diff=False)
    return kind(config), ffcli.load(folder, settings=settings)


def weights(model, graph):
    """A model's weights under our names. Every parameter of the model must be among them."""
    names, state = transformers_names(graph), model.state_dict()
    assert {stored.name for stored in names.values()} >= dict(model.named_parameters()).keys()
    return {name: stored.part_of(state[stored.name]).numpy() for name, stored in names.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL)
def test_parameters_agree_at_full_size(name, tmp_path):
    with torch.device("meta"):
        model, graph = both(name, {}, tmp_path)
    assert summarize(graph).total.parameters.value == sum(p.numel() for p in model.parameters())
    assert read_config({"architectures": [name]}, {}) == graph, "the defaults differ"


@pytest.mark.parametrize(("name", "keys"), TINY)
def test_a_tiny_model_computes_the_same_numbers(name, keys, tmp_path):
    torch.manual_seed(0)
    is_resnet = name.startswith("ResNet")
    model, graph = both(name, keys, tmp_path, {"image_size": 20} if is_resnet else None)
    model.train(is_resnet)  # for batch statistics
    for key, tensor in model.state_dict().items():
        if key in dict(model.named_parameters()) or key.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(tensor, std=0.4)
    values = weights(model, graph)

    source = graph.nodes[0].outputs[0]
    x = torch.randint(1, 40, (3, 9)) if source.name == "input_ids" else torch.randn(3, *source.shape[1:])
    with torch.no_grad():
        expected = model(x)
    for found, wanted in zip(
        evaluate(graph, values | {source.name: x.numpy()}).values(), expected.values(), strict=False
    ):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("GPT2LMHeadModel", GPT2),
        ("MixtralForCausalLM", MIXTRAL),
        ("DeepseekV3ForCausalLM", DEEPSEEK),
        ("GptOssForCausalLM", MIXTRAL),
        ("Phi3ForCausalLM", PHI3),
        ("ViTForImageClassification", VIT),
    ],
)
def test_a_saved_graph_finds_its_weights_in_a_checkpoint(name, keys, tmp_path):
    model, graph = both(name, keys, tmp_path)
    model.save_pretrained(tmp_path)
    (tmp_path / "graph.json").write_text(ffcli.to_json(graph))
    tensors = pytest.importorskip("safetensors.numpy").load_file(tmp_path / "model.safetensors")
    found = checkpoint_names(ffcli.load(tmp_path / "graph.json"), tensors)
    np.testing.assert_equal({name: stored.read(tensors.get) for name, stored in found.items()}, weights(model, graph))


@pytest.mark.parametrize(
    ("name", "keys"),
    [("GPT2LMHeadModel", GPT2), ("GptOssForCausalLM", MIXTRAL), ("Gemma2ForCausalLM", GEMMA), ("ViTModel", VIT)],
)
def test_fresh_weights_are_as_large_as_transformers_makes_them(name, keys, tmp_path):
    torch.manual_seed(0)
    model, graph = both(name, keys | {"initializer_range": 0.1}, tmp_path)
    for weight, theirs in weights(model, graph).items():
        ours = graph.producers[weight].op.initializer.draw(np.random.default_rng(0), (4000,))
        spread = 4 / np.sqrt(theirs.size) + 0.05
        assert np.sqrt(np.mean(theirs**2)) == pytest.approx(np.sqrt(np.mean(ours**2)), rel=spread), weight
