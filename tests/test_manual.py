"""Every command and Python example in the README and the manual runs and prints what is shown, and every link leads
somewhere. In shown output, `...` stands for any text, and only the words count, not the spaces between them.
"""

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


#: The pages whose examples need the extras `torch` and `transformers`.
NEEDING_TORCH = {"machines.md", "pytorch.md", "reading-pytorch.md", "walk-train.md"}


def steps(page):
    """Each command of a page, and the output that is shown for it. A Python example's is in a `text` block after it."""
    blocks = re.findall(r"(?ms)^```(console|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page.read_text("utf-8"))
    for language, block, printed in blocks:
        if language == "python":
            yield [sys.executable, "-c", block], printed
            continue
        for command, shown in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block):
            yield ["bash", "-c", command], shown


def shows(shown, output):
    """Whether the output is what the manual shows of it."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    return re.fullmatch(".*?".join(parts), " ".join(output.split())) is not None


def test_dots_stand_for_any_text_and_nothing_else_does():
    assert shows("a  b\n...\nd", "a b c\nd\n")
    assert not shows("a b", "a b c")
    assert not shows("a ... c", "c a")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.name)
def test_a_pages_examples_print_what_it_shows(page, tmp_path):
    if page.name in NEEDING_TORCH and not importlib.util.find_spec("transformers"):
        pytest.skip("torch and transformers are not installed")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in steps(page):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, stdin=subprocess.DEVNULL)
        out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        is_shown_to_fail = re.search(r"(?m)^error:", shown) is not None
        if command[-1].startswith(("ffcli diff", "ffcli verify")) and shown:  # a difference is a result, with exit 1
            assert done.returncode in (0, 1, 3), (command[-1], err)
        else:
            assert (done.returncode != 0) == is_shown_to_fail, (command[-1], err)
        assert "Traceback" not in err, (command[-1], err)
        assert is_shown_to_fail or "error:" not in err, (command[-1], err)
        if shown.strip():
            assert any(shows(shown, output) for output in (out, err + out, out + err)), f"{command[-1]}\n{err}{out}"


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
