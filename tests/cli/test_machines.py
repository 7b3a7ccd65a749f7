"""The commands about machines."""

import pytest

from ffcli.cli import app
from ffcli.costs.devices import PRESETS
from ffcli.costs.machine import read_machine


@pytest.fixture(autouse=True)
def commands(monkeypatch):
    monkeypatch.setitem(app.COMMANDS, "Catalogues", {"list-machines": "machines", "calibrate": "machines"})


def test_every_preset_is_listed_as_a_machine_file_with_what_is_assumed_and_borrowed(cli):
    listed = {entry["name"]: entry for entry in cli("list-machines").json["machines"]}
    assert list(listed) == list(PRESETS)
    for entry in listed.values():
        assert entry["source"]
        assert read_machine(entry["machine"]).devices == 8
        assert set(entry["assumed"]) <= set(entry["machine"])
    assert (listed["h100"]["assumed"], listed["h100"]["borrowed"]) == ([], {})
    assert (listed["l40s"]["assumed"], listed["l40s"]["borrowed"]) == (["inter_node"], {"collectives": "a100"})


def test_the_table_marks_both(cli):
    rows = {line.split()[0]: line for line in cli("list-machines", "--format=table").out.splitlines() if line}
    assert "*" not in rows["h100"]
    assert rows["mi300x"].split()[-3:] == ["50*", "h100's", "a100's"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--seconds=0"], 2, "--seconds"),
        (["--seconds=nan"], 2, "--seconds"),
        (["--preset=h101"], 1, 'did you mean "h100"'),
        (["-o", "gpu.svg"], 1, "not SVG"),
    ],
)
def test_calibrate_refuses_a_wrong_option_before_it_measures(cli, arguments, code, words):
    result = cli("calibrate", *arguments)
    assert (result.code, result.out) == (code, "")
    assert words in result.err


def test_calibrate_says_how_to_get_pytorch(cli, monkeypatch):
    monkeypatch.setattr("ffcli.cli.machines.find_spec", lambda name: None)
    assert "ffcli[torch]" in cli("calibrate").err
