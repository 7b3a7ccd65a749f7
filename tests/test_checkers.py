"""The reference data's own checkers, which call the installed program."""

import importlib.util
import os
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
    "check_faults.py faults/answers.cases.json",
    "check_faults.py faults/plans.cases.json",
    "check_configs.py cases/configs.json --built-in",
    "check_steps.py measured/b200_dense.json --time 5 9 --memory 1.5 3",
    "check_steps.py measured/b200_context_expert.json --time 8 13 --memory 3 6",
    "check_steps.py measured/nvidia_dense.json --time 6 12",
    "check_steps.py measured/nvidia_experts.json --time 15 35",
    "check_steps.py measured/pytorch_memory.json --memory 3 6",
    "check_steps.py measured/pytorch_times.json --time 15 30",
]
NEEDING_TRANSFORMERS = ["check_torch.py cases/modules.py", "check_configs.py cases/configs.json"]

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
@pytest.mark.parametrize("check", CHECKS + NEEDING_TRANSFORMERS)
def test_the_checker_holds(reference_data, check):
    if check in NEEDING_TRANSFORMERS and not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    script, *words = check.split()
    arguments = [path for word in words for path in (sorted(reference_data.glob(word)) if "*" in word else [word])]
    command = [sys.executable, "-B", "-c", PRELOADED, reference_data / "tools" / script, *arguments]
    # One case limits the size of files, and Python would then cache its bytecode cut short.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=reference_data, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
