import json

from ffcli.formats.graph_file import read_graph, to_json
from ffcli.rewrite.simplify import simplify
from tests.rewrite.graphs import check_same, graph, ops


def simplified(model):
    result = simplify(model)
    check_same(model, result)
    assert to_json(simplify(read_graph(json.loads(to_json(result))))) == to_json(result)
    return result


def test_shape_arithmetic_that_only_feeds_a_size_goes():
    def exported(b, x):
        rows = b.reduce_prod(b.slice(b.shape(x), [0], [0], [2]), keepdims=True)
        return b.reshape(x, b.concat([rows, b.constant(value=[8], dtype="int64")]), shape=["batch*seq", 8])

    assert ops(simplified(graph(exported, x=["batch", "seq", 8]))) == ["reshape"]


def test_a_size_that_is_computed_with_becomes_a_symbolic_constant():
    model = graph(lambda b, x: b.div(x, b.cast(b.reduce_prod(b.shape(x)), "float32")), x=["batch", 8])
    result = simplified(model)
    assert ops(result) == ["constant", "div"]
    assert result.nodes[1].op.attrs()["value"] == "8*batch"


def test_nothing_is_folded_to_more_than_1024_elements():
    def spread(size):
        return graph(lambda b: b.broadcast(b.constant(value=[1, 2]), [size, 2]))

    assert ops(simplified(spread(512))) == ["constant"]
    assert ops(simplified(spread(513))) == ["constant", "broadcast"]


def test_what_a_dropped_node_hid_is_folded_too():
    model = graph(lambda b, x: b.add(x, b.exp(b.dropout(b.constant(value=[1, 2]), 0))), x=[2])
    assert ops(simplified(model)) == ["constant", "add"]


def test_dead_nodes_and_weights_go_and_unused_inputs_stay():
    result = simplified(graph(lambda b, x, unused: (b.linear(unused, 2), b.relu(x))[1], x=[3], unused=[3]))
    assert [node.name for node in result.nodes] == ["x", "unused", "relu"]


def test_outputs_keep_their_names():
    def named(b, x):
        h = b.relu(x)
        return b.identity(h, name="first"), b.identity(h, name="second"), b.cast(x, "float32", name="third")

    result = simplified(graph(named, x=[3]))
    assert [(node.op.name, node.outputs[0].name) for node in result.nodes[1:]] == [
        ("relu", "first"),
        ("identity", "second"),
        ("identity", "third"),
    ]


def test_a_constraint_outlives_the_node_that_brought_it():
    model = graph(lambda b, x: (b.reshape(x, [4, -1]), b.relu(x))[1], x=["n"])
    assert list(map(str, simplified(model).constraints)) == ["n % 4 == 0"]


def test_what_only_keeps_the_shape_is_no_no_op():
    def lookalikes(b, x):
        rolled, rounded = b.pad(x, [1, 0], [-1, 0]), b.cast(b.cast(x, "float16"), "float32")
        return (
            b.transpose(x),
            b.slice(x, [0], [None], [None], [-1]),
            rolled,
            b.dropout(x),
            b.scalar_mul(rounded, 1 + 1e-7),
        )

    model = graph(lookalikes, x=[3, 3])
    assert simplified(model) == model


def test_an_identity_that_ends_a_stored_run_stays():
    model = graph(lambda b, x: b.relu(b.replicate(b.identity(x), 2)), x=[4])
    assert ops(simplified(model)) == ["identity", "replicate", "relu"]


def test_a_node_whose_size_depends_on_data_reads_the_tensor_that_first_has_that_size():
    def counted(b, x):
        found = b.onnx(b.greater(x, b.neg(x)), type="NonZero", opset=13, name="found")
        return b.full(b.slice(b.shape(found), [0], [1], [2]), shape=found.shape[1:], value=1)

    assert simplified(graph(counted, x=[6])).nodes[-1].inputs == ("found",)
