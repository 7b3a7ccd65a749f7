"""The commands `extract` and `diff`."""

import json


def test_a_part_goes_down_a_pipe(cli):
    part = cli("extract", "gpt2", "--scope", "h.0", "--scope", "h.1")
    assert cli("summary", "-", stdin=part.out).json["parameters"] == 2 * 7_087_872
    assert cli("extract", "gpt2").code == 2


def test_diff_goes_from_the_first_model_to_the_second_and_exits_1_if_they_differ(cli):
    shorter = cli("export-json", "gpt2", "--set", "n_layer=11").out
    result = cli("diff", "gpt2", "-", stdin=shorter)
    found = json.loads(result.out)
    assert (result.code, result.err, found["added"], found["changed"]) == (1, "", [], ["ln_f"])
    assert all(name.startswith("h.11.") for name in found["removed"])
    assert cli("diff", "-", "gpt2", "--set", "n_layer=11", stdin=shorter).json["removed"] == []
