from pathlib import Path

import pytest

RULES = Path(__file__).parents[2] / "examples" / "rules.json"
MODEL = {
    "nodes": [
        {"name": "x", "op": "input", "attrs": {"shape": ["batch", 6]}},
        {"name": "fc", "op": "linear", "inputs": ["x"], "attrs": {"out_features": 4}},
        {"name": "a", "op": "relu", "inputs": ["fc"]},
        {"name": "b", "op": "relu", "inputs": ["a"]},
        {"name": "same", "op": "identity", "inputs": ["b"]},
        {"name": "y", "op": "softmax", "inputs": ["same"]},
    ]
}


def ops(result):
    return [node["op"] for node in result.json["nodes"] if node["op"] not in ("input", "weight")]


def test_simplify_prints_a_graph_with_no_plan(cli):
    result = cli("simplify", "-", stdin=MODEL | {"plan": {"step_seconds": 1}})
    assert ops(result) == ["linear", "relu", "relu", "softmax"]
    assert "plan" not in result.json


def test_operators_may_be_listed_with_commas(cli):
    assert ops(cli("decompose-ops", "-", "--keep", "Linear, softmax", stdin=MODEL)) == ops(
        cli("export-json", "-", stdin=MODEL)
    )


def test_a_rules_file_is_applied_whole_unless_rules_are_named(cli):
    assert ops(cli("substitute", "-", "--rules", RULES, stdin=MODEL)).count("relu") == 1
    assert ops(cli("substitute", "-", "--rules", RULES, "--rule", "user,algebraic", stdin=MODEL)).count("relu") < 2
    assert (
        cli("list-rules", "--rules", RULES)
        .json["rules"]
        .count({"name": "relu-twice", "groups": ["user"], "about": "A second relu changes nothing."})
    )


def test_a_rule_that_applies_nowhere_leaves_the_graph_and_says_why(cli):
    result = cli("substitute", "-", "--rule", "replicate-linear-combine", "--degree", 3, stdin=MODEL)
    assert result.json == cli("export-json", "-", stdin=MODEL).json
    assert 'applied nowhere; at "fc"' in result.err
    assert "3 equal slices" in result.err


def test_a_dry_run_lists_the_matches(cli):
    found = cli("substitute", "-", "--rule", "fuse-activation", "--dry-run", stdin=MODEL).json
    assert found == {"matches": [{"rule": "fuse-activation", "node": "a", "nodes": ["a", "fc"]}]}


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "--rule"),
        (["--rule", "fuse-activaton"], 1, 'did you mean "fuse-activation"'),
        (["--rule", "partition-lienar-combine"], 1, 'did you mean "linear"'),
        (["--rule", "fuse-activation", "--at", "fcc"], 1, 'did you mean "fc"'),
        (["--rule", "fuse-activation", "--at", "y"], 1, "part of no match"),
        (["--rule", "fuse-activation", "--degree", 2], 2, "parallelizing"),
        (["--rule", "parallelize", "--degree", 0], 1, "from 2 to"),
        (["--rule", "parallelize", "--mesh-axis", "data"], 1, "no mesh"),
        (["--rules", "missing.json"], 1, "missing.json: cannot read"),
    ],
)
def test_a_wrong_request_is_refused(cli, arguments, code, words):
    result = cli("substitute", "-", *arguments, stdin=MODEL)
    assert (result.code, result.out) == (code, "")
    assert words in result.err
