"""Every command and every Python example in the README and the manual runs, and every link leads somewhere."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def steps(page):
    """Each command of a page, and whether it is shown to fail."""
    for language, block in re.findall(r"(?ms)^```(console|python)\n(.*?)^```", page.read_text("utf-8")):
        if language == "python":
            yield [sys.executable, "-c", block], False
            continue
        for command, shown in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?!\$ ).*)?", block):
            yield ["bash", "-c", command], shown.startswith("error:")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.name)
def test_what_a_page_shows_runs(page, tmp_path):
    if page.name == "pytorch.md" and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, fails in steps(page):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, stdin=subprocess.DEVNULL)
        assert (done.returncode != 0) == fails, (command[-1], done.stderr.decode())
        assert b"Traceback" not in done.stderr, command[-1]
        assert fails or b"error:" not in done.stderr, (command[-1], done.stderr.decode())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", reference.PAGES)
def test_a_reference_page_is_what_the_code_gives(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == reference.PAGES[name](), "run python docs/reference.py"
