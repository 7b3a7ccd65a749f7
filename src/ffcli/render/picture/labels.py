"""Graphviz's HTML-like labels for tiles, frames and the legend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ffcli.render.dot_text import markup
from ffcli.render.picture.palette import FAINT_INK, FAMILIES, INK, REPEAT

#: Graphviz measures text in whole pixels at 96 to the inch. At other sizes a browser draws it wider than its box.
BODY = 10.5
_BAR_WIDTH = 120
_KEYS_IN_A_ROW = 3


def text(words: str, size: float = BODY, colour: str = INK, *, bold: bool = False) -> str:
    inner = f"<b>{markup(words)}</b>" if bold else markup(words)
    return f'<font point-size="{size}" color="{colour}">{inner}</font>'


def cell(content: str, attributes: str = "") -> str:
    return f"<td{' ' * bool(attributes)}{attributes}>{content}</td>"


def table(rows: Iterable[str], *, padding: int = 1, spacing: int = 0, align: str = "center") -> str:
    """Each row is one or more cells."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table border="0" cellspacing="{spacing}" cellpadding="{padding}" align="{align}">{body}</table>'


def frame_name(name: str, copies: int, colour: str) -> str:
    """A name, with a badge beside it if it stands for several."""
    words = cell(text(name, 12, colour, bold=True))
    if copies == 1:
        return words
    badge = cell(text(f"x {copies}", 12, "white", bold=True), f'bgcolor="{REPEAT}" cellpadding="3"')
    return cell(table([words + badge], spacing=3))


def tile_name(name: str, copies: int) -> str:
    """Graphviz would stretch a badge to a tile's width, so here the count is text."""
    count = text(f"  x {copies}", 12, REPEAT, bold=True) if copies > 1 else ""
    return cell(text(name, 12, bold=True) + count)


def family_bar(counts: Mapping[str, int]) -> str:
    """A strip that shows the mix of operators in a closed box."""
    total = sum(counts.values())
    stripes = (
        cell("", f'bgcolor="{swatch.fill}" width="{max(2, _BAR_WIDTH * counts[family] // total)}" height="6"')
        for family, swatch in FAMILIES.items()
        if family in counts
    )
    return cell(table(["".join(stripes)], padding=0))


def colour_key(fill: str, meaning: str) -> str:
    patch = cell("", f'bgcolor="{fill}" border="1" color="{FAINT_INK}" width="16" height="11" fixedsize="true"')
    return patch + _meaning(meaning)


def sign_key(sign: str, meaning: str, colour: str = INK) -> str:
    return cell(text(sign, 9, colour, bold=True)) + _meaning(meaning)


def _meaning(words: str) -> str:
    return cell(text(words, 9), 'align="left"') + cell("", 'width="4"')


def header(name: str, captions: Iterable[str], keys: Sequence[str], remarks: Iterable[str]) -> str:
    """The picture's name and captions, over its legend."""
    rows = [cell(text(name, 16, bold=True)), *(cell(text(caption, BODY, FAINT_INK)) for caption in captions)]
    grid = ["".join(keys[i : i + _KEYS_IN_A_ROW]) for i in range(0, len(keys), _KEYS_IN_A_ROW)]
    across = f'colspan="{3 * min(len(keys), _KEYS_IN_A_ROW)}" align="left"'
    if keys:
        notes = [cell(text(remark, 9, FAINT_INK), across) for remark in remarks]
        legend = table([cell(text("Legend", 9, FAINT_INK, bold=True), across), *grid, *notes], spacing=2)
        rows += [cell("", 'height="4"'), cell(legend, 'border="1" color="#c5cbd6" cellpadding="3"')]
    return table([*rows, cell("", 'height="8"')])
