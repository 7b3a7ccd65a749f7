"""How `summary` and the table of `infer-shapes` scale with a model's depth."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Row, ffcli


def rows(folder: Path) -> Iterator[Row]:
    for command in ("summary", "infer-shapes"):
        arguments = (command, "llama", "--format", "table", "--no-fold", "--set")
        large, small = (ffcli(*arguments, f"num_hidden_layers={layers}") for layers in (1000, 100))
        what = f"`{command}` of llama as a table, 1,000 / 100 layers"
        yield Row(f"{what}: time", large.seconds, small.seconds, "s", at_most=13)
        yield Row(f"{what}: memory", large.peak_bytes / 1e6, small.peak_bytes / 1e6, "MB", at_most=13)
