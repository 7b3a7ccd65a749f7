"""A folded picture is true: it draws every dependence, invents none, has no cycle, and tells models apart."""

import random
import re
from contextlib import nullcontext

import networkx as nx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import ffcli
from ffcli import GraphBuilder
from ffcli.render.picture.export import to_dot, to_svg
from ffcli.render.picture.folding.boxes import Box, path_to
from ffcli.render.picture.graphviz.dot import Figure, figure_dot
from ffcli.render.picture.graphviz.labels import Labels
from ffcli.render.picture.outline import outline_of
from ffcli.render.picture.unfolding import unfold
from ffcli.render.picture.view import View
from tests.render.picture.samples import groups, repeats, tiles

OPEN = {"depth": 32}


@st.composite
def programs(draw):
    """Rows of an operator, its operands' indices and a scope: stacks of like blocks, with stray edges and scopes."""
    rows = [("input", (), ())] * 2
    scoped = draw(st.booleans())
    for stack in range(draw(st.integers(1, 3))):
        earlier = len(rows)
        # How far back an operand is: a fixed distance, a fixed tensor, or the stack before in either order.
        operand = st.tuples(st.sampled_from(["back", "back", "back", "fixed", "forwards", "mirror"]), st.integers(1, 5))
        block = draw(
            st.lists(st.tuples(st.sampled_from(["relu", "add", "mul"]), operand, operand), min_size=1, max_size=4)
        )
        for copy in range(draw(st.integers(2, 7))):
            for op, *operands in block:
                here, stride = len(rows), copy * len(block)
                places = {
                    "back": lambda n, here=here: here - n,
                    "fixed": lambda n, earlier=earlier: earlier - n,
                    "forwards": lambda n, earlier=earlier, stride=stride: min(n + stride, earlier - 1),
                    "mirror": lambda n, earlier=earlier, stride=stride: earlier - n - stride,
                }
                sources = tuple(max(0, places[way](n)) for way, n in operands)
                rows.append((op, sources[: 1 if op == "relu" else 2], (f"stack{stack}", copy) if scoped else ()))
    for place in draw(st.lists(st.integers(2, len(rows) - 1), max_size=2)):
        op, sources, _ = rows[place]
        rows[place] = (op, (draw(st.integers(0, place - 1)), *sources[1:]), draw(st.sampled_from(rows))[2])
    return rows


def built(rows):
    b, made = GraphBuilder("model"), []
    for number, (op, sources, scope) in enumerate(rows):
        with b.scope(*scope) if scope else nullcontext():
            if op == "input":
                made.append(b.input([4], name="xy"[number]))
            else:
                made.append(b.apply(op, *(made[source] for source in sources), name=f"v{number}")[0])
    return b.build(made[-1])


def drawn_edges(dot):
    """The arrows of the DOT text, with the points where edges fork taken out."""
    arrows = nx.DiGraph(re.findall(r"^\s*(n[\d_]+) -> (n[\d_]+)", dot, re.MULTILINE))
    for fork in [node for node in arrows if "_" in node]:
        arrows.add_edges_from((a, b) for a in arrows.pred[fork] for b in arrows.succ[fork])
        arrows.remove_node(fork)
    return arrows


@given(programs(), st.sampled_from([None, 0, 1, 2, 32]), st.booleans())
def test_every_dependence_is_drawn_and_none_is_invented(rows, depth, imported):
    graph = built(rows)
    outline = outline_of(graph, imported=imported)
    view = View(outline, unfold(outline, depth=depth))
    position = {name: index for index, leaf in enumerate(outline.leaves) for name in leaf.nodes}
    dependences = set()
    for producer, consumer in graph.edges():
        ours, theirs = position[producer.name], position[consumer.name]
        if ours == theirs:  # an activation that joined its layer
            continue
        assert ours < theirs
        *_, around = path_to(outline.root, range(ours, theirs + 1))
        if isinstance(around, Box) and around.kind == "repeat":
            size = around.children[1].start - around.start if isinstance(around.children[1], Box) else 1
            assert (theirs - around.start) // size - (ours - around.start) // size == 1, "only to the very next copy"
        elif view.tiles[ours] is not view.tiles[theirs]:
            dependences.add((view.tiles[ours].id, view.tiles[theirs].id))
    arrows = drawn_edges(figure_dot(Figure(Labels(view, None), "")))
    assert set(arrows.edges) == dependences
    assert nx.is_directed_acyclic_graph(arrows)


@given(programs(), st.data())
def test_models_that_are_wired_differently_are_drawn_differently(rows, data):
    place = data.draw(st.integers(2, len(rows) - 1))
    op, sources, scope = rows[place]
    rewired = (data.draw(st.integers(0, place - 1)), *sources[1:])
    assume(set(rewired) != set(sources))
    graphs = built(rows), built([*rows[:place], (op, rewired, scope), *rows[place + 1 :]])
    if to_dot(graphs[0], **OPEN) == to_dot(graphs[1], **OPEN):  # then only names may differ
        wirings = []
        for graph in graphs:
            wirings.append(nx.DiGraph((producer.name, consumer.name) for producer, consumer in graph.edges()))
        assert nx.is_isomorphic(*wirings)


def encoder_and_decoder(skip, blocks):
    """Decoder block i adds the result of encoder block `skip(i)`, or its own input if that is None."""
    b = GraphBuilder("model")
    x, skips = b.input([2, 8], name="x"), []
    for i in range(blocks):
        with b.scope("enc", i):
            skips.append(x := b.relu(b.linear(x, 8, name="fc"), name="act"))
    for i in range(blocks):
        with b.scope("dec", i):
            x = b.add(b.linear(x, 8, name="fc"), x if skip(i) is None else skips[skip(i)], name="add")
    return b.build(x)


@pytest.mark.parametrize("blocks", [4, 8])
def test_a_u_net_a_residual_stack_and_their_relatives_all_differ(blocks):
    skips = [lambda i: -1 - i, lambda i: i, lambda _: None, lambda _: 0, lambda _: 1, lambda _: -1, lambda i: i ^ 1]
    assert len({to_dot(encoder_and_decoder(skip, blocks)) for skip in skips}) == len(skips)


def test_a_short_u_net_is_drawn_block_by_block_and_a_long_one_says_how_its_copies_pair():
    assert repeats(encoder_and_decoder(lambda i: -1 - i, 4)) == []
    edges = groups(to_svg(encoder_and_decoder(lambda i: -1 - i, 8)), "edge")
    assert ["from each copy", "to each copy", "in reverse order"] in [lines[-3:] for lines in edges]


def test_a_repeat_ends_at_the_block_that_a_skip_leaves():
    graph = encoder_and_decoder(lambda _: 2, 8)
    assert [copies for copies, _ in repeats(graph)] == [3, 5, 8]
    assert ["to each copy"] in groups(to_svg(graph), "edge")


def test_a_second_stream_from_copy_to_copy_is_told_by_its_reader():
    b = GraphBuilder()
    x, state = b.input([4], name="x"), b.input([4], name="state")
    for i in range(3):
        with b.scope("layers", i):
            state = b.tanh(state, name="update")
            x = b.add(x, state, name="mix")
    drawn = tiles(to_svg(b.build(x)))
    assert "reads update of the copy before" in drawn["update"]
    assert "reads mix of the copy before" in drawn["mix"]


def test_a_module_that_is_called_twice_is_two_boxes_and_no_cycle():
    b = GraphBuilder()
    x = b.input([4])
    for number, name in enumerate(("shared", "other", "shared")):
        with b.scope(name):
            x = b.linear(b.relu(x, name=f"act{number}"), 5 + number, name=f"fc{number}")
    assert list(tiles(to_svg(b.build(x), depth=0)))[1:] == ["shared", "other", "shared, part 2"]


@pytest.mark.parametrize("noise", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_noise_is_drawn_though_it_reads_only_a_constant(noise):
    b = GraphBuilder()
    [drawn] = b.apply("onnx", b.full([4]), type=noise, opset=17)
    assert noise in to_dot(b.build(b.add(b.input([4]), b.exp(drawn))))


def test_each_reader_of_what_is_computed_from_a_table_has_an_edge_from_it():
    b = GraphBuilder()
    x, table = b.input([2000], name="x"), b.cos(b.linspace(0, 1, 2000), name="table")
    scaled = b.mul(table, b.constant(value=2.0))
    y = b.add(b.add(b.sub(b.mul(x, table), table), b.exp(scaled)), b.sin(scaled))
    arrows = drawn_edges(to_dot(b.build(y)))
    assert max(degree for _, degree in arrows.out_degree) == 4


def test_built_ins_and_their_closed_boxes_have_no_cycle():
    for name in ("transformer", "dlrm", "inception_v3"):
        for depth in (0, 1, None):
            assert nx.is_directed_acyclic_graph(drawn_edges(to_dot(ffcli.load(name), depth=depth)))


def test_hundreds_of_skips_into_one_repeat_are_a_few_edges():
    b, chance = GraphBuilder(), random.Random(0)
    made = [b.input([4])]
    for _ in range(300):
        made += b.apply(chance.choice(["relu", "exp", "tanh", "sin"]), made[-1])
    x = made[-1]
    for skip in reversed(made[:-1]):
        x = b.add(x, skip)
    dot = to_dot(b.build(x))
    assert dot.count(" -> ") < 100
    assert "edges, of different copies" in dot
