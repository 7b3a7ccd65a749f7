"""Counts, bytes and seconds as people read them. The web page's `outline.js` spells them alike."""

from decimal import Decimal

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def spell_count(number: float | Decimal, unit: str = "") -> str:
    """Three significant digits, in powers of 1,000."""
    rounded = Decimal(f"{Decimal(number):.2e}")
    power = rounded.adjusted() // 3
    if rounded < 1000:
        return f"{rounded.normalize():f}{unit}"
    number_part = f"{rounded.scaleb(-3 * power):f}{_PREFIXES[power]}" if power < len(_PREFIXES) else f"{rounded:.2e}"
    return number_part + unit


def spell_bytes(size: float) -> str:
    """Memory, in the powers of 1,024 that devices come in."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def spell_seconds(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
