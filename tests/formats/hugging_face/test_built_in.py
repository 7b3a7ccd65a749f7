import json

import pytest

from ffcli import Error
from ffcli.analysis.summary import summarize
from ffcli.errors import Notice
from ffcli.formats.hugging_face.reader import read_config

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def read(kind="llama", settings=None, **keys):
    return read_config({"model_type": kind, **SMALL, **keys}, settings or {})


def ops(graph, name):
    return [node.op for node in graph.nodes if node.op.name == name]


def biased(graph):
    return [node.name.split(".")[-2] for node in graph.nodes if node.name.endswith(".bias") and ".0." in node.name]


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("llama", 6_738_415_616),
        ("mistral", 7_241_732_096),
        ("qwen2", 12_049_846_272),
        ("qwen3", 12_049_461_248),
        ("vit", 85_800_194),
        ("resnet", 23_512_130),
    ],
)
def test_a_key_that_is_left_out_has_its_familys_default(kind, parameters):
    assert summarize(read_config({"model_type": kind}, {})).total.parameters.value == parameters


def test_rotary_settings_read_the_same_from_transformers_4_and_5():
    scaling = {"factor": 4.0, "original_max_position_embeddings": 64}
    old = read(rope_theta=100.0, rope_scaling={"type": "yarn", **scaling})
    assert old == read(rope_parameters={"rope_type": "yarn", "rope_theta": 100.0, **scaling})
    assert old != read(rope_theta=100.0)
    assert read(rope_theta=100.0, rope_scaling=None) == read(rope_parameters={"rope_theta": 100})


def test_linear_scaling_divides_every_frequency():
    graph = read(rope_theta=100.0, rope_scaling={"rope_type": "linear", "factor": 2})
    assert ops(graph, "rotary_embedding")[0].frequencies == pytest.approx((0.5, 0.05))


@pytest.mark.parametrize(
    ("kind", "keys", "windows"),
    [
        ("mistral", {}, [4096] * 3),
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 1}, [None] * 3),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 1, "use_sliding_window": True}, [None, 5, 5]),
        (
            "qwen3",
            {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            [4096, None, 4096],
        ),
    ],
)
def test_layers_slide_as_their_family_says(kind, keys, windows):
    assert [op.window for op in ops(read(kind, **keys), "attention")] == windows


def test_qwen2_has_biases_on_queries_keys_and_values_alone():
    assert biased(read("qwen2")) == ["q_proj", "k_proj", "v_proj"]
    assert biased(read("llama", attention_bias=True)) == ["q_proj", "k_proj", "v_proj", "o_proj"]


def test_null_key_heads_follow_the_attention_heads_that_are_set():
    graph = read(num_key_value_heads=None, settings={"num_attention_heads": "8"})
    assert graph.tensors["layers.0.self_attn.k"].shape[1] == 8


def test_layers_can_be_added_to_a_file_that_lists_their_types():
    keys = {"use_sliding_window": False, "layer_types": ["full_attention"] * 3}
    assert len(ops(read("qwen3", {"num_hidden_layers": "5"}, **keys), "attention")) == 5


def test_the_class_chooses_the_head_and_the_labels_its_size():
    graph = read(architectures=["LlamaForSequenceClassification"], id2label={"0": "a", "1": "b", "2": "c"})
    assert graph.name == "LlamaForSequenceClassification"
    assert str(graph.tensors[graph.outputs[0]].shape) == "(batch, 3)"
    assert read(architectures=["LlamaModel"]).outputs == ("norm",)


def test_the_class_tells_the_family_where_there_is_no_model_type():
    assert read_config({"architectures": ["MistralForCausalLM"], **SMALL}, {}) == read("mistral")


@pytest.mark.parametrize("keys", [{"torch_dtype": "bfloat16"}, {"dtype": "torch.BFloat16", "torch_dtype": "float16"}])
def test_weights_have_the_files_type(keys):
    assert {op.dtype for op in ops(read(**keys), "weight")} == {"bfloat16"}


def test_gpt2_takes_the_common_names_of_its_keys():
    common = read_config({"model_type": "gpt2", "hidden_size": 24}, {"num_hidden_layers": "1"})
    assert common == read_config({"model_type": "gpt2", "n_embd": 24, "n_layer": 1}, {})


def test_a_file_as_people_type_it_reads_like_a_clean_one():
    assert read(" Llama ", hidden_size="16", vocab_size=50.0, hidden_act="SiLU") == read()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "olmo2"}, r"(?s)olmo2.*ffcli\[transformers\]"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"model_type": None, "architectures": ["T5Model"]}, "T5Model"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"architectures": [3]}, "architectures"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"quantization_config": {"bits": "many"}}, "quantization_config"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": 2}, "rope_scaling"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"hidden_size": True}, "hidden_size"),
        ({"id2label": 5}, "id2label"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_what_no_built_in_has_is_refused_by_name_where_nothing_can_be_traced(keys, named, monkeypatch):
    monkeypatch.setattr("ffcli.formats.hugging_face.reader.find_spec", lambda name: None)
    with pytest.raises(Error, match=named):
        read(**keys)


def test_a_refused_key_can_be_set_aside():
    assert read(quantization_config={"bits": 4}, settings={"quantization_config": "null"}) == read()
    assert read(num_local_experts=8, settings={"num_local_experts": "null"}) == read()


def test_a_token_classifier_takes_its_dropout_from_the_first_key_that_is_given():
    def rate(**keys):
        return ops(read(architectures=["LlamaForTokenClassification"], **keys), "dropout")[0].rate

    assert (rate(), rate(hidden_dropout=0.3), rate(hidden_dropout=0.3, classifier_dropout=0.2)) == (0.1, 0.3, 0.2)


def test_gemma_3_with_a_vision_tower_is_read_as_its_language_model():
    whole = {"model_type": "gemma3", "text_config": SMALL, "vision_config": {}, "torch_dtype": "bfloat16"}
    with pytest.warns(Notice, match="vision tower"):
        assert read_config(whole, {}) == read("gemma3_text", dtype="bfloat16")


def test_gemma_3s_rotary_settings_read_the_same_from_transformers_4_and_5():
    scaling = {"rope_type": "linear", "factor": 8.0}
    by_type = {"full_attention": scaling | {"rope_theta": 90}, "sliding_attention": {"rope_theta": 7}}
    old = read("gemma3_text", sliding_window_pattern=2, rope_theta=90, rope_local_base_freq=7, rope_scaling=scaling)
    assert old == read("gemma3_text", _sliding_window_pattern=2, rope_parameters=by_type)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["deepseek_v3", "kimi_k2"])
def test_the_keys_of_deepseeks_own_code_pass_where_they_mean_what_transformers_does(kind):
    theirs = {"auto_map": {"AutoConfig": "x.Y"}, "ep_size": 1, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
    assert read(kind, scoring_func="sigmoid", seq_aux=True, **theirs) == read("deepseek_v3")
    with pytest.raises(Error, match="scoring_func"):
        read(kind, scoring_func="softmax")


def test_a_key_that_the_family_does_not_read_is_mentioned():
    with pytest.warns(Notice, match='"mlp_bias", "flavour"'):
        assert read("mistral", mlp_bias=True, flavour="mint") == read("mistral")


@pytest.mark.filterwarnings("error")
def test_keys_about_tokens_and_training_pass_in_silence():
    keys = {"_name_or_path": "x", "eos_token_id": [1], "transformers_version": "4", "pretraining_tp": 2, "top_k": 5}
    assert read(**keys, pruned_heads={}, rope_interleaved=False) == read()


def test_an_unknown_setting_is_an_error_that_names_the_file(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    result = cli("summary", tmp_path, "--set", "hiden_size=8")
    assert result.code == 1
    assert f'{tmp_path}: unknown configuration key "hiden_size"; did you mean "hidden_size"?' in result.err


def test_another_librarys_config_is_refused_with_what_to_do(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel"}))
    result = cli("summary", tmp_path)
    assert result.code == 1
    assert "has no model_type" in result.err and "ffcli.load(module" in result.err
