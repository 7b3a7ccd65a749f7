import pytest
from hypothesis import given

from benchmarks.bench_sp import layered
from ffcli.errors import Error
from ffcli.sp import Dag, Parallel, Series, decompose, leaves
from ffcli.sp.tree import critical_path
from tests.sp.oracle import N_EDGES, N, dags, is_n, nest, pasts, paths


@given(dags())
def test_each_copy_waits_for_its_ancestors_and_nothing_else(dag):
    result, order, cost = decompose(dag, "duplicate"), paths(dag), dag.cost_of()
    assert set(leaves(result.tree)) == set(dag.nodes)
    assert all(past == {u for u, v in order if v == leaf} for leaf, past in pasts(result.tree))
    assert result.critical_path.graph == result.critical_path.tree == critical_path(result.tree, cost.get)
    assert result.work == (sum(dag.costs), sum(map(cost.get, leaves(result.tree))))
    assert result.method == "exact" or is_n(result.witness, order)


def test_an_n_repeats_one_node():
    assert decompose(N, "duplicate").tree == Parallel(Series("a", "c"), Series(Parallel("a", "b"), "d"))


def test_what_surrounds_a_knot_is_not_repeated():
    dag = nest(1500, ("abcd", N_EDGES))
    assert len(leaves(decompose(dag, "duplicate").tree)) == len(dag.nodes) + 1


def test_an_exponential_tree_is_refused_before_it_is_built():
    with pytest.raises(Error, match=r"at least [\d,]+ leaves; the limit is 250,000"):
        decompose(Dag(range(1000), layered(1000)), "duplicate")
