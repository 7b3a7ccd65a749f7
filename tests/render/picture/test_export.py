"""`UPDATE_GOLDENS=1` rewrites the files in goldens/."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

import ffcli
from ffcli import Error, GraphBuilder
from ffcli.analysis.structure import decompose
from ffcli.errors import Notice
from ffcli.render.picture.export import to_dot, to_svg
from ffcli.render.picture.folding.boxes import MAX_NESTING
from ffcli.render.picture.unfolding import MAX_TILES
from ffcli.sp import Dag
from tests.render.picture.samples import AWKWARD_NAMES, awkward, groups, megatron, stack, texts, tiles

N = Dag("pqrs", ["pr", "ps", "qs"], {"p": 1, "q": 2, "r": 3, "s": 1})
LAYERS = stack(*[{}] * 4, scoped=True)


@pytest.mark.parametrize(
    ("name", "graph", "options"),
    [
        ("layers", LAYERS, {}),
        ("megatron", megatron(), {}),
        ("n_boxes", N, {"decomposition": decompose(N)}),
        ("n_tree", N, {"decomposition": decompose(N), "tree": True}),
    ],
)
def test_dot_is_as_recorded(name, graph, options):
    golden, dot = Path(__file__).parent / "goldens" / f"{name}.dot", to_dot(graph, **options)
    if os.environ.get("UPDATE_GOLDENS"):
        golden.write_text(dot, encoding="utf-8")
    assert dot == golden.read_text(encoding="utf-8")


def test_a_repeat_is_drawn_once_with_its_count_and_its_weights_inside():
    svg = to_svg(LAYERS)
    assert tiles(svg).keys() == {"x", "layer_norm", "linear", "relu", "linear_1", "add", "head"}
    assert tiles(svg)["linear"] == ["weight [16, 8]", "bias [16]"]
    assert ["layers.0\N{EN DASH}3", "x 4"] in groups(svg, "cluster")
    assert ["[batch, 16]"] in groups(svg, "edge")
    assert "Legend" in texts(svg)


def test_expand_draws_every_node_and_every_edge():
    svg = to_svg(LAYERS, expand=True)
    assert sorted(tiles(svg)) == sorted(node.name for node in LAYERS.nodes)
    assert len(groups(svg, "edge")) == len(list(LAYERS.edges()))


def test_depth_counts_the_levels_that_are_open():
    llama = ffcli.load("llama")
    closed, opened = (tiles(to_svg(llama, depth=depth)) for depth in (0, 1))
    assert list(closed) == ["input_ids", "embed_tokens", "layers.0\N{EN DASH}31", "norm", "lm_head"]
    assert closed["layers.0\N{EN DASH}31"][0].split() == ["x", "32"]
    assert "176M parameters" in opened["mlp"]
    assert "up_proj" not in opened


@pytest.mark.parametrize("name", ["layers.2", " Layers/2 ", "layers.2.relu", "2.relu", "layers.2.linear.weight"])
def test_focus_shows_one_box_between_its_neighbours(name):
    drawn = tiles(to_svg(LAYERS, focus=name))
    inside = ["layer_norm", "linear", "relu", "linear_1", "add"]
    assert sorted(drawn) == sorted([*inside, "layers.1.add", "layers.3.layer_norm", "layers.3.add"])


def test_a_scope_can_be_the_focus_among_compositions():
    drawn = tiles(to_svg(LAYERS, decomposition=decompose(LAYERS), focus="layers.2", expand=True))
    assert "layers.2.relu" in drawn
    assert "layers.3.relu" not in drawn


def test_an_unknown_focus_gets_a_suggestion():
    with pytest.raises(Error, match='unknown scope or node "haed"; did you mean "head"'):
        to_dot(LAYERS, focus="haed")


@pytest.mark.parametrize("options", [{}, {"expand": True}])
def test_names_appear_as_typed(options):
    assert {*AWKWARD_NAMES, "</title><i>", '<scope "\\G">'} <= set(texts(to_svg(awkward(), **options)))


def test_control_characters_and_very_long_names_still_draw():
    b = GraphBuilder()
    names = list(tiles(to_svg(b.build(b.relu(b.input([4], name="a\x00\n\ud800"), name="<" * 20_000)))))
    assert names == ["a\\x00\\n\\ud800", "<" * 400 + "…"]


def test_a_parallel_graph_shows_slices_sums_copies_collectives_and_mappings():
    svg = to_svg(megatron())
    assert ["[8/2, 16]", "4 copies"] in groups(svg, "edge")
    assert ["[8/2, 16]", "4 partial sums"] in groups(svg, "edge")
    assert tiles(svg)["y"][0] == "all-reduce over tensor"
    assert "weight [32/4, 16], 2 copies" in tiles(svg)["up"]
    assert "tensor 4-way: axis 1, axis 1 → sum" in tiles(svg)["down"]


def staged(count):
    graph = stack(*[{}] * count, scoped=True)
    stage_of = lambda node: int(node.scope[1]) if node.scope else (count - 1) * node.name.startswith("head")  # noqa: E731
    return replace(graph, nodes=tuple(replace(node, stage=stage_of(node)) for node in graph.nodes))


def test_each_stage_of_a_short_pipeline_is_a_box_and_a_long_one_folds():
    assert {f"stage {i}" for i in range(4)} <= set(texts(to_svg(staged(4))))
    assert {"stage 0", "stage 1\N{EN DASH}14", "stage 15"} <= set(texts(to_svg(staged(16))))


def test_shading_sums_over_repeats_and_is_darkest_for_the_greatest():
    dot = to_dot(LAYERS, color_by="parameters")
    assert "144 parameters x 4" in dot  # four layers of 16 x 8 + 16
    assert re.search('144 parameters.*fillcolor="#f07832"', dot)
    assert re.search('>relu<.*fillcolor="#ffffff"', dot)


def test_shading_says_what_it_assumed_of_a_symbol():
    with pytest.warns(Notice, match="batch taken as 128"):
        dot = to_dot(LAYERS, color_by="macs")
    assert "2.05k MACs" in dot  # the head's 128 x 8 x 2
    assert "with batch taken as 128" in dot


def test_memory_is_one_devices_share():
    assert tiles(to_svg(megatron(), color_by="memory"))["up"][-1].startswith("640 B")  # 4 x (8 x 16 + 4 x 8)


def test_only_a_plan_has_times_and_a_dag_has_no_macs():
    with pytest.raises(Error, match="only a plan has times"):
        to_dot(LAYERS, color_by="time")
    with pytest.raises(Error, match="a plain DAG has no macs"):
        to_dot(N, color_by="macs")


def test_a_decomposition_marks_its_witness_its_added_orderings_and_its_cost():
    result = decompose(N)
    svg = to_svg(N, decomposition=result)
    assert [tiles(svg)[name][-1] for name in result.witness] == [f"witness {role}" for role in "abcd"]
    assert len(groups(svg, "edge")) == len(N.edges) + 1
    assert {"added ordering", "series", "parallel", "critical path: 4 in the graph, 4 in the tree"} <= set(texts(svg))


def test_a_barrier_between_many_nodes_is_one_bar_inside_its_series():
    dag = Dag(range(8), [(i, 4 + j % 4) for i in range(4) for j in (i, i + 1)])
    dot = to_dot(dag, decomposition=decompose(dag))
    assert dot.count("style=dashed") == 8
    assert re.search(r'\n\t\t+n\d+_n\d+ \[label=""', dot)


def test_a_broadcast_weight_is_listed_with_its_own_shape():
    b = GraphBuilder()
    x = b.input(["batch", 8])
    y = b.add(x, b.broadcast(b.weight([1, 8]), ["batch", 8]), name="y")
    assert "weight [1, 8]" in tiles(to_svg(b.build(y)))["y"]


def test_a_duplicated_node_is_a_leaf_twice():
    svg = to_svg(N, decomposition=decompose(N, "duplicate"))
    assert [lines[0] for lines in groups(svg, "node")].count("p") == 2
    assert "work: 7 in the graph, 8 in the tree (+14.3%)" in texts(svg)


def test_a_tree_as_deep_as_the_graph_is_long_is_drawn_to_a_stated_depth():
    levels = 1500
    edges = [edge for i in range(0, 2 * levels, 2) for edge in ((i, i + 1), (i, i + 2))]
    dag = Dag(range(2 * levels + 1), edges)
    with pytest.warns(Notice, match=f"only the outer {MAX_NESTING}"):
        assert len(tiles(to_svg(dag, decomposition=decompose(dag)))) <= MAX_TILES


def test_scopes_nested_past_the_limit_and_an_empty_graph_draw():
    b = GraphBuilder()
    x = b.input([4], name="x")
    with b.scope(*["deep"] * 2000):
        x = b.relu(b.tanh(x))
    assert len(groups(to_svg(b.build(x)), "node")) == 3
    assert groups(to_svg(Dag([])), "node") == []
