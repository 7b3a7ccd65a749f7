"""Programs and files of every release keep working. Nothing in this folder is ever edited, only added to."""

import json
from pathlib import Path

import pytest

from tests.promises.surface import PROMISED, surface

V1 = Path(__file__).parent / "version_1"


def test_nothing_that_was_public_has_gone_or_moved():
    assert sorted(set(PROMISED.read_text().splitlines()) - set(surface())) == []


def contains(new, old):
    """Whether `new` has all that `old` has. It may have more keys."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(contains, new, old))
    return new == old


@pytest.mark.parametrize("name", ["graph.json", "imported.json", "plan.json"])
def test_a_saved_graph_opens_whole(cli, name):
    saved = json.loads((V1 / name).read_text()) | {"version": 1}
    assert contains(cli("export-json", V1 / name).json | {"version": 1}, saved)


def test_a_saved_plan_is_priced_and_verified(cli):
    saved, priced = json.loads((V1 / "plan.json").read_text())["plan"], cli("cost", V1 / "plan.json").json["plan"]
    assert contains(priced, {key: saved[key] for key in ("machine", "workload", "choices", "stages")})
    assert priced.keys() >= saved.keys()
    assert cli("verify", V1 / "plan.json").code == 0


def test_a_saved_machine_opens_whole(cli):
    saved = json.loads((V1 / "machine.json").read_text())
    del saved["version"]
    assert contains(cli("cost", V1 / "plan.json", "--machine", V1 / "machine.json").json["plan"]["machine"], saved)


def test_saved_rules_are_all_read(cli):
    listed = {rule["name"] for rule in cli("list-rules", "--rules", V1 / "rules.json").json["rules"]}
    assert listed >= {rule["name"] for rule in json.loads((V1 / "rules.json").read_text())["rules"]}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("graph.json", ["infer-shapes"]),
        ("plan.json", ["cost"]),
        ("machine.json", ["parallelize", "split_test", "--machine"]),
        ("rules.json", ["list-rules", "--rules"]),
    ],
)
def test_a_file_from_a_newer_release_says_so(cli, tmp_path, name, command):
    (path := tmp_path / name).write_text(json.dumps(json.loads((V1 / name).read_text()) | {"version": 99, "new": 1}))
    result = cli(*command, path)
    assert result.code == 1
    assert "version 99" in result.err
    assert "upgrade ffcli" in result.err
