"""Folded pictures of large models: against Graphviz on the flat graph, and against the page of a small one."""

from __future__ import annotations

import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measure import FFCLI, Row, ffcli

#: Llama has 33 nodes in each layer.
TEN_THOUSAND, HUNDRED_THOUSAND = (("llama", "--set", f"num_hidden_layers={layers}") for layers in (303, 3031))
SIZES = ("--dim", "batch=1", "--dim", "seq=128")

#: `dot` is stopped after this much CPU time, so that the ratio may be more than is reported.
FLAT_SECONDS = 25


def flat_layout(folder: Path, dot: str) -> float:
    """The CPU time of `dot` on one node for each of the graph's, up to the limit."""
    import resource

    source = folder / "flat.dot"
    subprocess.run([*FFCLI, "export-model-arch", *TEN_THOUSAND, *SIZES, "--dot", "-o", source], check=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    limit = lambda: resource.setrlimit(resource.RLIMIT_CPU, (FLAT_SECONDS, FLAT_SECONDS))  # noqa: E731
    done = subprocess.run([dot, "-Tsvg", source], stdout=subprocess.DEVNULL, preexec_fn=limit)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    if done.returncode and seconds < FLAT_SECONDS - 1:
        raise RuntimeError(f"dot failed with status {done.returncode}")
    return seconds


def seconds_until_usable(chromium: str, page_file: Path) -> float:
    """From opening the file until the graph is drawn and a search has selected a node: the best of five."""
    from playwright.sync_api import sync_playwright

    times = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        for _ in range(5):
            page = browser.new_page()
            start = time.perf_counter()
            page.goto(page_file.as_uri())
            page.fill("#search", "layers.17.mlp.up_proj")
            page.keyboard.press("Enter")
            page.locator(".selected").wait_for()
            times.append(time.perf_counter() - start)
            page.close()
    return min(times)


def with_long_skips(folder: Path, size: int, *, mirrored: bool) -> Path:
    """A chain of random operators, in scopes of ten.

    A third of its nodes add any earlier result; or, if `mirrored`, the second half adds the first's, as a U-Net does.
    """
    chance = random.Random(0)
    nodes: list[dict[str, object]] = [{"name": "n0", "op": "input", "attrs": {"shape": ["batch", 64]}}]
    for i in range(1, size):
        op, inputs = chance.choice(["relu", "tanh", "exp", "sigmoid"]), [f"n{i - 1}"]
        if mirrored and i > size // 2 + 1:
            op, inputs = "add", [*inputs, f"n{size - 1 - i}"]
        elif not mirrored and i > 2 and chance.random() < 1 / 3:
            op, inputs = "add", [*inputs, f"n{chance.randrange(i - 1)}"]
        nodes.append({"name": f"n{i}", "op": op, "inputs": inputs, "scope": [f"block{i // 10}"]})
    path = folder / f"skips_{size}.json"
    path.write_text(json.dumps({"nodes": nodes}))
    return path


def rows(folder: Path) -> Iterator[Row]:
    for wiring in ("random", "mirrored"):
        mirrored = wiring == "mirrored"
        few, many = (ffcli("export-svg", with_long_skips(folder, size, mirrored=mirrored)) for size in (300, 3000))
        what = f"`export-svg`, 3,000 / 300 nodes with long skip edges ({wiring}): time"
        yield Row(what, many.seconds, few.seconds, "s", at_most=13)
    small, large = ffcli("export-svg", *TEN_THOUSAND), ffcli("export-svg", *HUNDRED_THOUSAND, repeats=1)
    what = "`export-svg`, 100,000 / 10,000 nodes"
    yield Row(f"{what}: time", large.seconds, small.seconds, "s", at_most=13)
    yield Row(f"{what}: memory", large.peak_bytes / 1e6, small.peak_bytes / 1e6, "MB", at_most=13)
    if dot := shutil.which("dot"):
        what = f"10,000 nodes, `dot` on the flat graph (stopped at {FLAT_SECONDS} s) / `export-svg`: time"
        yield Row(what, flat_layout(folder, dot), small.seconds, "s", at_least=10)
    else:
        print("skipped the flat layout: there is no dot on the PATH", file=sys.stderr)
    if (chromium := shutil.which("chromium")) and find_spec("playwright"):
        pages = {folder / "large.html": HUNDRED_THOUSAND, folder / "llama.html": ("llama",)}
        for path, model in pages.items():
            subprocess.run([*FFCLI, "export-html", *model, "-o", path], check=True)
        slow, quick = (seconds_until_usable(chromium, path) for path in pages)
        yield Row("the page, 100,000 nodes / llama: time to open and search", slow, quick, "s", at_most=10)
    else:
        print("skipped the page: it needs chromium and playwright", file=sys.stderr)
