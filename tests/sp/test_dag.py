import re
from math import inf, nan

import pytest

from ffcli.errors import Error
from ffcli.sp import Dag


def test_a_dag_is_an_immutable_value_whichever_way_its_edges_are_listed():
    dag = Dag("cab", [("a", "c"), ("a", "b"), ("a", "c")], {"b": 2})
    assert {dag} == {Dag("cab", [("a", "b"), ("a", "c")], {"a": 1, "b": 2})}
    assert dag != Dag("cab", [("a", "b")], {"b": 2})
    assert (dag.order, dag.edges, dag.costs) == (("a", "c", "b"), (("a", "c"), ("a", "b")), (1, 1, 2))
    with pytest.raises(AttributeError):
        dag.nodes = ()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("xabc", [("a", "b"), ("b", "c"), ("c", "a"), ("c", "x")]), 'cycle: "c" -> "a" -> "b" -> "c"'),
        (("a", [("a", "a")]), 'cycle: "a" -> "a"'),
        ((range(5000), [(i, (i + 1) % 5000) for i in range(5000)]), "5 -> (4990 more) -> 4996"),
        (("a", [("a", "b")]), 'edge "a" -> "b": there is no node "b"'),
        (([1, 2], [(1, "2")]), 'there is no node "2"; did you mean 2?'),
        (("aa",), 'node "a" is listed twice'),
        (([True],), "a string or an integer, found true"),
        (("a", [], {"b": 1}), 'costs: there is no node "b"'),
        (("a", [], {"a": -1}), 'node "a": the cost must be zero or more, not negative, found -1'),
        (("a", [], {"a": nan}), "must be finite"),
        (("a", [], {"a": inf}), "must be finite"),
        (("a", [], {"a": True}), "must be a number, found true"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(arguments, message):
    with pytest.raises(Error, match=re.escape(message)):
        Dag(*arguments)
