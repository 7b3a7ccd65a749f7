"""Parameter counts at full size, and the numbers of tiny models, against transformers itself."""

import numpy as np
import pytest

import ffcli
from ffcli.analysis.summary import summarize
from ffcli.formats.hugging_face import read_config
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
    ("ViTForImageClassification", VIT | {"num_labels": 5, "qkv_bias": False}),
    ("ViTModel", VIT | {"image_size": [8, 14], "patch_size": [2, 4], "pooler_output_size": 7}),
    ("ResNetForImageClassification", RESNET),
    ("ResNetForImageClassification", RESNET | {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", RESNET | {"layer_type": "basic"}),
]
FULL = "GPT2LMHeadModel LlamaForCausalLM MistralForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM ViTModel ResNetModel"


def both(name, keys, folder, settings=None):
    kind = getattr(transformers, name)
    config = kind.config_class(**keys, architectures=[name])
    config.to_json_file(folder / "config.json", use_diff=False)
    return kind(config), ffcli.load(folder, settings=settings)


def weights(model):
    """A model's weights under our names: no prefix, and GPT-2's fused and transposed projections undone."""
    found = {}
    for name, tensor in model.named_parameters():
        name = name.removeprefix(f"{model.base_model_prefix}.").replace("embedder.embedder", "embedder")
        array = tensor.detach().numpy().T if ".c_" in name else tensor.detach().numpy()
        if "c_attn" in name:
            for role, part in zip("qkv", np.split(array, 3), strict=True):
                found[name.replace("c_attn", f"{role}_proj")] = part
        else:
            found[name.removeprefix("encoder.").replace("classifier.1", "classifier")] = array
    return found


@pytest.mark.parametrize("name", FULL.split())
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
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    values = weights(model)
    assert sorted(values) == sorted(node.name for node in graph.nodes if node.op.name == "weight")

    source = graph.nodes[0].outputs[0]
    x = torch.randint(1, 40, (3, 9)) if source.name == "input_ids" else torch.randn(3, *source.shape[1:])
    with torch.no_grad():
        expected = model(x)
    for found, wanted in zip(
        evaluate(graph, values | {source.name: x.numpy()}).values(), expected.values(), strict=False
    ):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-3, atol=1e-4)
