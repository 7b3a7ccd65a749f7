import re
from dataclasses import replace

import pytest

import ffcli
from ffcli import GraphBuilder
from ffcli.render.graph_table import GraphTable
from ffcli.render.terminal import draw


def lines(graph, **options):
    return [" ".join(line.split()) for line in draw(GraphTable(graph, **options)).splitlines()]


@pytest.fixture(scope="module")
def gpt2():
    return ffcli.load("gpt2", settings={"n_layer": 4})


def test_rows_are_named_within_their_scope(gpt2):
    assert "c_fc linear [batch, seq, 3072] ln_2, .weight, .bias" in lines(gpt2)
    assert "input_ids input [batch, seq] int64" in lines(gpt2)


def test_constraints_are_shown(gpt2):
    assert f"constraints {gpt2.constraints[0]}" in lines(gpt2)


def test_repeated_blocks_are_listed_once_unless_all_are_asked_for(gpt2, cli):
    assert "1..3: 3 more like 0" in lines(gpt2)
    table = cli("infer-shapes", "gpt2", "--format", "table", "--no-fold").out
    assert table.count("c_fc.weight") == 12


def test_folded_blocks_say_which_stage_they_are_on(gpt2):
    nodes = tuple(replace(node, stage=int(node.scope[1]) // 2) if node.scope else node for node in gpt2.nodes)
    shown = lines(replace(gpt2, nodes=nodes))
    assert "1: 1 more like 0, on stage 0" in shown
    assert "2..3: 2 more like 0, on stage 1" in shown


def test_degrees_and_mappings_are_shown():
    b = GraphBuilder()
    x = b.repartition(b.repartition(b.input([8, 6]), 0, 2), 1, 3, name="x")
    b.add(x, b.replicate(b.repartition(b.input([6]), 0, 3), 2, name="bias"), name="y")
    shown = lines(b.build())
    assert "bias replicate [6/3] copy 2 repartition_1" in shown
    assert shown[shown.index("y add [8/2, 6/3] x, bias") + 1] == "mapping 2: (0, copy) -> 0; 3: (1, 0) -> 1"


def test_layouts_name_their_mesh_axes():
    b = GraphBuilder(mesh={"data": 2, "tensor": 4})
    x = b.repartition(b.repartition(b.input([8, 16]), 0, 2, ["data"]), 1, 4, ["tensor"], name="x")
    b.linear(x, 5, use_bias=False, name="y")
    shown = "\n".join(lines(b.build()))
    assert "mesh data 2 x tensor 4 = 8 devices" in shown
    assert "y linear [8/2@data, 5] sum 4@tensor" in shown
    assert "\n.repartition repartition [5, 16/4@tensor]\n.replicate replicate [5, 16/4@tensor] copy 2@data" in shown
    assert "mapping @data: (0, copy) -> 0; @tensor: (1, 1) -> sum" in shown


def test_unknown_and_declared_shapes_are_marked():
    b = GraphBuilder()
    b.relu(b.input(None, name="x"), name="y")
    b.input([3], name="z")
    *nodes, last = (graph := b.build()).nodes
    shown = lines(replace(graph, nodes=(*nodes, replace(last, outputs=(replace(last.outputs[0], declared=True),)))))
    assert {"unknown shapes x, y", "y relu unknown x", "z input [3] (declared)"} <= set(shown)


def test_names_are_text_and_never_commands_to_the_terminal():
    b = GraphBuilder("[red]\x1b[2J")
    with b.scope("\x07"):
        b.input([1], name="[bold]a\nb")
    text = draw(GraphTable(b.build()))
    assert "[red]\\x1b[2J" in text
    assert "[bold]a\\nb" in text
    assert not {"\x1b", "\x07"} & set(text)


@pytest.mark.parametrize("model", ["gpt2", "llama", "vit", "resnet50"])
def test_the_table_fits_80_columns(model, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = re.sub(r"\x1b\[[\d;]*m", "", draw(GraphTable(ffcli.load(model)), terminal=True))
    assert max(map(len, text.splitlines())) <= 80


def test_a_table_fits_the_columns_that_are_stated_and_has_a_key(cli, monkeypatch):
    b = ffcli.GraphBuilder()
    x = b.input(["batch_size", "past_sequence_length + sequence_length", "(image_height - 1)//2"], name="x" * 150)
    b.concat([x, b.relu(x)], 2)
    monkeypatch.setenv("COLUMNS", "60")
    text = cli("infer-shapes", "-", "--format", "table", stdin=ffcli.to_json(b.build())).out
    assert max(map(len, text.splitlines())) <= 60
    assert "[bs, psl + sl, " in text
    assert re.search(r"^psl = +past_sequence_length$", text, re.MULTILINE)
    assert "x" * 150 in re.sub(r"\s", "", text)


def test_focus_and_depth_choose_the_rows(cli):
    def rows(*flags):
        text = cli("infer-shapes", "llama", "--set", "num_hidden_layers=4", "--format", "table", *flags).out
        return [" ".join(line.split()) for line in text.splitlines()]

    assert "0 33 nodes [batch, seq, 4096]" in rows("--depth", 1)
    assert {"layers.3", "mlp 8 nodes [batch, seq, 4096]"} <= set(rows("--focus", "layers.3", "--depth", 0))
    around = [row.split()[:2] for row in rows("--focus", "layers.2.mlp.act", "--depth", 1)[-3:]]
    assert around == [["gate_proj", "linear"], [">>", "act"], ["gated", "mul"]]
    part = cli("infer-shapes", "llama", "--focus", "layers.3.mlp").json
    assert part["outputs"] == ["layers.3.mlp.down_proj"]


def test_a_fault_is_marked_when_inference_keeps_going(cli):
    nodes = [{"name": name, "op": "input", "attrs": {"shape": [size]}} for name, size in (("a", 2), ("b", 3))]
    nodes.append({"name": "y", "op": "add", "inputs": ["a", "b"]})
    result = cli("infer-shapes", "-", "--keep-going", "--format", "table", stdin={"nodes": nodes})
    assert result.code == 1
    assert re.search(r"!! y +add +unknown.*\n +node \"y\" \(add\): .*2 and 3", result.out)
