"""FlexFlow's seven models, and what their configuration keys do."""

from collections import Counter

import pytest

import ffcli


def load(name, **settings):
    return ffcli.load(name, settings=settings)


def ops(graph):
    return Counter(node.op.name for node in graph.nodes)


@pytest.mark.parametrize(
    ("name", "nodes", "shapes"),
    [
        ("single_operator", 4, [(8, 16, 16)]),
        ("split_test", 22, [(8, 32)]),
        ("dlrm", 30, [(64, 2)]),
        ("candle_uno", 142, [(64, 1)]),
        ("bert", 245, [(64, 512, 30522)]),
        ("transformer", 258, [(64, 512, 64)]),
        ("inception_v3", 522, [(32, 1000), (32, 1000)]),
    ],
)
def test_a_model_has_flexflows_size_and_results(name, nodes, shapes):
    graph = load(name)
    assert len(graph.nodes) == nodes
    assert [graph.tensors[output].shape for output in graph.outputs] == shapes


@pytest.mark.parametrize("name", ["transformer", "bert"])
def test_heads_are_sized_by_the_feed_forward_width(name):
    heads = load(name, dim_feedforward=100, num_heads=3).producers["encoder.0.self_attention.heads"]
    assert heads.op.head_sizes == (33, 33, 33)


def test_the_decoder_queries_the_encoders_last_layer():
    graph = load("transformer", num_encoder_layers=2, num_decoder_layers=1)
    query, key, value = graph.producers["decoder.0.cross_attention.heads"].inputs[:3]
    assert (query, key, value) == ("decoder.0.self_attention.norm", "encoder.1.mlp.norm", "encoder.1.mlp.norm")


def test_berts_activation_is_also_on_its_head():
    graph = load("bert", hidden_act="ReLU", num_encoder_layers=1)
    assert [node.op.activation for node in graph.nodes if node.op.name == "linear"] == ["relu", None, "relu"]


def test_inception_can_do_without_its_auxiliary_head():
    graph = load("inception_v3", aux_logits="false", num_classes=10)
    assert (ops(graph)["conv"], graph.outputs) == (94, ("head.probabilities",))


def test_candle_uno_has_towers_only_for_cell_and_drug_features():
    graph = load(
        "candle_uno",
        feature_shapes={"cell.a": 5, "cell": 3, "gene.b": 2},
        input_features={"z": "cell.a", "a": "gene.b", "m": "cell"},
        dense_feature_layers="7",
        dense_layers="",
        dropout=0,
    )
    assert graph.producers["trunk.concat"].inputs == ("a", "m", "tower.z.0.dense")
    assert graph.tensors["trunk.concat"].shape == (64, 12)
    assert "dropout" not in ops(graph)


def test_dlrm_has_a_table_for_each_size_and_seeds_every_weight():
    graph = load("dlrm", embedding_size="100,400", embedding_dim=8, seed=7)
    assert graph.tensors["interaction"].shape == (64, 64 + 2 * 8)
    assert graph.producers["sparse.1.embedding.weight"].op.initializer.high == 0.05
    assert {node.op.initializer.seed for node in graph.nodes if node.op.name == "weight"} == {7}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("transformer", {"num_encoder_layers": 10**9}, "num_encoder_layers.*10000"),
        ("transformer", {"batch_size": "true"}, "batch_size.*expected a number"),
        ("transformer", {"dropout": "nan"}, "dropout"),
        ("bert", {"num_heads": 5000}, "leaves a head with no features"),
        ("bert", {"hidden_act": "swish"}, "hidden_act.*gelu"),
        ("dlrm", {"dense_arch_layer_sizes": ""}, "at least 1"),
        ("dlrm", {"embedding_size": [1] * 10_001}, "at most 10000"),
        ("candle_uno", {"input_features.x": "y"}, "feature_shapes lacks"),
        ("candle_uno", {"dense_feature_layers": [1] * 3000}, "15,000 layers in all"),
        ("split_test", {"batchsize": 2}, 'did you mean "batch_size"'),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(name, settings, message):
    with pytest.raises(ffcli.Error, match=message):
        load(name, **settings)
