import json
import os
import subprocess
import sys

import pytest

import ffcli
from ffcli.run import pytorch
from tests.run.pytorch.plans import model, plan


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture(scope="module")
def document():
    return ffcli.to_json(plan("dlrm", devices=2, data=2))


def test_without_torch_the_command_says_how_to_install_it(cli, monkeypatch, document):
    monkeypatch.setattr(pytorch, "find_spec", lambda name: None)
    result = cli("verify", "-", "--backend", "torch", stdin=document)
    assert result.code == 3 and "ffcli[torch]: `pip install '.[torch]'`" in result.err


def test_the_table_has_what_ran_beside_what_was_priced(cli, torch, document):
    result = cli("verify", "-", "--backend", "torch", "--format", "table", stdin=document)
    assert (result.code, result.err) == (0, "")
    (row,) = (line.split() for line in result.out.splitlines() if "all_reduce" in line)
    assert row[0] == "data" and row[2] == row[3] and row[4] == row[5] and row[-1] == "ok"


def test_a_plan_with_an_operator_changed_fails_against_its_model(cli, tmp_path, document):
    (original := tmp_path / "model.json").write_text(ffcli.to_json(model("dlrm")))
    result = cli("verify", "-", "--backend", "torch", "--against", original, stdin=document.replace("relu", "tanh"))
    assert result.code == 1 and "differs from the reference" in result.err


def test_under_torchrun_the_first_process_alone_reports(torch, tmp_path, document):
    (path := tmp_path / "plan.json").write_text(document)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "ffcli", "verify", str(path), "--backend", "torch"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["ok"], found["processes"], found["collectives_agree"]) == (True, 2, True)
