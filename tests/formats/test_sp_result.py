import json

from ffcli.formats.sp_result import write_sp_result
from ffcli.sp import Dag, decompose
from tests.sp.oracle import N, nest


def written(dag, binary=None):
    return json.loads(write_sp_result(decompose(dag), binary))


def test_a_result_has_its_tree_and_its_explanation():
    assert written(N) == {
        "method": "synchronize",
        "tree": {"series": [{"parallel": ["a", "b"]}, {"parallel": ["c", "d"]}]},
        "critical_path": {"graph": 2, "tree": 2},
        "work": {"graph": 4, "tree": 4},
        "witness": ["a", "b", "c", "d"],
        "added_orderings": [{"before": ["b"], "after": ["c"]}],
    }


def test_an_empty_graph_has_a_null_tree():
    assert written(Dag([]), "left")["tree"] is None


def test_binary_trees_nest_to_one_side_and_leaves_keep_their_type():
    dag = Dag([0, "0", '"\n'])
    assert written(dag, "left")["tree"] == {"parallel": [{"parallel": [0, "0"]}, '"\n']}
    assert written(dag, "right")["tree"] == {"parallel": [0, {"parallel": ["0", '"\n']}]}


def test_the_text_of_a_deep_tree_is_linear_in_its_size():
    dag = nest(2000)
    assert len(write_sp_result(decompose(dag))) < 25 * len(dag.nodes)
