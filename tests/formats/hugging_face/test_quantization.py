import json

import pytest

import ffcli
from ffcli.formats.graph_file import read_graph
from ffcli.formats.hugging_face.reader import read_config
from ffcli.formats.summary_file import summary

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "dtype": "bfloat16"}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
UP = "layers.0.mlp.up_proj.weight"
N = 512 * 256


def read(quantization, kind="llama", settings=None):
    return read_config({"model_type": kind, **SIZES, **HEADS, "quantization_config": quantization}, settings or {})


def stored(graph):
    weights = [node for node in graph.nodes if node.op.name == "weight"]
    return {node.name: node.op.stored_bytes for node in weights if node.op.stored_bytes is not None}


def compressed(ignore=("lm_head",), **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantization", "size"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, N // 2 + N // 128 * 2 + N // 128 // 2),
        ({"quant_method": "GPTQ", "bits": 8, "group_size": -1}, N + 512 * 2 + 512 + 256 * 4),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, N + 4 * 2 * 4),
        ({"quant_method": "fbgemm_fp8"}, N + 512 * 4),
        ({"load_in_8bit": True}, N + 512 * 4),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, N // 2 + N // 64 * 4),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, N // 2 + N // 64 + N // 64 // 256 * 4),
        (compressed(num_bits=4, strategy="group", group_size=32), N // 2 + N // 32 * 2),
        (compressed(num_bits=8, type="float", strategy="channel"), N + 512 * 2),
        (compressed(num_bits=4, type="float", strategy="tensor_group", group_size=16), N // 2 + N // 16),
    ],
)
def test_a_matrix_takes_its_codes_and_its_scales(quantization, size):
    sizes = stored(read(quantization))
    assert sizes[UP] == size
    assert len(sizes) == 7, "the projections, but not the head, the embeddings or the norms"


def test_the_bytes_are_kept_in_a_graph_file_and_the_parameters_are_the_float_twins():
    graph = read({"quant_method": "awq"})
    report, twin = summary(read_graph(json.loads(ffcli.to_json(graph)))), summary(read(None))
    assert report.parameters == twin.parameters
    assert report.weight_bytes == sum(stored(graph).values()) + 2 * (2 * 64 * 256 + 3 * 256)


def test_named_modules_are_left_as_they_are():
    skipping = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    assert set(stored(read(skipping, "gpt_oss"))) == {f"layers.0.mlp.experts.{p}_proj" for p in ("gate", "up", "down")}
    assert len(stored(read({"quant_method": "awq", "modules_to_not_convert": ["mlp"]}))) == 4
    assert len(stored(read({"quant_method": "awq", "modules_to_not_convert": ["gate"]}, "mixtral"))) == 7
    assert len(stored(read(compressed(["re:.*down_proj", "lm_head"])))) == 6


def test_the_bytes_of_an_unknown_method_are_unknown():
    report = summary(read({"quant_method": "aqlm"}))
    assert (report.weight_bytes, report.parameters) == (None, summary(read(None)).parameters)
    assert "quantized" in report.causes[0]["cause"]


def test_the_quantization_can_be_set():
    assert read(None, settings={"quantization_config": '{"quant_method": "awq"}'}) == read({"quant_method": "awq"})


@pytest.mark.parametrize("quantization", ["awq", {"quant_method": "awq", "modules_to_not_convert": ["("]}])
def test_a_malformed_one_is_refused(quantization):
    with pytest.raises(ffcli.Error, match="quantization_config"):
        read(quantization)


def test_weights_that_are_left_whole_take_16_bits_where_the_file_names_no_type():
    report = summary(read_config({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, {}))
    in_experts = 36 * 128 * 3 * 2880 * 2880
    assert report.weight_bytes == in_experts // 2 + in_experts // 32 + 2 * (report.parameters - in_experts)


def test_a_router_is_no_linear_layer_to_compressed_tensors():
    assert "layers.0.mlp.gate.weight" not in stored(read(compressed(), "mixtral"))


def test_a_pattern_that_could_take_hours_to_match_is_refused():
    with pytest.raises(ffcli.Error, match="repeats a group"):
        read({"quant_method": "awq", "modules_to_not_convert": ["(.*.*)*x"]})


def test_modules_may_be_exempted_by_a_shell_pattern():
    names = stored(read({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}))
    assert {name.split(".")[2] for name in names} == {"mlp"}
