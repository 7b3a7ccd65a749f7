"""What holds of every operator: it is saved and read back, and its rule and two references agree."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffcli.builder.binding import bind
from ffcli.errors import Error
from ffcli.formats.graph_file import read_graph, to_json
from ffcli.ir.dim import substitute, symbol
from ffcli.ir.op import OPERATORS
from ffcli.ir.shards import LocalShards
from ffcli.run.inputs.drawing import SeededValues
from ffcli.run.whole import compute, is_supplied
from tests import strategies
from tests.run.evaluation import evaluate

few = settings(max_examples=max(3, settings.default.max_examples // 16))
some = settings(max_examples=settings.default.max_examples // 2)


def assert_reads_back(graph):
    text = to_json(graph)
    again = read_graph(json.loads(text))
    assert (again, hash(again), to_json(again)) == (graph, hash(graph), text)
    assert to_json(pickle.loads(pickle.dumps(graph))) == text


def reference_shapes(graph):
    """The shapes that the last node's reference gives."""
    node, values = graph.nodes[-1], SeededValues(graph)
    if is_supplied(node.op):
        return [values["y"].shape]
    at = LocalShards.whole(graph.operand_types(node), [tensor.type for tensor in node.outputs])
    return [array.shape for array in compute(node.op, at, [values[name] for name in node.operands])]


def as_symbol(size):
    return size if size <= 1 or isinstance(size, strategies.Fixed) else symbol(f"n{size}")


def test_only_foreign_operators_and_nonzero_have_no_strategy():
    assert set(OPERATORS) - set(strategies.NAMES) == {"onnx", "torch", "nonzero"}


@pytest.mark.parametrize("name", strategies.NAMES)
@few
@given(data=st.data())
def test_an_operator_reads_back_and_its_rule_gives_its_references_shapes(name, data):
    layer = data.draw(strategies.layers(name))
    graph = layer.graph()
    shapes = reference_shapes(graph)
    assert [tensor.shape for tensor in graph.nodes[-1].outputs] == shapes
    assert_reads_back(graph)

    # Each size but 1 becomes a symbol, which is then given that size again.
    operands = [(tuple(map(as_symbol, shape)), dtype) for shape, dtype in layer.operands]
    symbolic = layer._replace(operands=operands).graph()
    values = {name: int(name[1:]) for name in symbolic.symbols}
    assert [tuple(substitute(size, values) for size in t.shape) for t in symbolic.nodes[-1].outputs] == shapes
    assert [tensor.shape for tensor in bind(symbolic, values).nodes[-1].outputs] == shapes
    assert_reads_back(symbolic)


@some
@given(strategies.graphs(of=strategies.dims))
def test_a_graph_with_formulas_for_sizes_reads_back(graph):
    assert_reads_back(graph)


@some
@given(strategies.graphs())
def test_every_tensor_of_a_graph_comes_out_with_its_shape_and_type(graph):
    arrays = evaluate(graph, SeededValues(graph), list(graph.tensors))
    assert {name: (array.shape, array.dtype) for name, array in arrays.items()} == {
        name: (tensor.shape, np.dtype(tensor.dtype)) for name, tensor in graph.tensors.items()
    }


@pytest.mark.parametrize("name", ["embedding", "take", "gather"])
def test_indices_must_be_integers(name):
    attrs = {"num_embeddings": 4, "embedding_dim": 2} if name == "embedding" else {}
    op = OPERATORS[name].parse(attrs)
    with pytest.raises(Error, match="must be integers"):
        strategies.Layer(op, [((4,), "float32")] * len(op.operands)).graph()


@pytest.mark.parametrize("name", ["attention", "rotary_embedding"])
def test_attention_and_rotations_refuse_integers(name):
    op = OPERATORS[name].parse({})
    with pytest.raises(Error, match="needs floating-point numbers"):
        strategies.Layer(op, [((2, 4, 4), "int32")] * len(op.operands)).graph()
