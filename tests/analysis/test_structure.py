"""A model as a DAG with costs."""

from ffcli import GraphBuilder, sp
from ffcli.analysis.structure import decompose, sources, to_dag


def perceptron(batch):
    b = GraphBuilder()
    x = b.linear(b.input([batch, 4], name="x"), 5, use_bias=False, name="fc")
    b.reduce_sum(b.relu(x, name="act"), axes=1, name="total")
    return b.build()


def test_a_node_costs_its_products_or_else_its_elements():
    assert to_dag(perceptron(3)).cost_of() == {"x": 0, "fc.weight": 0, "fc": 60, "act": 15, "total": 15}


def test_every_node_costs_one_where_a_size_is_unbound():
    assert set(to_dag(perceptron("batch")).costs) == {1}


def test_a_lookup_costs_what_it_returns_and_not_its_table():
    b = GraphBuilder()
    b.embedding(b.input([3], "int64"), 1000, 4, name="rows")
    assert to_dag(b.build()).cost_of()["rows"] == 12


def test_sources_include_their_chains_and_no_other_parallel_operator():
    b = GraphBuilder()
    x = b.repartition(b.input([4, 4], name="x"), 0, 2, name="sliced")
    b.combine(b.linear(x, 4, use_bias=False, name="fc"), 0, 2, name="joined")
    assert sources(b.build()) == ["x", "sliced", "fc.weight", "fc.weight.replicate"]


def test_weights_that_break_the_structure_are_put_first():
    b = GraphBuilder()
    x = b.input([2, 2], name="x")
    b.add(b.linear(x, 2, use_bias=False, name="a"), b.linear(x, 2, use_bias=False, name="b"), name="y")
    result = decompose(b.build())
    assert result.method == "sources-first"
    assert result.tree == sp.Series(sp.Parallel("x", "a.weight", "b.weight"), sp.Parallel("a", "b"), "y")
