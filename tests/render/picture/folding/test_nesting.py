import json
import random

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffcli
from ffcli import GraphBuilder
from ffcli.formats.graph_file import read_graph
from ffcli.render.picture.folding.boxes import span
from ffcli.render.picture.folding.nesting import MAX_CHILDREN
from ffcli.render.picture.outline import outline_of
from ffcli.sp import Dag
from tests.render.picture.samples import boxes, repeats, residual, stack


@pytest.mark.parametrize("scoped", [False, True])
def test_like_blocks_fold_with_or_without_names(scoped):
    assert repeats(stack(*[{}] * 7, scoped=scoped)) == [(7, 5)]


@pytest.mark.parametrize("scoped", [False, True])
@pytest.mark.parametrize("odd", [{"hidden": 32}, {"activation": "tanh"}])
def test_a_block_that_differs_stands_between_the_repeats(odd, scoped):
    assert repeats(stack({}, {}, {}, odd, {}, {}, scoped=scoped)) == [(3, 5), (2, 5)]


def test_alternating_blocks_fold_in_pairs():
    assert repeats(stack(*[{}, {"hidden": 32}] * 4, scoped=True)) == [(4, 10)]


def test_repeats_nest():
    assert repeats(stack(*[{}, {}, {}, {"hidden": 32}] * 2))[:2] == [(2, 20), (3, 5)]


def test_an_unnamed_block_starts_where_the_graph_is_narrow():
    outline = outline_of(stack({}, {}, {}))
    block = next(box for box in boxes(outline.root) if box.kind == "block")
    assert [outline.leaves[i].appearance.operator for i in span(block)] == [
        "layer_norm",
        "linear",
        "relu",
        "linear",
        "add",
    ]


def test_the_order_of_a_file_does_not_matter():
    document = json.loads(ffcli.to_json(ffcli.load("llama", settings={"num_hidden_layers": 5})))
    random.Random(0).shuffle(document["nodes"])
    for node in document["nodes"]:
        node.pop("scope", None)
    assert [count for count, _ in repeats(read_graph(document))] == [5]


def test_like_operators_that_are_wired_differently_do_not_fold():
    b = GraphBuilder()
    x = b.input([8])
    for i in range(4):
        with b.scope("layers", i):
            y = b.relu(x)
            x = b.add(b.tanh(y), y if i < 2 else x)
    assert repeats(b.build(x)) == [(2, 3), (2, 3)]


def test_blocks_with_different_constants_do_not_fold():
    b = GraphBuilder()
    x = b.input([8])
    for i in range(4):
        with b.scope("layers", i):
            x = b.mul(b.relu(x), b.constant(value=float(i)))
    assert repeats(b.build(x)) == []


def masked(mask_of, layers=6):
    """As exporters write it: each mask is made in the first layer that needs it."""
    b = GraphBuilder()
    x, given_mask = b.input([4, 8], name="x"), b.input([4, 8], name="mask")
    masks = {}
    for i in range(layers):
        with b.scope("layers", i):
            x = residual(b, x)
            if mask_of(i) not in masks:
                masks[mask_of(i)] = b.exp(b.apply(mask_of(i), given_mask)[0])
            x = b.mul(x, masks[mask_of(i)])
    return b.build(x)


def test_a_shared_tensor_leaves_the_first_layer_so_that_all_layers_fold():
    assert repeats(masked(lambda _: "sin")) == [(6, 6)]


def test_layers_that_read_different_shared_tensors_do_not_fold_together():
    assert repeats(masked(lambda i: ("sin", "cos")[i % 2])) == [(3, 12)]


def test_layers_that_each_have_an_input_of_their_own_fold_with_it():
    b = GraphBuilder()
    x, caches = b.input([4, 8]), [b.input([4, 8]) for _ in range(5)]
    for cache in caches:
        x = b.mul(cache, residual(b, x))
    assert repeats(b.build(x)) == [(5, 7)]


def test_scopes_that_cut_through_blocks_are_given_up():
    b = GraphBuilder()
    x = b.input([4, 8])
    for i in range(6):
        normed = b.layer_norm(x)
        with b.scope("encoder", i):
            up = b.linear(normed, 16)
        x = b.add(x, b.linear(b.relu(up), 8))
    assert repeats(b.build(x)) == [(6, 5)]


def test_scopes_that_hold_whole_blocks_are_kept():
    b = GraphBuilder()
    x = b.input([4, 8])
    for name, count in (("encoder", 3), ("decoder", 4)):
        with b.scope(name):
            for _ in range(count):
                x = residual(b, x)
    assert repeats(b.build(x)) == [(3, 5), (4, 5)]


def test_a_long_graph_with_no_repeats_is_cut_into_sections():
    size = 3000
    outline = outline_of(Dag(range(size), [(i, i + 1) for i in range(size - 1)], {i: i for i in range(size)}))
    assert max(len(box.children) for box in boxes(outline.root)) <= MAX_CHILDREN
    assert not any(box.kind == "repeat" for box in boxes(outline.root))


instructions = st.tuples(st.sampled_from(["relu", "linear", "add", "sub"]), st.integers(1, 4), st.integers(1, 4))


@st.composite
def nearly_periodic(draw):
    program = draw(st.lists(instructions, min_size=1, max_size=6)) * draw(st.integers(2, 8))
    for place in draw(st.lists(st.integers(0, len(program) - 1), max_size=2)):
        program[place] = draw(instructions)
    b = GraphBuilder()
    made = [b.input([4])] * 4
    for op, first, second in program:
        operands = {"relu": [], "linear": [4]}.get(op, [made[-second]])
        made.append(b.apply(op, made[-first], *operands)[0])
    return b.build()


@given(nearly_periodic())
def test_every_node_is_in_one_leaf_and_every_leaf_in_one_place(graph):
    outline = outline_of(graph)
    assert sorted(name for leaf in outline.leaves for name in leaf.nodes) == sorted(node.name for node in graph.nodes)
    for box in boxes(outline.root):
        assert [index for child in box.children for index in span(child)] == list(span(box))


@given(nearly_periodic())
def test_the_members_of_a_repeat_are_isomorphic(graph):
    whole = nx.MultiDiGraph()
    for node in graph.nodes:
        whole.add_node(node.name, op=(node.op.name, node.op.attrs()))
        whole.add_edges_from((name, node.name, {"operand": i}) for i, name in enumerate(node.inputs))
    outline = outline_of(graph)
    same_operands = nx.isomorphism.categorical_multiedge_match("operand", None)
    for repeat in (box for box in boxes(outline.root) if box.kind == "repeat"):
        first, *others = (whole.subgraph(n for i in span(m) for n in outline.leaves[i].nodes) for m in repeat.children)
        assert all(nx.is_isomorphic(first, other, dict.__eq__, same_operands) for other in others)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("bert_base_ts", [12]),
        ("gpt2_dynamo", [4]),
        ("light_resnet50", [2, 3, 5, 2]),
        ("minilm_ort_fused", [6]),
        ("minilm_xenova_int8", [6]),
        ("qwen2_kv_dynamo", [2]),
        ("whisper_dynamo", [2, 2]),
    ],
)
def test_the_layers_of_real_exports_are_found(reference_data, name, counts):
    from ffcli.formats.source import Source
    from ffcli.formats.structure import load_tidied

    graph = load_tidied(Source(reference_data / "onnx" / "models" / f"{name}.onnx"))
    assert [count for count, _ in repeats(graph)] == counts
