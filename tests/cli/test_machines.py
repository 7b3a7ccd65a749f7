"""The commands about machines."""

import json

import pytest

from ffcli.costs.devices import PRESETS
from ffcli.costs.machine import read_machine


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


#: 1.1 billion parameters in four layers, so that a search is quick. Their state is 17 GB.
WIDE = ["llama", "--set=num_hidden_layers=4", "--set=vocab_size=32000", "--dim=batch=8", "--dim=seq=4k"]
MLP = {
    "nodes": [
        {"name": "x", "op": "input", "attrs": {"shape": [8, 16]}},
        {"name": "y", "op": "linear", "inputs": ["x"], "attrs": {"out_features": 16}},
    ]
}


def test_a_row_is_the_plan_on_the_fewest_devices_with_its_days_and_cost(cli):
    (row,) = cli("compare-machines", *WIDE, "--machine=L4", "--tokens=2B", "--price=l4=$0.5").json["rows"]
    plan = cli("parallelize", *WIDE, f"--machine=l4:{row['devices']}").json["plan"]
    for key in ("fits", "choices", "step_seconds", "peak_bytes"):
        assert row[key] == plan[key]
    assert (row["machine"], row["devices"]) == ("l4", 2)
    assert not cli("parallelize", *WIDE, "--machine=l4:1", "--ignore-memory").json["plan"]["fits"]
    seconds = 2e9 / (8 * 4096) * plan["step_seconds"]
    assert (row["days"], row["cost"]) == pytest.approx((seconds / 86400, seconds / 3600 * 2 * 0.5))


def test_machines_that_do_not_fit_are_rows_too_with_no_days(cli, tmp_path):
    (tiny := tmp_path / "tiny.json").write_text(json.dumps({"preset": "l4:2", "name": "[tiny]", "memory_bytes": 99}))
    arguments = ["compare-machines", "-", "--machine", tiny, "--machine=2xH100", "--samples=1M", f"--price={tiny}=3"]
    small, large = cli(*arguments, stdin=MLP).json["rows"]
    assert (small["machine"], small["fits"], small["days"], small["cost_per_hour"]) == ("[tiny]", False, None, 6)
    assert (large["machine"], large["fits"], large["cost"]) == ("h100", True, None)
    assert large["days"] == pytest.approx(1e6 / 8 * large["step_seconds"] / 86400)
    (line,) = (
        line
        for line in cli(*arguments, "--format=table", stdin=MLP).out.splitlines()
        if "[tiny] " in line and ":" not in line
    )
    assert line.endswith("does not fit")


def test_a_preset_on_which_no_count_fits_has_no_count(cli):
    arguments = ["compare-machines", "-", "--machine=l4", "--headroom=1TB"]
    (row,) = cli(*arguments, stdin=MLP).json["rows"]
    assert (row["devices"], row["fits"], row["step_seconds"]) == (None, False, None)
    assert row["obstacle"] in cli(*arguments, "--format=table", stdin=MLP).out


@pytest.mark.parametrize("text", ["1500000", "1,500,000", "1_500_000", "1.5e6", "1.5M", "1500k", "0.0015 B"])
def test_an_amount_is_read_as_people_write_it(cli, text):
    assert cli("compare-machines", "-", "--machine=l4:1", "--samples", text, stdin=MLP).json["samples"] == 1.5e6


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--tokens=1B"], 1, "--samples"),
        (["--tokens=many"], 2, "300B"),
        (["--tokens=1,5B"], 2, "300B"),
        (["--tokens=1e999"], 2, "300B"),
        (["--tokens=1", "--samples=1"], 2, "not both"),
        (["--price=2.5"], 2, "NAME=VALUE"),
        (["--price=l4=-1"], 2, "h100=2.5"),
        (["--price=h100=1"], 1, 'unknown machine "h100"'),
        (["--machine=h101"], 1, 'did you mean "h100"'),
        (["--pin=dp=3"], 1, "batch of 8"),
    ],
)
def test_a_wrong_comparison_is_refused(cli, arguments, code, words):
    result = cli("compare-machines", "-", "--machine=l4", *arguments, stdin=MLP)
    assert (result.code, result.out) == (code, "")
    assert words in result.err


def test_when_nothing_fits_the_error_names_what_would(cli):
    result = cli("parallelize", *WIDE, "--machine=l4:1")
    assert (result.code, result.out) == (1, "")
    assert "2 devices" in result.err
    assert "--lora 16" in result.err
