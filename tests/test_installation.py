"""The program, installed outside the checkout. Its dependencies are borrowed from this environment."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "-q"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_has_its_models_and_its_page(tmp_path, way):
    if way == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+{ROOT.resolve().as_uri()}"
    subprocess.run([*PIP, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)

    def run(*arguments):
        # Without the site module, the path to the checkout that an editable install adds is not there.
        env = {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
        command = [sys.executable, "-S", tmp_path / "site" / "bin" / "ffcli", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout

    assert (
        json.loads(run("export-model-arch", "transformer", "--sp-decomposition"))["sp_decomposition"]["type"]
        == "series"
    )
    assert "</svg>" in run("export-svg", "split_test")  # there is no PATH, and so no system Graphviz
    assert "</html>" in run("export-html", "split_test")
