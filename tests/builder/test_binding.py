"""`--dim` and `--value`."""

import pytest

GRAPH = {
    "nodes": [
        {"name": "x", "op": "input", "attrs": {"shape": ["batch", 4]}},
        {"name": "gain", "op": "input", "attrs": {"shape": [1]}},
        {"name": "rows", "op": "input", "attrs": {"shape": ["count"], "dtype": "int64"}},
        {"name": "scaled", "op": "mul", "inputs": ["x", "gain"]},
        {"name": "y", "op": "take", "inputs": ["scaled", "rows"]},
    ]
}


def nodes(result):
    return {node["name"]: node for node in result.json["nodes"]}


def test_a_value_makes_an_input_a_constant_and_settles_its_sizes(cli):
    found = nodes(cli("infer-shapes", "-", "--value", "rows=[0, 2, 1]", "--value", "gain=0.5", stdin=GRAPH))
    assert (found["gain"]["op"], found["gain"]["attrs"]["value"]) == ("constant", [0.5])
    assert found["y"]["outputs"][0]["shape"] == [3, 4]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--value", "row=[1]"], 'unknown input "row"; did you mean "rows"?'),
        (["--value", "scaled=1"], 'unknown input "scaled"'),
        (["--value", "rows=[0.5]"], 'the value of input "rows"'),
        (["--value", "rows=null"], "found null"),
        (["--value", 'rows=["count"]'], "expected numbers"),
        (["--value", "gain=[1, 2]"], "it has shape [2], but the input is [1]"),
        (["--value", "rows=[1, 2]", "--dim", "count=3"], "does not fit: count is 3"),
    ],
)
def test_a_value_that_does_not_suit_its_input_is_refused(cli, flags, cause):
    result = cli("infer-shapes", "-", *flags, stdin=GRAPH)
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


def test_a_broken_constraint_names_the_node_that_needs_it(cli):
    graph = {
        "nodes": [
            {"name": "a", "op": "input", "attrs": {"shape": ["n"]}},
            {"name": "b", "op": "input", "attrs": {"shape": [8]}},
            {"name": "sum", "op": "add", "inputs": ["a", "b"]},
        ]
    }
    first, second, *_ = cli("infer-shapes", "-", "--dim", "n=5", stdin=graph).err.splitlines()
    assert first.endswith('n=5 breaks the constraint "n == 8 or n == 1"')
    assert second.startswith('  node "sum" (add): sizes 5 and 8')
    assert "constraints" not in cli("infer-shapes", "-", "--dim", "n=1", stdin=graph).json


def test_a_table_of_positions_limits_the_length_but_a_saved_graph_still_opens(cli):
    def graph(length):
        table = {"num_embeddings": 64, "embedding_dim": 4}
        positions = {"name": "positions", "op": "arange", "attrs": {"end": length}}
        return {"nodes": [positions, {"name": "wpe", "op": "embedding", "inputs": ["positions"], "attrs": table}]}

    assert cli("infer-shapes", "-", stdin=graph("seq")).json["constraints"] == ["64 >= seq"]
    error = cli("infer-shapes", "-", "--dim", "seq=65", stdin=graph("seq")).err
    assert 'node "wpe" (embedding): positions up to 65 are looked up in a table of 64' in error
    assert cli("infer-shapes", "-", stdin=graph(65)).code == 0
