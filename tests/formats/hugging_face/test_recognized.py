"""A traced configuration is as good as a built-in: the same operators, counts, numbers and plan."""

from collections import Counter

import pytest

import ffcli
from ffcli.builder.binding import bind
from ffcli.errors import Notice
from ffcli.formats.hugging_face.reader import read_config

pytest.importorskip("torch")
pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

DECODER = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 40,
    "dtype": "bfloat16",
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LAYERS = ("attention", "rotary_embedding", "rms_norm", "experts", "linear")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FFCLI_CACHE", str(tmp_path))


def both(config, monkeypatch):
    built_in = read_config(config, {})
    monkeypatch.setattr("ffcli.formats.hugging_face.built_in.hugging_face_families", dict)
    return built_in, read_config(config, {})


def layers(graph):
    return Counter(node.op.name for node in graph.nodes if node.op.name in LAYERS)


def masks(graph):
    found = [node for node in graph.nodes if node.op.name == "attention"]
    return [(node.op.causal, node.op.window, node.op.softcap, len(node.inputs)) for node in found]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("mixtral", EXPERTS | {"sliding_window": 5}), ("gpt_oss", EXPERTS), ("gemma2", {})],
)
def test_a_traced_decoder_has_the_built_ins_layers(kind, keys, monkeypatch):
    built_in, traced = both({"model_type": kind, **DECODER, **keys}, monkeypatch)
    assert (layers(traced), masks(traced)) == (layers(built_in), masks(built_in))
    ours, theirs = ffcli.summary(built_in), ffcli.summary(traced)
    assert [theirs[key] for key in ("parameters", "active_parameters", "macs")] == [
        ours[key] for key in ("parameters", "active_parameters", "macs")
    ]
    assert any(len(row["repeats"]) == 2 for row in theirs.rows), "the three blocks fold"


def test_a_traced_llamas_plan_is_the_built_ins(monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 4, "dtype": "bfloat16", **sizes}
    ours, theirs = (
        ffcli.parallelize(bind(graph, {"batch": 16, "seq": 4096}), "h100:8").plan for graph in both(config, monkeypatch)
    )
    for figure in ("step_seconds", "peak_bytes"):
        assert theirs[figure] == pytest.approx(ours[figure], rel=0.05)


def test_a_class_with_no_built_in_is_traced_and_keeps_the_weights_that_it_does_not_read():
    config = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 40}
    with pytest.warns(Notice, match="crossattention"):
        crossing = read_config(config | {"add_cross_attention": True}, {})
    plain = read_config(config, {})
    assert ffcli.summary(crossing).parameters - ffcli.summary(plain).parameters == 4 * 17 * 16 + 2 * 16


def test_a_traced_model_with_no_stored_value_is_drawn_by_its_modules_names():
    graph = read_config({"model_type": "convnext", "depths": [2, 2], "hidden_sizes": [8, 16], "num_stages": 2}, {})
    for drawn in (graph, ffcli.load(ffcli.to_json(graph).encode())):
        dot = ffcli.to_dot(drawn)
        assert ">pwconv1<" in dot and ">linear_1<" not in dot
