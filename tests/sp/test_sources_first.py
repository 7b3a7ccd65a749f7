import json

import pytest
from hypothesis import given

from ffcli.errors import Error
from ffcli.sp import BinaryParallel, BinarySeries, Dag, Parallel, Series, decompose, to_nary
from tests.sp.oracle import N_EDGES, N, dags, has_n, orderings, paths

BRANCHES = Dag(["x", "w", "copy", "left", "right"], [("w", "copy"), ("x", "left"), ("x", "right"), ("copy", "right")])


def test_sources_go_first_and_keep_the_order_among_themselves():
    result = decompose(BRANCHES, sources=["x", "w", "copy"])
    assert (result.method, result.witness) == ("sources-first", None)
    assert result.tree == Series(Parallel("x", Series("w", "copy")), Parallel("left", "right"))
    assert result.added_orderings == ((("copy",), ("left",)),)


def test_the_default_prefers_exact_and_skips_sources_first_when_none_are_named():
    assert decompose(Dag("xwy", [("x", "y")]), sources="xw").method == "exact"
    assert decompose(N).method == "synchronize"


@given(dags(8))
def test_asking_for_it_puts_the_nodes_with_no_predecessor_first(dag):
    roots = set(dag.nodes) - {v for _, v in dag.edges}
    order = paths(dag) | {(u, v) for u in roots for v in dag.nodes if v not in roots}
    if has_n(order):
        with pytest.raises(Error, match="witness"):
            decompose(dag, "sources-first")
    else:
        assert orderings(decompose(dag, "sources-first").tree) == order


def test_where_it_does_not_apply_the_witness_is_one_that_it_could_not_mend():
    dag = Dag("xywabcd", [*N_EDGES, ("x", "y"), ("x", "a"), ("w", "a"), ("x", "b")])
    with pytest.raises(Error, match=r'sources put first; witness: \["a", "b", "c", "d"\]'):
        decompose(dag, "sources-first")
    assert decompose(dag, sources="xw").method == "synchronize"


@pytest.mark.parametrize(("name", "cause"), [("copy", '"copy" needs "w"'), ("z", 'no node "z"')])
def test_sources_must_be_nodes_that_need_only_sources(name, cause):
    with pytest.raises(Error, match=cause):
        decompose(BRANCHES, sources=[name])


def recorded_tree(value):
    if isinstance(value, int):
        return value
    if "type" not in value:
        ((kind, children),) = value.items()
        return {"series": Series, "parallel": Parallel}[kind](*map(recorded_tree, children))
    if value["type"] == "leaf":
        return value["value"]
    pair = {"series": BinarySeries, "parallel": BinaryParallel}[value["type"]]
    return pair(recorded_tree(value["left_child"]), recorded_tree(value["right_child"]))


def recorded_graph(v1):
    raw = v1["raw_graph"]
    dag = Dag(raw["graph"]["nodes"], [(edge["srcNode"], edge["dstNode"]) for edge in raw["graph"]["edges"]])
    kind = {node: label["op_attrs"]["type"] for node, label in raw["node_labels"]}
    sources = set()
    for node, before in zip(dag.order, dag.digraph.pred, strict=True):
        is_parallel = kind[node].endswith("_distributed")
        if not before or (is_parallel and dag.order[before[0]] in sources):
            sources.add(node)
    return dag, sources


def test_flexflows_recorded_trees_follow_from_their_graphs(reference_data):
    cases = []
    for path in (reference_data / "flexflow").glob("*.sp.json"):
        export = json.loads(path.read_text())
        cases.append((export["computation_graph"], export["sp_decomposition"]))
    for path in (reference_data / "flexflow").glob("pcg_*.tree.json"):
        graph = path.with_name(path.name.replace(".tree", ""))
        cases.append((json.loads(graph.read_text()), json.loads(path.read_text())))
    assert len(cases) >= 10
    for v1, tree in cases:
        dag, sources = recorded_graph(v1)
        assert decompose(dag, sources=sources).tree == to_nary(recorded_tree(tree))
