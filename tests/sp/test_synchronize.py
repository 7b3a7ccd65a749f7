import json
import random
from statistics import fmean

import pytest
from hypothesis import given

from benchmarks.bench_sp import layered
from benchmarks.sp_optimum import optimum, ratios
from ffcli.formats.dag import read_node_link
from ffcli.sp import Dag, Parallel, Series, decompose, fold, leaves
from ffcli.sp.tree import critical_path
from tests.sp.oracle import N_EDGES, N, dags, is_n, nest, orderings, paths


def assert_keeps_every_edge(dag, tree):
    """An edge is kept when its source comes first whichever way parallel children are read."""

    def mirror(node, children):
        return type(node)(*(children[::-1] if node.kind == "parallel" else children))

    for reading in (tree, fold(tree, lambda leaf: leaf, mirror)):
        place = {leaf: i for i, leaf in enumerate(leaves(reading))}
        assert len(leaves(reading)) == len(place) == len(dag.nodes)
        assert all(place[u] < place[v] for u, v in dag.edges)


@given(dags(30))
def test_the_graph_with_the_added_orderings_is_the_tree(dag):
    result, order = decompose(dag), paths(dag)
    added = [(u, v) for before, after in result.added_orderings for u in before for v in after]
    assert paths(Dag(dag.nodes, [*dag.edges, *added])) == orderings(result.tree)
    assert result.critical_path.tree == critical_path(result.tree, dag.cost_of().get)
    assert result.method == "exact" or is_n(result.witness, order)
    for before, after in result.added_orderings:
        assert all(any((u, v) not in order for v in after) for u in before)
        assert all(any((u, v) not in order for u in before) for v in after)


@pytest.mark.parametrize(
    ("costs", "tree"),
    [
        ((1, 3, 3, 1), Series("a", Parallel("c", Series("b", "d")))),
        ((3, 1, 1, 2), Series(Parallel("a", "b"), Parallel("c", "d"))),
        ((1, 4, 3, 3), Series(Parallel(Series("a", "c"), "b"), "d")),
    ],
)
def test_costs_decide_how_an_n_is_cut(costs, tree):
    dag = Dag("abcd", N_EDGES, dict(zip("abcd", costs, strict=True)))
    assert decompose(dag).critical_path.tree == critical_path(tree, dag.cost_of().get) == optimum(dag)


def test_dags_of_five_nodes_get_the_best_tree_there_is():
    assert set(ratios(5)) == {1}


def test_a_graph_that_costs_nothing_is_still_synchronized():
    dag = Dag(range(60), layered(60), dict.fromkeys(range(60), 0))
    assert_keeps_every_edge(dag, decompose(dag).tree)


def test_orderings_are_added_only_inside_a_prime_part_however_deep_it_lies():
    result = decompose(nest(1500, ("abcd", N_EDGES)))
    assert result.witness == ("a", "b", "c", "d")
    assert result.added_orderings == ((("b",), ("c",)),)


@pytest.mark.parametrize("core", [(("core",), ()), ("wxyz", (("w", "y"), ("w", "z"), ("x", "z")))])
def test_deep_nesting_inside_a_prime_part_loses_nothing(core):
    inner = nest(400, core)
    dag = Dag([*inner.nodes, *"bcd"], [*inner.edges, ("close399", "c"), ("close399", "d"), ("b", "d")])
    result = decompose(dag)
    assert_keeps_every_edge(dag, result.tree)
    assert result.critical_path.tree == result.critical_path.graph


def test_a_long_side_branch_is_not_cut_short():
    edges = [(i, i + 1) for i in range(999)] + [(0, "heavy"), ("late", 1)]
    result = decompose(Dag([*range(1000), "heavy", "late"], edges, {"heavy": 999}))
    assert result.critical_path == (1000, 1000)


def test_free_weights_and_a_shared_encoder_cost_a_long_decoder_nothing():
    edges = [("encoder", "x0")]
    for i in range(100):
        edges += [(f"x{i}", f"q{i}"), ("encoder", f"k{i}"), (f"q{i}", f"x{i + 1}"), (f"k{i}", f"x{i + 1}")]
        edges += [(f"wq{i}", f"q{i}"), (f"wk{i}", f"k{i}"), ("mask", f"x{i + 1}")]
    nodes = dict.fromkeys(node for edge in edges for node in edge)
    dag = Dag(nodes, edges, {node: 0 if node[0] == "w" else 7 for node in nodes})
    result = decompose(dag)
    assert_keeps_every_edge(dag, result.tree)
    assert result.critical_path.tree == result.critical_path.graph


def test_the_order_of_the_edges_does_not_change_the_result():
    rng, edges = random.Random(0), layered(80)
    costs = {node: rng.randint(1, 99) for node in range(80)}
    first, second = (decompose(Dag(range(80), listed, costs)) for listed in (edges, edges[::-1]))
    assert repr(first) == repr(second)
    assert_keeps_every_edge(Dag(range(80), edges), first.tree)


def test_a_graph_that_is_sp_needs_no_synchronizing():
    assert decompose(Dag("ab"), "synchronize").method == "exact"
    assert decompose(N, "synchronize").method == "synchronize"


@pytest.mark.slow
def test_the_reference_dags_lose_under_one_percent_and_never_trail_flexflow(reference_data):
    found = []
    for path in sorted((reference_data / "dags").glob("*.json")):
        data = json.loads(path.read_text())
        own, length = decompose(read_node_link(data)).critical_path
        assert own == pytest.approx(data["graph"]["critical_path"])
        assert length <= min([1.07 * own, *data["graph"]["flexflow"].values()])
        found.append(length / own)
    assert fmean(found) <= 1.01


def test_a_wide_graph_does_no_worse_than_a_barrier_after_each_layer():
    rng = random.Random(0)
    costs = [rng.randint(1, 100) for _ in range(1000)]
    result = decompose(Dag(range(1000), layered(1000, 200), dict(enumerate(costs))))
    assert result.critical_path.tree <= sum(max(costs[i : i + 200]) for i in range(0, 1000, 200))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_prime_parts_at_every_level_of_nesting_are_each_mended_by_themselves(seed):
    rng, edges = random.Random(seed), []
    sources = sinks = [0]
    for level in range(120):
        a, b, c, d = range(4 * level + 1, 4 * level + 5)
        edges += [(a, c), (a, d), (b, d)]
        place = rng.choice(["before", "beside", "after"])
        if place == "before":
            edges, sources = edges + [(u, v) for u in (c, d) for v in sources], [a, b]
        elif place == "after":
            edges, sinks = edges + [(u, v) for u in sinks for v in (a, b)], [c, d]
        else:
            sources, sinks = [*sources, a, b], [*sinks, c, d]
    dag = Dag(rng.sample(range(481), 481), edges)
    result = decompose(dag)
    assert_keeps_every_edge(dag, result.tree)
    assert sorted(result.added_orderings) == [((b,), (b + 1,)) for b in range(2, 481, 4)]
