import json

import pytest

from ffcli.builder.binding import bind
from ffcli.formats.graph_file import read_graph, to_json
from ffcli.formats.onnx.export import to_onnx
from ffcli.rewrite.simplify import simplify, tidy
from ffcli.run.verify import verify
from tests.formats.onnx import oracle
from tests.formats.onnx.writing.exports import kinds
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


def normalized(b, x, statistics="running"):
    return b.relu(b.batch_norm(b.conv(x, 4, 3, name="conv"), statistics=statistics))


def test_a_batch_norm_becomes_arithmetic_on_the_weights_which_the_export_evaluates():
    model = graph(normalized, x=["batch", 2, 5, 5])
    result = simplified(model)
    assert {node.name for node in model.nodes if node.op.name == "weight"} <= set(result.tensors)
    assert kinds(to_onnx(result, random_weights=True)) == ["Conv", "Relu"]


def test_a_graph_for_training_keeps_its_layers():
    model = graph(lambda b, x: b.add(h := normalized(b, x), b.mul(b.exp(h), b.exp(h))), x=[2, 2, 5, 5])
    assert tidy(model) == simplify(model, for_training=True) == model
    assert "batch_norm" in ops(simplified(graph(lambda b, x: normalized(b, x, "batch"), x=[2, 2, 5, 5])))


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: (h := b.conv(x, 2, 1), b.batch_norm(h, statistics="running")),
        lambda b, x: b.batch_norm(b.conv(x, 2, 1, activation="relu"), statistics="running"),
        lambda b, x: b.batch_norm(b.linear(x, 2), statistics="running"),
        lambda b, x: b.mul(b.conv(x, 2, 1), b.weight(shape=[2])),
        lambda b, x: b.mul(b.conv(x, 2, 1), b.weight(shape=[1, 1, 2, 1, 1])),
        lambda b, x: b.mul(b.conv(x, 2, 1), b.input(shape=[2, 1, 1])),
        lambda b, x: b.div(b.weight(shape=[2, 1, 1]), b.conv(x, 2, 1)),
        lambda b, x: b.max_pool(b.pad(x, [0, 0, 1, 1], [0, 0, 1, 1]), 2),
        lambda b, x: b.conv(b.pad(x, [0, 0, 1, 1], [0, 0, 1, 1], "reflect"), 2, 3),
        lambda b, x: b.conv(b.pad(x, [0, 1, 1, 1], [0, 0, 1, 1]), 2, 3),
        lambda b, x: b.add(b.dropout(x), b.dropout(x)),
    ],
)
def test_what_only_looks_foldable_is_left(body):
    model = graph(body, x=[2, 2, 2, 2])
    assert simplify(model) == model


def test_equal_nodes_are_merged_and_so_are_those_that_this_makes_equal():
    model = graph(lambda b, x, y: b.sub(b.exp(b.add(x, y)), b.relu(b.exp(b.add(y, x)))), x=[3], y=[3])
    assert ops(simplified(model)) == ["add", "exp", "relu", "sub"]


def test_equal_outputs_keep_their_names():
    assert simplified(graph(lambda b, x: (b.exp(x), b.exp(x)), x=[3])).outputs == ("exp", "exp_1")


def test_two_draws_of_noise_stay_two():
    model = oracle.read(
        oracle.model("(float[3] x) => (y) { a = RandomNormalLike (x) b = RandomNormalLike (x) y = Sub (a, b) }")
    )
    assert simplify(model) == model


def test_an_input_with_a_default_is_folded_into_nothing():
    text = "(float[1,2,3] x, float[2,1] gain) => (y) { h = Conv (x, w) y = Mul (h, gain) }"
    model = oracle.read(oracle.model(text, w=(2, 2, 1), gain=(2, 1)))
    assert simplify(model) == model


BRANCHING = """(float[n,4] x, int64 rate) => (y, z, found) {
    wanted = Constant <value = int64 {16000}> ()
    is_fast = Equal (rate, wanted)
    y, z, found = If (is_fast) <
        then_branch = fast () => (a, a, at) {
            two = Constant <value = int64 {2}> ()
            sizes = Shape (x)
            rank = Size (sizes)
            is_matrix = Equal (rank, two)
            a = If (is_matrix) <
                then_branch = matrix () => (p) { p = MatMul (x, w) },
                else_branch = other () => (q) { q = Neg (x) }>
            at = NonZero (a)
        },
        else_branch = slow () => (b, c, bt) {
            half = Constant <value = float {0.5}> ()
            quarter = Mul (half, half)
            same = Cast <to = 1> (x)
            b = Mul (same, quarter)
            c = Relu (x)
            bt = NonZero (c)
        }>
}"""


@pytest.mark.parametrize(
    ("rate", "left"), [(16000, ["matmul", "onnx", "identity"]), (8000, ["scalar_mul", "relu", "onnx"])]
)
def test_an_if_whose_condition_is_known_gives_way_to_its_branch(rate, left):
    model = bind(oracle.read(oracle.model(BRANCHING, w=(4, 4))), {}, {"rate": rate})
    result = simplify(model)
    assert ops(result) == left
    assert [node.op.title for node in result.nodes if node.op.name == "onnx"] == ["NonZero"]
    verify(result, model).check()
    assert to_json(read_graph(json.loads(to_json(result)))) == to_json(result)


def test_constants_are_folded_inside_an_if_that_stays():
    model = oracle.read(oracle.model(BRANCHING, w=(4, 4)))
    result = simplify(model)
    slow = result.nodes[-1].op.attributes["else_branch"]["graph"]["nodes"]
    assert [inner["type"] for inner in slow] == ["Constant", "Mul", "Relu", "NonZero"]
    verify(result, model).check()
    assert simplify(result) == result


def test_merged_nodes_have_one_size_that_depends_on_data():
    def twice(b, x):
        first, second = (b.nonzero(b.relu(x)) for _ in range(2))
        return b.concat([b.neg(first), b.neg(second)])

    result = simplify(graph(twice, x=[5]))
    assert ops(result) == ["relu", "nonzero", "neg", "concat"]
    assert oracle.shape(result, result.outputs[0]) == ["2*u0", 1]
    assert to_json(read_graph(json.loads(to_json(result)))) == to_json(result)


def test_a_size_is_settled_once_what_it_depends_on_is_a_constant():
    def hidden(b, x):
        flags = b.dropout(b.constant(value=[1, 0, 2]), 0)
        return b.add(x, b.onnx(flags, type="NonZero", opset=13))

    result = tidy(graph(hidden, x=([1], "int64")))
    assert (ops(result), oracle.shape(result, result.outputs[0])) == (["constant", "add"], [1, 2])
    assert to_json(read_graph(json.loads(to_json(result)))) == to_json(result)
