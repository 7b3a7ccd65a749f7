"""`diff` sees through names, and finds an edit where it was made."""

import json
import random

import pytest

import ffcli
from ffcli.analysis.difference import difference
from ffcli.formats.diff_file import diff
from ffcli.formats.graph_file import read_graph
from ffcli.render.diff_table import diff_table
from ffcli.render.terminal import draw

SMALL = {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8}


def lists(old, new):
    found = diff(old, new)
    return found["added"], found["removed"], found["changed"]


def renamed(graph, seed=0, keep=()):
    """The graph with its nodes and tensors numbered at random, and its nodes shuffled."""
    document, chance = json.loads(ffcli.to_json(graph)), random.Random(seed)
    old = sorted({*graph.tensors, *(node.name for node in graph.nodes)} - set(keep))
    new = dict(zip(old, (f"n{number}" for number in chance.sample(range(len(old)), len(old))), strict=True))
    for node in document["nodes"]:
        node.pop("scope", None)
        node["inputs"] = [new.get(name, name) for name in node["inputs"]]
        for named in (node, *node["outputs"]):
            named["name"] = new.get(named["name"], named["name"])
    chance.shuffle(document["nodes"])
    return read_graph(document | {"outputs": [new.get(name, name) for name in graph.outputs]})


def chain(*steps):
    """A stack of residual layers. Each step is a list of activations."""
    b = ffcli.GraphBuilder()
    x = b.input(["batch", 8], name="x")
    for index, activations in enumerate(steps):
        y = b.linear(x, 8, name=f"fc{index}")
        for activation in activations:
            y = getattr(b, activation)(y, name=f"{activation}{index}")
        x = b.add(x, y, name=f"sum{index}")
    return b.build(x)


@pytest.mark.parametrize("name", ["llama", "inception_v3", "dlrm", "split_test"])
def test_a_renamed_and_reordered_copy_is_no_change(name):
    graph = ffcli.load(name, settings=SMALL if name == "llama" else {})
    assert lists(graph, renamed(graph)) == ([], [], [])
    assert lists(renamed(graph, 1), renamed(graph, 2)) == ([], [], [])  # the same names, on other nodes


def test_renamed_symbols_are_no_change():
    graph = ffcli.load("llama", settings=SMALL)
    assert lists(graph, read_graph(json.loads(ffcli.to_json(graph).replace("seq", "length")))) == ([], [], [])


@pytest.mark.parametrize("rename", [False, True])
def test_edits_are_found_where_they_were_made(rename):
    plain = [["relu"]] * 6
    edits = {
        (0, 0, 1): [*plain[:2], ["tanh"], *plain[3:]],
        (1, 0, 1): [*plain[:2], ["relu", "exp"], *plain[3:]],
        (2, 0, 2): [["relu", "exp"], *plain[1:5], ["exp", "relu"]],
        (0, 1, 1): [*plain[:4], [], ["relu"]],
        (5, 0, 1): [*plain, ["relu"]],
    }
    for counts, steps in edits.items():
        new = renamed(chain(*steps)) if rename else chain(*steps)
        assert tuple(map(len, lists(chain(*plain), new))) == counts


def test_swapped_operands_and_swapped_weights_are_changes():
    def model(first, second):
        b = ffcli.GraphBuilder()
        x, weights = b.input([2, 2], name="x"), {name: b.weight([2, 2], name=name) for name in ("w1", "w2")}
        return b.build(b.matmul(b.matmul(x, weights[first], name="a"), weights[second], name="b"))

    assert lists(model("w1", "w2"), model("w2", "w1")) == ([], [], ["a", "b"])


def test_the_details_and_totals_are_given():
    old, new = (ffcli.load("llama", settings=SMALL | {"intermediate_size": size}) for size in (48, 40))
    found = diff(old, new)
    assert {"node": "layers.0.mlp.up_proj", "what": "out_features", "old": 48, "new": 40} in found["changes"]
    assert "layers.0.mlp.down_proj" in found["changed"]
    assert found["parameters"]["old"] - found["parameters"]["new"] == 4 * 3 * 8 * 32


def test_the_table_folds_repeats_and_whole_scopes():
    old = ffcli.load("llama", settings=SMALL)
    new = ffcli.load("llama", settings=SMALL | {"intermediate_size": 40, "num_hidden_layers": 2})
    lines = [" ".join(line.split()) for line in draw(diff_table(difference(old, new))).splitlines()]
    assert any(line.startswith("- layers.{2..3} 33 nodes x2 -") for line in lines)
    place = lines.index("~ layers.{0..1}.mlp.up_proj linear x2 -256 -256")
    assert lines[place + 1] == "out_features 48 -> 40; [batch, seq, 48] -> [batch, seq, 40]"


def test_a_renamed_onnx_export_with_subgraphs_is_no_change(reference_data, tmp_path):
    import onnx

    path = reference_data / "onnx/models/loop_if_script.onnx"
    model = onnx.load(path, load_external_data=False)
    pending = [model.graph]
    while pending:
        graph = pending.pop()
        for named in (*graph.input, *graph.output, *graph.initializer, *graph.node):
            named.name = f"other_{named.name}"
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [name and f"other_{name}" for name in names]
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert lists(ffcli.load(path), ffcli.load(tmp_path / "m.onnx")) == ([], [], [])
