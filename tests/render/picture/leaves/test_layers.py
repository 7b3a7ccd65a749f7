"""Imported models are drawn as layers, under the names of their modules."""

import re
import xml.etree.ElementTree as ET

import networkx as nx
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ffcli
from ffcli import GraphBuilder
from ffcli.render.picture.export import to_dot, to_png, to_svg
from tests.render.picture.folding.test_edges import drawn_edges
from tests.render.picture.samples import groups, texts, tiles


@pytest.fixture
def exported(tmp_path):
    """Saves a model that is given in ONNX's text form, with its stored tensors, and loads it."""

    def load(text, stored=None, names=()):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> torch_jit {text}')
        for node, name in zip(model.graph.node, names, strict=False):
            node.name = name
        # The text form has no dots in names.
        for node in model.graph.node:
            node.input[:] = [name.replace("__", ".") for name in node.input]
        for name, array in (stored or {}).items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "net.onnx")
        return ffcli.load(tmp_path / "net.onnx")

    return load


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


LINEAR = "(float[batch, 8] x) => (float[batch, 4] scores) { h = MatMul(x, w) \n scores = Add(h, query__bias) }"
LINEAR_WEIGHTS = {"w": floats(8, 4), "query.bias": floats(4)}


def test_a_product_and_its_bias_are_one_linear_layer_with_its_modules_name(exported):
    graph = exported(LINEAR, LINEAR_WEIGHTS, ["/query/MatMul", "/query/Add"])
    assert tiles(to_svg(graph)) == {
        "x": ["input"],
        "query": ["linear", "weight [4, 8]", "bias [4]", "output scores [batch, 4]"],
    }
    assert len(tiles(to_svg(graph, recognize=False))) == 3


def test_a_file_gives_its_model_a_title(exported, cli, tmp_path):
    exported(LINEAR, LINEAR_WEIGHTS)
    assert texts(cli("export-svg", tmp_path / "net.onnx").out)[0] == "net"
    (folder := tmp_path / "Kokoro" / "onnx").mkdir(parents=True)
    path = (tmp_path / "net.onnx").rename(folder / "model_int8.onnx")
    assert texts(cli("export-svg", path).out)[0] == "Kokoro/model_int8"


def test_a_convolution_has_its_window_and_its_activation_and_is_named_by_its_weight(exported):
    text = """(float[1, 4, 9, 9] x) => (float[1, 8, 4, 4] y) {
        h = Conv<strides = [2, 2], group = 2>(x, stem__weight)
        y = Relu(h)
    }"""
    graph = exported(text, {"stem.weight": floats(8, 2, 3, 3)}, ["node_Conv_7", "node_Relu_8"])
    assert tiles(to_svg(graph))["stem"][:3] == ["conv, relu", "3x3, stride 2, 2 groups", "weight [8, 2, 3, 3]"]


CODES = {"fc.weight": np.arange(32, dtype=np.int8).reshape(8, 4), "scale": np.float32(0.3), "zero": np.int8(0)}


@pytest.mark.parametrize(
    ("body", "mark"),
    [
        (
            """q, s, z = DynamicQuantizeLinear(x)
            both = Mul(s, scale)
            h = MatMulInteger(q, fc__weight, z, zero)
            f = Cast<to = 1>(h)
            y = Mul(f, both)""",
            "quantized: int8, uint8",
        ),
        (
            """q = QuantizeLinear(x, scale, zero)
            d = DequantizeLinear(q, scale, zero)
            w = DequantizeLinear(fc__weight, scale, zero)
            h = MatMul(d, w)
            r = QuantizeLinear(h, scale, zero)
            y = DequantizeLinear(r, scale, zero)""",
            "quantized: int8",
        ),
        (
            """q = QuantizeLinear(x, scale, zero)
            h = QLinearMatMul(q, scale, zero, fc__weight, scale, zero, scale, zero)
            y = DequantizeLinear(h, scale, zero)""",
            "quantized: int8",
        ),
    ],
)
def test_quantization_is_a_mark_on_its_layer(exported, body, mark):
    svg = to_svg(exported(f"(float[2, 8] x) => (float[2, 4] y) {{ {body} }}", CODES))
    drawn = tiles(svg)
    assert list(drawn) == ["x", "fc"]
    assert (drawn["fc"][0], drawn["fc"][-2]) == ("linear", mark)
    assert len(groups(svg, "edge")) == 1


def test_both_branches_of_an_undecided_if_are_drawn(exported):
    text = """(float[4] x, bool flag) => (float[4] y) {
        y = If(flag) <
            then_branch = yes () => (float[4] r) { h = Relu(x) \n r = Exp(h) },
            else_branch = no () => (float[4] r) { h = Tanh(x) \n r = Neg(h) }
        >
    }"""
    svg = to_svg(exported(text))
    assert set(tiles(svg)) == {"x", "flag", "relu", "exp", "tanh", "neg", "If"}
    assert sorted(lines for lines in groups(svg, "cluster") if lines) == [["else"], ["then"]]
    assert len(groups(svg, "edge")) == 7
    assert len(groups(to_svg(exported(text), expand=True), "node")) == 7


def test_a_node_with_no_scope_between_two_of_one_scope_is_drawn_in_it(exported):
    text = "(float[4] x) => (float[4] y) { a = Exp(x) \n b = Sin(a) \n c = Cos(b) \n d = Tanh(c) \n y = Abs(d) }"
    graph = exported(text, names=["/one/Exp", "fused", "/one/Cos", "/two/Tanh", "/two/Abs"])
    assert list(tiles(to_svg(graph, depth=0))) == ["x", "one", "two"]


def test_a_first_step_that_parallel_blocks_share_is_drawn_before_them_all(exported):
    text = """(float[4] x) => (float[4] y) {
        h = Relu(x) \n a = Exp(h) \n b = Sin(a) \n c = Cos(h) \n d = Tanh(c) \n y = Mul(b, d)
    }"""
    graph = exported(text, names=["/res.0/Relu", "/res.0/Exp", "/res.0/Sin", "/res.1/Cos", "/res.1/Tanh", "/Mul"])
    assert list(tiles(to_svg(graph, depth=1))) == ["x", "relu", "res.0", "res.1", "mul"]


def test_fused_attentions_with_no_scope_join_their_layers(reference_data):
    assert "x 6" in texts(to_svg(ffcli.load(reference_data / "onnx" / "models" / "minilm_ort_fused.onnx")))


def test_the_inputs_of_a_cache_are_grouped_by_their_role():
    b = GraphBuilder()
    x = b.input([2, 4], name="x")
    cache = [[b.input([2, 4], name=f"past.{i}.{role}") for role in ("key", "value")] for i in range(3)]
    for i, (key, value) in enumerate(cache):
        with b.scope("layers", i):
            x = b.mul(b.add(x, key), value)
    svg = to_svg(b.build(x))
    assert (tiles(svg)["past.*.key"], tiles(svg)["past.*.value"]) == (["3 inputs"], ["3 inputs"])
    assert groups(svg, "edge").count(["3 of [2, 4]", "one to each copy"]) == 2


def test_a_type_is_written_where_it_changes():
    b = GraphBuilder()
    half = b.cast(b.relu(b.input([4])), "float16")
    assert groups(to_svg(b.build(b.exp(b.tanh(half)))), "edge") == [["[4]"], ["[4]"], ["[4] float16"], ["[4]"]]


def test_a_long_size_gets_a_name_that_is_explained_even_with_no_legend():
    b = GraphBuilder()
    size = "max(first_length, second_length) + 7"
    svg = to_svg(b.build(b.relu(b.input([size, "n1"]))), legend=False)
    assert groups(svg, "edge") == [["[n1_1, n1]"]]
    assert f"n1_1 = {size}" in texts(svg)
    assert "Legend" not in texts(svg)


def test_like_boxes_open_alike_and_the_room_goes_to_the_work():
    b = GraphBuilder()
    x = b.input([8])
    for name, count, width in (("light", 30, 8), ("down", 12, 512), ("up", 12, 256)):
        with b.scope(name):
            for i in range(count):
                x = b.linear(x, width + i)
    drawn = tiles(to_svg(b.build(x)))
    assert "light" in drawn
    assert not {"down", "up"} & set(drawn)


def test_a_title_and_a_direction_are_as_given():
    b = GraphBuilder("model")
    graph = b.build(b.exp(b.tanh(b.relu(b.input([4])))))
    assert texts(to_svg(graph, title="Figure <1>"))[0] == "Figure <1>"
    bare = to_svg(graph, title="", legend=False, direction="right")
    assert "model" not in texts(bare)
    width, height = (int(ET.fromstring(bare).get(side).removesuffix("pt")) for side in ("width", "height"))
    assert width > 3 * height


@pytest.mark.slow
def test_no_real_export_is_too_wide_has_a_cycle_or_shows_an_exporters_names(reference_data):
    for path in sorted((reference_data / "onnx" / "models").glob("*.onnx")):
        graph = ffcli.load(path)
        dot = to_dot(graph)
        assert nx.is_directed_acyclic_graph(drawn_edges(dot)), path.stem
        assert not re.search(r"<b>(node_|/|n\d+<)|uantizeLinear</", dot), path.stem
        assert int.from_bytes(to_png(graph)[16:20]) <= 3000, path.stem
