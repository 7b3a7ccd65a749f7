"""How long the largest built-in takes to build and count."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import MINIMAL_TYPER, Row, ffcli, process


def rows(folder: Path) -> Iterator[Row]:
    minimal = process(*MINIMAL_TYPER, repeats=5)
    config = folder / "deepseek_v3.json"
    config.write_text('{"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}}')
    for what, arguments in (
        ("as a table", ("deepseek_v3", "--format", "table")),
        ("from an FP8 config.json", (config,)),
    ):
        ours = ffcli("summary", *arguments, repeats=5)
        yield Row(
            f"`summary` of DeepSeek V3 {what} / a minimal Typer command", ours.seconds, minimal.seconds, "s", at_most=8
        )
