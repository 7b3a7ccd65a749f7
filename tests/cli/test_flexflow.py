"""`export-model-arch`."""

import json

import pytest

from ffcli import GraphBuilder, to_json


def n_shaped():
    b = GraphBuilder()
    x = b.input([2])
    first, second = b.exp(x), b.sin(x)
    b.relu(first), b.add(first, second)
    return to_json(b.build())


def test_the_graph_is_indented_by_two_with_sorted_keys(cli):
    result = cli("export-model-arch", "split_test")
    assert (result.out, result.err) == (json.dumps(result.json, indent=2, sort_keys=True) + "\n", "")


def test_the_tree_is_right_associative_and_on_one_line(cli):
    result = cli("export-model-arch", "single_operator", "--sp-decomposition")
    x, weight, bias, layer = ({"type": "leaf", "value": number} for number in range(4))

    def join(kind, left, right):
        return {"type": kind, "left_child": left, "right_child": right}

    tree = json.loads(result.out.splitlines()[-2].partition(": ")[2])
    assert tree == join("series", join("parallel", x, join("parallel", weight, bias)), layer)
    assert result.json["computation_graph"] == cli("export-model-arch", "single_operator").json


def test_an_export_with_a_tree_too_deep_for_pythons_parser_reads_back(cli):
    b = GraphBuilder()
    x = b.input([2])
    for _ in range(1100):
        x = b.relu(x)
    export = cli("export-model-arch", "-", "--sp-decomposition", stdin=to_json(b.build()))
    assert cli("export-json", "-", stdin=export.data).out == to_json(b.build())


def test_synchronizing_is_reported_in_one_line(cli):
    result = cli("export-model-arch", "-", "--sp-decomposition", stdin=n_shaped())
    assert result.json["sp_decomposition"]["type"] == "series"
    assert result.err.count("\n") == 1 and "synchronized" in result.err


def test_unbound_symbols_are_named_and_the_output_is_left_alone(cli, tmp_path):
    (path := tmp_path / "old.json").write_text("old")
    result = cli("export-model-arch", "gpt2", "--set", "n_layer=1", "--sp-decomposition", "-o", path)
    assert (result.code, path.read_text()) == (1, "old")
    assert "batch, seq" in result.err and "sp-decompose" in result.err


@pytest.mark.parametrize(
    ("flags", "has_fake"), [(["--preprocessed-dot", "--dot"], False), (["--preprocessed-dot"], True)]
)
def test_dot_wins_over_preprocessed_dot_which_wins_over_json(cli, flags, has_fake):
    out = cli("export-model-arch", "split_test", "--sp-decomposition", *flags).out
    assert (out.startswith("digraph"), "FAKE" in out) == (True, has_fake)


def test_an_empty_graph_has_a_null_tree(cli):
    assert cli("export-model-arch", "-", "--sp-decomposition", stdin={"nodes": []}).json["sp_decomposition"] is None


def test_an_unknown_flag_is_a_wrong_command_line(cli):
    assert cli("export-model-arch", "bert", "--sp").code == 2
