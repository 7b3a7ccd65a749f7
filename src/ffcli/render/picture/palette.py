"""The colours of pictures. All fills are light enough for black text."""

from __future__ import annotations

from typing import NamedTuple


class Swatch(NamedTuple):
    """A colour, and its words in the legend."""

    fill: str
    meaning: str


#: Paul Tol's "light" scheme for colour-blind readers, with white added and its cyan made paler.
FAMILIES = {
    "source": Swatch("#ffffff", "input, weight, constant"),
    "matrix": Swatch("#77aadd", "linear, conv, embedding"),
    "attention": Swatch("#ee8866", "attention"),
    "norm": Swatch("#eedd88", "norm, softmax"),
    "elementwise": Swatch("#bbe6ff", "elementwise"),
    "reduction": Swatch("#44bb99", "reduction, pooling"),
    "movement": Swatch("#dddddd", "data movement"),
    "parallel": Swatch("#ffaabb", "redistribution"),
    "foreign": Swatch("#bbcc33", "other ONNX operator"),
    "task": Swatch("#bbe6ff", "node"),
}

INK = "#1c2330"
FAINT_INK = "#566073"
EDGE = "#566073"
REPEAT = "#1f4e8c"
#: For what a method added or found: orderings, the witness. Partial sums have it too, and a stroke of their own.
ALERT = "#c2410c"
SERIES, PARALLEL = "#1f4e8c", "#0b7a5c"

_COLD, _WARM, _HOT = (255, 255, 255), (254, 217, 142), (240, 120, 50)


def shade(share: float) -> str:
    """From white for 0 to deep orange for 1, darker all the way."""
    low, high, along = (_COLD, _WARM, share * 2) if share < 0.5 else (_WARM, _HOT, share * 2 - 1)
    return "#" + "".join(f"{round(a + (b - a) * along):02x}" for a, b in zip(low, high, strict=True))
