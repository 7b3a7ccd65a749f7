import numpy as np
import pytest

import ffcli
from ffcli.analysis.summary import summarize
from tests.run.evaluation import evaluate


def test_gpt2s_head_reads_the_embeddings_table():
    graph = ffcli.load("gpt2", settings={"n_layer": 1})
    assert [node.name for node in graph.consumers["wte.weight"]] == ["wte", "lm_head"]


def test_gpt2_refuses_a_sequence_longer_than_its_positions():
    assert ffcli.load("gpt2", settings={"n_layer": 1}, dims={"seq": 1024}).symbols == ("batch",)
    with pytest.raises(ffcli.Error, match="1024"):
        ffcli.load("gpt2", settings={"n_layer": 1}, dims={"seq": 1025})


def test_a_heads_size_follows_the_keys_that_are_set():
    settings = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 1}
    graph = ffcli.load("llama", settings=settings, dims={"batch": 3, "seq": 5})
    assert graph.tensors["layers.0.self_attn.k_rotary"].shape == (3, 2, 5, 8)


@pytest.mark.parametrize(
    ("model", "settings", "parameters"),
    [
        ("gpt2", {}, 124_439_808),
        ("llama", {}, 8_030_261_248),
        ("mixtral", {}, 46_702_792_704),
        ("qwen3_moe", {}, 30_532_122_624),
        ("deepseek_v2", {}, 235_741_434_880),
        ("deepseek_v3", {}, 671_026_404_352),
        ("gpt_oss", {}, 116_829_156_672),
        ("gemma2", {}, 2_614_341_888),
        ("gemma3", {}, 999_885_952),
        ("phi3", {}, 3_821_079_552),
        ("vit", {}, 86_567_656),
        ("resnet50", {}, 25_557_032),
        ("resnet50", {"layer_type": "basic", "depths": "2,2,2,2", "hidden_sizes": "64,128,256,512"}, 11_689_512),
    ],
)
def test_parameters_are_the_published_ones(model, settings, parameters):
    assert summarize(ffcli.load(model, settings=settings)).total.parameters.value == parameters


@pytest.mark.parametrize(
    ("model", "setting", "message"),
    [
        ("gpt2", "n_head=7", "n_head (7) does not divide n_embd (768)"),
        ("gpt2", "n_layer=1000000000", "4096"),
        ("llama", "num_attention_heads=4", "num_key_value_heads (8) does not divide num_attention_heads (4)"),
        ("llama", "head_dim=5", "even head_dim"),
        ("llama", "layer_types=full_attention", "1 of the 32 layers"),
        ("mixtral", "num_experts_per_tok=9", "more than num_local_experts (8)"),
        ("deepseek_v3", "n_routed_experts=12", "n_group (8) does not divide n_routed_experts (12)"),
        ("deepseek_v3", "topk_group=9", "more than n_group (8)"),
        ("phi3", 'rope_scaling={"type": "longrope"}', "needs 48 numbers"),
        ("vit", "patch_size=500", "larger than image_size"),
        ("vit", "image_size=1,2,3", "image_size"),
        ("resnet50", "depths=1,1", "2 stages"),
        ("resnet50", "depths=4000,4000,1,1", "4096 blocks"),
        ("resnet50", "hidden_sizes=2,4,4,4", "at least 4"),
    ],
)
def test_settings_that_make_no_model_are_refused(cli, model, setting, message):
    result = cli("summary", model, "--set", setting)
    assert result.code == 1
    assert message in result.err


def test_a_fresh_gpt2_finds_every_token_about_as_likely():
    graph = ffcli.load(
        "gpt2", settings={"n_layer": 1, "vocab_size": 500, "n_positions": 16}, dims={"batch": 2, "seq": 16}
    )
    random = np.random.default_rng(0)
    weights = [node for node in graph.nodes if node.op.name == "weight"]
    values = {node.name: node.op.initializer.draw(random, node.op.shape) for node in weights}
    logits = evaluate(graph, values | {"input_ids": random.integers(500, size=(2, 16))})["lm_head"]
    loss = np.log(np.exp(logits).sum(-1)).mean() - logits.mean()
    assert loss == pytest.approx(np.log(500), abs=1)
