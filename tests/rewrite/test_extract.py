"""A part computes what it computed in the whole, and is a graph file in its own right."""

import json

import numpy as np
import pytest

import ffcli
from ffcli.formats.graph_file import read_graph
from ffcli.rewrite.extract import extract
from ffcli.run.inputs.drawing import SeededValues
from tests.run.evaluation import evaluate

SMALL = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 20, "num_attention_heads": 8}
LLAMA = ffcli.load("llama", settings=SMALL, dims={"batch": 2, "seq": 5})


def inputs(graph):
    return [node.outputs[0].name for node in graph.nodes if node.op.name == "input"]


def check_part(whole, part):
    assert read_graph(json.loads(ffcli.to_json(part))) == part
    values = SeededValues(whole)
    seen = evaluate(whole, values, [*inputs(part), *part.outputs])
    for name, array in evaluate(part, {**values, **seen}).items():
        np.testing.assert_allclose(array, seen[name], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "fed", "outputs"),
    [
        ({"scope": "layers.1"}, ["layers.0.mlp_residual"], ["layers.1.mlp_residual"]),
        ({"scope": ["layers/1", "layers.2"]}, ["layers.0.mlp_residual"], ["layers.2.mlp_residual"]),
        (
            {"scope": "1.mlp", "outputs": "layers.1.mlp.act"},
            ["layers.1.post_attention_layernorm"],
            ["layers.1.mlp.act"],
        ),
        ({"inputs": "layers.2.mlp_residual"}, ["layers.2.mlp_residual"], ["lm_head"]),
        ({"outputs": ["embed_tokens", "norm"]}, ["input_ids"], ["embed_tokens", "norm"]),
        (
            {"inputs": "layers.0.mlp.act", "outputs": "layers.0.mlp.gated"},
            ["layers.0.mlp.act", "input_ids"],
            ["layers.0.mlp.gated"],
        ),
    ],
)
def test_a_part_computes_what_it_did_in_the_whole(options, fed, outputs):
    part = extract(LLAMA, **options)
    assert (inputs(part), list(part.outputs)) == (fed, outputs)
    check_part(LLAMA, part)


def test_one_output_of_a_node_may_be_cut():
    b = ffcli.GraphBuilder()
    first, second = b.split(b.input([4], name="x"), [2, 2], 0)
    whole = b.build(b.sub(first, second))
    check_part(whole, extract(whole, inputs=first.name))


def test_a_cut_tensor_keeps_its_pieces():
    b = ffcli.GraphBuilder(mesh={"data": 2})
    hidden = b.relu(b.repartition(b.input([4, 8]), 0, 2, ["data"]), name="hidden")
    whole = b.build(b.tanh(hidden, name="y"))
    part = extract(whole, inputs="hidden")
    assert part.tensors["y"] == whole.tensors["y"]
    assert ffcli.verify(part).ok


def test_every_layer_of_a_real_export_keeps_its_shapes_and_values(reference_data):
    whole = ffcli.load(reference_data / "onnx/models/minilm_xenova.onnx")
    part = extract(whole, scope="/encoder/layer.2")
    assert len(inputs(part)) == 2  # the hidden state and the mask
    assert all(tensor.type == whole.tensors[name].type for name, tensor in part.tensors.items())
    assert part.values is whole.values


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "no part is named"),
        ({"scope": "layer.1"}, 'did you mean "layers.1"'),
        ({"scope": "mlp"}, '3 scopes end in "mlp"'),
        ({"outputs": "lm_hed"}, 'did you mean "lm_head"'),
        ({"inputs": "norm", "outputs": "embed_tokens"}, 'no output of the part depends on "norm"'),
        ({"scope": "layers.0", "outputs": "norm"}, "not computed in the scope"),
    ],
)
def test_a_part_that_cannot_be_is_refused(options, words):
    with pytest.raises(ffcli.Error, match=words):
        extract(LLAMA, **options)
