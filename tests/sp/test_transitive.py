import networkx as nx
import pytest
from hypothesis import given

from ffcli.errors import Error
from ffcli.sp import Dag, transitive, transitive_closure, transitive_reduction
from tests.sp.oracle import dags, nest, paths


@given(dags(40))
def test_reduction_and_closure_agree_with_networkx(dag):
    reduction = transitive_reduction(dag)
    assert set(reduction.edges) == set(nx.transitive_reduction(nx.DiGraph(dag.edges)).edges)
    assert set(transitive_closure(dag).edges) == paths(dag)
    assert (reduction.nodes, reduction.costs) == (dag.nodes, dag.costs)


def test_more_shortcuts_than_one_sweep_takes_are_all_removed():
    assert len(transitive_reduction(nest(4500)).edges) == 4 * 4500


def test_a_closure_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(transitive, "MAX_CLOSURE_EDGES", 5)
    with pytest.raises(Error, match="more than 5 edges"):
        transitive_closure(Dag(range(4), [(0, 1), (1, 2), (2, 3)]))
