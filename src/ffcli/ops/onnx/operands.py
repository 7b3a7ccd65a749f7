"""The names of ONNX operators' operands, and what each is used for.

Each family's file declares its operators' operands beside their rules, and all else goes by those names: the rules
find a weight or a zero point by them, the import tells weights from constants, and errors label their operands.
"""

from __future__ import annotations

from ffcli.ops.onnx.call import Call, Rules

# A tensor may have several uses, so they are bits.
DATA = 0
#: A size, an index, a mask, a bound, a scale or a zero point.
SETTING = 1
#: A layer's kernel, bias or gain.
WEIGHT = 2
#: A running mean or variance, which is a weight too.
STATISTIC = 4
#: What is added to the data, or multiplied with it.
TERM = 8
#: What rows are looked up in.
TABLE = 16

_SETTINGS = (
    "scale zero axes axis bound condition cos count depth indices k lengths mask offset pads positions rate region "
    "repeats shape sin size sizes starts ends steps threshold training values window"
)
#: The use of an operand, by the last word of its name. Any other is data.
_USES = {
    **dict.fromkeys(_SETTINGS.split(), SETTING),
    **dict.fromkeys(("weight", "bias", "gain"), WEIGHT),
    **dict.fromkeys(("mean", "variance"), WEIGHT | STATISTIC),
    "term": TERM,
    "table": TABLE,
}

_declared: Rules[tuple[tuple[str, ...], tuple[int, ...]]] = Rules()


def declare_operands(kinds: str, operands: str) -> None:
    """Name some operators' operands, in order. `x+q` stands for a quantized `x`, and then `x_scale` and `x_zero`."""
    names: list[str] = []
    for name in operands.split():
        stem = name.removesuffix("+q")
        names += [stem, f"{stem}_scale", f"{stem}_zero"] if name != stem else [name]
    _declared(kinds)((tuple(names), tuple(_USES.get(name.rpartition("_")[2], DATA) for name in names)))


def names_of(kind: str) -> tuple[str, ...]:
    """The names of an operator's operands, as far as they are declared."""
    return _declared.by_kind.get(kind, ((), ()))[0]


def uses_of(kind: str) -> tuple[int, ...]:
    """The uses of an operator's operands. Those that are not listed are data."""
    return _declared.by_kind.get(kind, ((), ()))[1]


def place_of(n: Call, name: str, default: int = 0) -> int:
    """Where an operand is among a node's, or `default` for an operator that has none of that name."""
    names = names_of(n.kind)
    return names.index(name) if name in names else default
