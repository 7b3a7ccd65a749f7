"""Drawing tables and trees as text, with users' names shown as they were typed."""

from __future__ import annotations

import io
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.style import Style

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_GAP = 2


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def draw(content: RenderableType, *, terminal: bool = False) -> str:
    """What rich draws for `content`: in colour and at the window's width for a terminal, else plain."""
    width = shutil.get_terminal_size().columns if terminal else 100_000
    text = io.StringIO()
    console = Console(file=text, force_terminal=terminal, width=width, markup=False, emoji=False, highlight=False)
    console.print(content, crop=False)
    return text.getvalue()


@dataclass(frozen=True)
class Columns:
    """A plain table that stays quick at a million rows, and never cuts a cell short.

    `right` names the columns that are aligned right, and `styles` gives each column's rich style.
    A column with nothing in it is left out.
    """

    headers: Sequence[str]
    rows: Iterable[Sequence[object]]
    right: Sequence[str] = ()
    styles: Sequence[str] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        rows = [[printable(str(cell)) for cell in row] for row in self.rows]
        shown = [i for i in range(len(self.headers)) if not rows or any(row[i] for row in rows)]
        widths = self._widths([list(self.headers), *rows], shown, options.max_width)
        styles = [Style.parse(style or "none") for style in (*self.styles, *[""] * len(self.headers))]
        yield from self._line(self.headers, widths, [Style(bold=True, underline=True)] * len(self.headers))
        for row in rows:
            yield from self._line(row, widths, styles)

    def _widths(self, rows: list[list[str]], shown: list[int], room: int) -> dict[int, int]:
        """Each column's widest cell; where that is too wide, a few long cells are let stick out."""
        lengths = {i: sorted(cell_len(row[i]) for row in rows) for i in shown}
        fits = sum(column[-1] + _GAP for column in lengths.values()) - _GAP <= room
        widths = {i: column[-1 if fits else (len(column) * 9) // 10] for i, column in lengths.items()}
        return {i: max(min(width, 120), cell_len(self.headers[i])) for i, width in widths.items()}

    def _line(self, row: Sequence[str], widths: dict[int, int], styles: Sequence[Style]) -> Iterator[Segment]:
        start = reached = 0
        for i, width in widths.items():
            if length := cell_len(row[i]):
                place = start + (width - length if self.headers[i] in self.right else 0)
                gap = max(place - reached, _GAP if reached else 0)
                yield Segment(" " * gap)
                yield Segment(row[i], styles[i])
                reached += gap + length
            start += width + _GAP
        yield Segment.line()
