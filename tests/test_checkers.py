"""The reference data's own checkers, which call the installed program."""

import subprocess
import sys

import pytest

CHECKS = [
    "check_cases.py cases/shapes.json cases/summary.json cases/decompose.json",
    "check_cases.py cases/parallel.json flexflow/parallel_cases.json",
    "check_flexflow.py models",
    "check_flexflow.py pcg",
    "check_onnx.py onnx/models onnx/small",
    "check_sp.py random",
    "check_sp.py dags/*.json",
    "check_sp.py onnx/models/*.onnx",
    "check_costs.py measured/megatron.json 3.6 8.8",
    "check_costs.py measured/fsdp.json 8 15",
]

# A checker forks for each call, so what is imported ahead of it is imported once.
PRELOADED = """
import os, runpy, sys
from ffcli.cli.app import make_app
from ffcli.builder.builtin import built_in_models
make_app(), built_in_models()
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_the_checker_holds(reference_data, check):
    script, *words = check.split()
    arguments = [path for word in words for path in (sorted(reference_data.glob(word)) if "*" in word else [word])]
    command = [sys.executable, "-B", "-c", PRELOADED, reference_data / "tools" / script, *arguments]
    done = subprocess.run(command, cwd=reference_data, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
