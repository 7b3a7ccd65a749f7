"""The commands `extract` and `diff`, and the width of tables."""

import json

import pytest


def test_a_part_goes_down_a_pipe(cli):
    part = cli("extract", "gpt2", "--scope", "h.0", "--scope", "h.1")
    assert cli("summary", "-", stdin=part.out).json["parameters"] == 2 * 7_087_872
    assert cli("extract", "gpt2").code == 2


def test_diff_goes_from_the_first_model_to_the_second_and_exits_1_if_they_differ(cli):
    shorter = cli("export-json", "llama", "--set", "num_hidden_layers=31").out
    result = cli("diff", "llama", "-", stdin=shorter)
    found = json.loads(result.out)
    assert (result.code, result.err, found["added"], found["changed"]) == (1, "", [], ["norm"])
    assert all(name.startswith("layers.31.") for name in found["removed"])
    assert cli("diff", "-", "llama", "--set", "num_hidden_layers=31", stdin=shorter).json["removed"] == []


@pytest.mark.parametrize("command", ["infer-shapes", "summary", "sp-decompose"])
def test_a_table_fits_a_narrow_window(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "60")
    table = cli(command, "llama", "--set", "num_hidden_layers=1", "--format", "table").out
    assert max(map(len, table.splitlines())) <= 60
    assert "input_layernorm" in table
