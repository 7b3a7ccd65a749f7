"""Users' text as Graphviz labels that show it exactly as it was typed."""

from __future__ import annotations

import html

from ffcli.text import printable

#: A longer label is cut short. Graphviz refuses a string of 16 KiB, and escapes make text up to six times as long.
MAX_LABEL = 400


def showable(text: str) -> str:
    """One line of bounded length, with the characters that have no glyph spelt out."""
    text = printable(text)
    return text if len(text) <= MAX_LABEL else text[:MAX_LABEL] + "…"


def quoted_label(*lines: str) -> str:
    """A plain label of one or more lines, with the quotes around it. It is not for the `record` shapes."""
    escaped = (showable(line).replace("\\", "\\\\").replace("&", "&amp;").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def markup(text: str) -> str:
    """Text for the inside of an HTML-like label, where Graphviz still expands `\\N` and its kin."""
    return html.escape(showable(text)).replace("\\", "\\\\") or " "
