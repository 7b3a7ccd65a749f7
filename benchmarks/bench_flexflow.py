"""How quickly `export-model-arch` starts and scales, and what decomposing adds to reading an ONNX model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import MINIMAL_TYPER, Row, ffcli, process, reference_data

HEADLINE = ("export-model-arch", "transformer", "--sp-decomposition")


def layers(count: int) -> tuple[str, ...]:
    return (*HEADLINE, "--set", f"num_encoder_layers={count}", "--set", f"num_decoder_layers={count}")


def rows(folder: Path) -> Iterator[Row]:
    what = f"`{' '.join(HEADLINE)}`"
    default, yardstick = ffcli(*HEADLINE, repeats=7), process(*MINIMAL_TYPER, repeats=7)
    yield Row(f"{what} / a minimal Typer command", default.seconds, yardstick.seconds, "s", at_most=2)
    deep = ffcli(*layers(48), repeats=5)
    yield Row(f"{what}, 48 + 48 / 6 + 6 layers", deep.seconds, default.seconds, "s", at_most=3)
    deeper = ffcli(*layers(480))
    yield Row(f"{what}, 480 + 480 / 48 + 48 layers: time", deeper.seconds, deep.seconds, "s", at_most=13)

    if (data := reference_data()) is not None:
        largest = max(sorted((data / "onnx" / "models").glob("*.onnx")), key=lambda path: path.stat().st_size)
        decomposed, read = ffcli("sp-decompose", largest), ffcli("infer-shapes", largest)
        what = f"`sp-decompose` / `infer-shapes` on {largest.name}, the largest ONNX model"
        yield Row(what, decomposed.seconds, read.seconds, "s", at_most=3)
