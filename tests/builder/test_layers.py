import math

import pytest

import ffcli
from ffcli import Error, GraphBuilder
from ffcli.builder.binding import bind


def test_scopes_give_names_and_unnamed_layers_are_numbered():
    b = GraphBuilder()
    with b.scope("encoder", 3):
        b.relu(b.relu(b.linear(b.input([2, 4], name="x"), 8, name="up")))
    nodes = b.build().nodes
    assert [node.name.removeprefix("encoder.3.") for node in nodes] == [
        "x",
        "up.weight",
        "up.bias",
        "up",
        "relu",
        "relu_1",
    ]
    assert {node.scope for node in nodes} == {("encoder", "3")}


def test_weights_get_pytorchs_initializers_unless_others_are_given():
    b = GraphBuilder()
    x = b.input([2, 16])
    b.linear(x, 8, name="a")
    b.linear(x, 8, name="b", initializers={"bias": "zero"})
    found = {name: node.op.initializer for name, node in b.build().producers.items() if node.op.name == "weight"}
    assert (found["a.weight"].type, found["a.weight"].a) == ("kaiming_uniform", math.sqrt(5))
    assert (found["a.bias"].low, found["a.bias"].high) == (-0.25, 0.25)
    assert found["b.bias"].type == "zero"


def test_several_outputs_come_back_as_a_tuple_and_are_the_default_outputs():
    b = GraphBuilder()
    values, indices = b.topk(b.input(["batch", 9]), 3)
    assert (str(values.shape), indices.dtype) == ("(batch, 3)", "int64")
    assert b.build().outputs == (values.name, indices.name)


def test_a_layer_that_fails_leaves_nothing_behind():
    b = GraphBuilder()
    x = b.input([1, 3, 2, 2])
    with pytest.raises(Error, match=r'node "stem" \(conv\): the kernel spans 7'):
        b.conv(x, 4, 7, name="stem")
    b.conv(x, 4, 1, name="stem")
    assert len(b.build().nodes) == 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.linear(x, 4, out_features=4), "given twice"),
        (lambda b, x: b.linear(x, 4, initializers={"wieght": "zero"}), 'did you mean "weight"'),
        (lambda b, x: b.relu(GraphBuilder().input([2])), "another builder"),
        (lambda b, x: b.add(x), r"expected 2 inputs \(left, right\), found 1"),
        (lambda b, x: b.add(x, b.cast(x, "int64")), "float32 and int64"),
    ],
)
def test_a_wrong_call_is_named(build, message):
    b = GraphBuilder()
    with pytest.raises(Error, match=message):
        build(b, b.input([2]))


def test_a_misspelt_method_gets_the_nearest_operator():
    with pytest.raises(AttributeError, match='did you mean "relu"'):
        GraphBuilder().rleu  # noqa: B018


def test_an_undecided_demand_becomes_a_constraint_that_binding_may_not_break():
    b = GraphBuilder()
    b.matmul(b.input([2, "a"]), b.input(["b", 3]))
    graph = b.build()
    assert list(map(str, graph.constraints)) == ["a == b"]
    assert bind(graph, {"a": 5, "b": 5}).constraints == ()
    with pytest.raises(Error, match='a=5, b=6 breaks the constraint "a == b"'):
        bind(graph, {"a": 5, "b": 6})


def test_binding_checks_what_broadcasting_left_open():
    b = GraphBuilder()
    b.add(b.input(["n"]), b.input([4]), name="sum")
    assert bind(b.build(), {"n": 1}).tensors["sum"].shape == (4,)
    with pytest.raises(Error, match="3 and 4"):
        bind(b.build(), {"n": 3})


def test_a_notebook_shows_a_graph_as_its_picture():
    graph = ffcli.load("split_test")
    assert graph._repr_svg_() == ffcli.to_svg(graph)


@pytest.mark.parametrize(("padding", "size"), [("same", 5), (" Valid", 4), (1, 5)])
def test_padding_may_be_a_word(padding, size):
    b = GraphBuilder()
    assert b.conv(b.input([1, 3, 9, 9]), 4, kernel=3, stride=2, padding=padding).shape == (1, 4, size, size)
