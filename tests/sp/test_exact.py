import random

import pytest
from hypothesis import given

from ffcli.errors import Error
from ffcli.sp import Dag, Parallel, Series, decompose, leaves, transitive_reduction
from tests.sp.oracle import N, all_dags, dags, has_n, is_n, nest, orderings, paths


def check_against_the_definition(dag):
    result, order = decompose(dag), paths(dag)
    assert sorted(leaves(result.tree)) == sorted(dag.nodes)
    if result.method == "exact":
        assert orderings(result.tree) == order
        assert not has_n(order)
        assert (result.witness, result.added_orderings) == (None, ())
    else:
        assert result.method == "synchronize"
        assert is_n(result.witness, order)
        assert orderings(result.tree) > order


@pytest.mark.parametrize("size", range(1, 6))
def test_every_small_dag_gets_its_exact_tree_or_a_true_witness(size):
    for dag in all_dags(size):
        check_against_the_definition(dag)


@given(dags())
def test_a_random_dag_gets_its_exact_tree_or_a_true_witness(dag):
    check_against_the_definition(dag)


def random_tree(rng, names, kind=Series):
    if len(names) == 1:
        return names[0]
    cuts = sorted(rng.sample(range(1, len(names)), min(len(names) - 1, rng.randint(1, 3))))
    other = Parallel if kind is Series else Series
    return kind(*(random_tree(rng, names[i:j], other) for i, j in zip([0, *cuts], [*cuts, None], strict=True)))


@pytest.mark.parametrize("seed", range(20))
def test_implied_edges_do_not_change_the_tree(seed):
    rng = random.Random(seed)
    tree = random_tree(rng, rng.sample(range(40), 40), rng.choice([Series, Parallel]))
    implied = sorted(orderings(tree))
    needed = transitive_reduction(Dag(range(40), implied)).edges
    assert decompose(Dag(range(40), [*needed, *rng.sample(implied, len(implied) // 4)])).tree == tree


def test_a_bipartite_cut_is_a_series_cut_only_when_it_is_complete():
    edges = [(u, v) for u in range(30) for v in range(30, 60)]
    assert decompose(Dag(range(60), edges)).tree == Series(Parallel(*range(30)), Parallel(*range(30, 60)))
    assert decompose(Dag(range(60), edges[1:])).method == "synchronize"


def test_nesting_far_deeper_than_the_call_stack_is_decomposed():
    result = decompose(nest(3000))
    assert (result.method, result.critical_path, result.work) == ("exact", (6001, 6001), (9001, 9001))


def test_asking_for_exact_where_there_is_none_names_the_witness():
    with pytest.raises(Error, match=r'not series-parallel; witness: \["a", "b", "c", "d"\]'):
        decompose(N, "exact")


def test_an_empty_graph_has_no_tree_and_one_node_is_a_leaf():
    assert decompose(Dag([])).tree is None
    assert decompose(Dag([0])).tree == 0


def test_parallel_children_keep_the_order_of_the_nodes():
    assert decompose(Dag("zxy", [("x", "y")])).tree.children == ("z", Series("x", "y"))


def test_decimal_costs_add_up_without_rounding_errors():
    assert decompose(Dag("ab", [("a", "b")], {"a": 0.1, "b": 0.2})).critical_path == (0.3, 0.3)


def test_an_unknown_method_is_refused():
    with pytest.raises(Error, match='did you mean "synchronize"'):
        decompose(N, "synchronise")
