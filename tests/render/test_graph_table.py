import re
from dataclasses import replace

import pytest

import ffcli
from ffcli import GraphBuilder
from ffcli.render.graph_table import graph_table
from ffcli.render.terminal import draw


def lines(graph, **options):
    return [" ".join(line.split()) for line in draw(graph_table(graph, **options)).splitlines()]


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
    text = draw(graph_table(b.build()))
    assert "[red]\\x1b[2J" in text
    assert "[bold]a\\nb" in text
    assert not {"\x1b", "\x07"} & set(text)


@pytest.mark.parametrize("model", ["gpt2", "llama", "vit", "resnet50"])
def test_the_table_fits_80_columns(model, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = re.sub(r"\x1b\[[\d;]*m", "", draw(graph_table(ffcli.load(model)), terminal=True))
    assert max(map(len, text.splitlines())) <= 80
