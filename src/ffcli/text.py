"""Users' names and values, as they stand in messages, tables and pictures."""

import json
import re
from collections.abc import Iterable

# Control characters, overrides of the writing direction, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"


def printable(text: str) -> str:
    """One line, with the characters that have no glyph spelt out so that nothing obeys them."""
    return text if text.isprintable() else re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


def quote(value: object, most: int = 120) -> str:
    """A user's name or value as it would stand in JSON, cut short where it is long."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        text = f"a {type(value).__name__}"
    text = text if len(text) <= most else text[:most] + "..."
    return text.encode("utf-8", "backslashreplace").decode()  # pydantic cannot carry a lone surrogate


def listing(words: Iterable[str], most: int = 12) -> str:
    """Words with commas between them, and a count in place of a long tail."""
    items = list(words)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def counted(count: int, noun: str) -> str:
    """`1 node`, `2 nodes`, `2 processes`."""
    return f"{count:,} {noun}" + ("es" if noun.endswith("s") else "s") * (count != 1)
