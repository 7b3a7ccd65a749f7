"""What each operand of an ONNX operator is used for. The import tells weights from constants by it.

Each family's file declares its operators' uses beside their rules, with `declare_uses`.
"""

from __future__ import annotations

from collections.abc import Sequence

# A tensor may have several uses, so they are bits.
DATA = 0
#: A size, an index, a mask, a bound, a scale or a zero point.
SETTING = 1
#: A layer's kernel, bias or scale.
WEIGHT = 2
#: A running mean or variance, which is a weight too.
STATISTIC = 4
#: What is added to the data, or multiplied with it.
TERM = 8
#: What rows are looked up in.
TABLE = 16

#: A quantized operand is followed by its scale and its zero point.
QUANTIZATION = (SETTING, SETTING)

_USES: dict[str, Sequence[int]] = {}


def declare_uses(types: str, *uses: int) -> None:
    """Give the use of each operand, in order, for the operators of these types. The domain is not told apart."""
    for name in types.replace("ms.", "").split():
        _USES[name] = uses


def uses_of(name: str) -> Sequence[int]:
    """The uses of an operator's operands. Those that are not listed are data."""
    return _USES.get(name, ())
