"""Drawing tables and trees as text, with users' names shown as they were typed."""

from __future__ import annotations

import io
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from ffcli.text import printable

_GAP = 2
_SLACK = 8


def draw(content: RenderableType, *, terminal: bool = False) -> str:
    """What rich draws for `content`: in colour and at the window's width for a terminal, else plain."""
    width = shutil.get_terminal_size().columns if terminal else 100_000
    text = io.StringIO()
    console = Console(file=text, force_terminal=terminal, width=width, markup=False, emoji=False, highlight=False)
    console.print(content, crop=False)
    return text.getvalue()


def paragraph(text: str, style: str = "") -> Text:
    """Text that is wrapped to the window."""
    return Text(printable(text), style)


@dataclass(frozen=True)
class Facts:
    """Labels, each with a text that is wrapped beside it."""

    items: Sequence[tuple[str, str]]
    indent: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        width = self.indent + max((len(label) for label, _ in self.items), default=0) + _GAP
        for label, text in self.items:
            label = " " * self.indent + label
            room = max(options.max_width - width, 20)
            for part in textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False):
                yield from (Segment(label.ljust(width), Style(dim=True)), Segment(part), Segment.line())
                label = ""


class Heading(NamedTuple):
    """A row of `Columns` that runs across them."""

    text: str
    style: str = ""


@dataclass(frozen=True)
class Columns:
    """A plain table that stays quick at a million rows, and never cuts a cell short.

    `right` names the columns that are aligned right, and `styles` gives each column's rich style.
    A column with nothing in it is left out, and a cell that would pass the window's edge goes on the next line.
    """

    headers: Sequence[str]
    rows: Iterable[Sequence[object] | Heading]
    right: Sequence[str] = ()
    styles: Sequence[str] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        room = options.max_width
        widths = self._widths(room)
        styles = [Style.parse(style or "none") for style in (*self.styles, *[""] * len(self.headers))]
        yield from self._line(self.headers, widths, [Style(bold=True, underline=True)] * len(self.headers), room)
        for row in self._lines:
            if isinstance(row, Heading):
                yield from (Segment(printable(row.text), Style.parse(row.style or "none")), Segment.line())
            else:
                yield from self._line(row, widths, styles, room)

    def fits(self, room: int) -> bool:
        """Whether the columns stand side by side in a window this wide."""
        return sum(width + _GAP for width in self._widths(room).values()) - _GAP <= room

    @cached_property
    def _lines(self) -> list[list[str] | Heading]:
        return [row if isinstance(row, Heading) else [printable(str(cell)) for cell in row] for row in self.rows]

    def _widths(self, room: int) -> dict[int, int]:
        """Each column's widest cell; where that is too wide, a few cells far longer than the rest stick out."""
        rows = [row for row in self._lines if isinstance(row, list)]
        shown = [i for i in range(len(self.headers)) if not rows or any(row[i] for row in rows)]
        lengths = {i: sorted(cell_len(row[i]) for row in (self.headers, *rows)) for i in shown}
        if sum(column[-1] + _GAP for column in lengths.values()) - _GAP > room:
            for i, column in lengths.items():
                usual = column[len(column) * 9 // 10]
                lengths[i] = [length for length in column if length <= usual + _SLACK]
        return {i: max(min(column[-1], 120), cell_len(self.headers[i])) for i, column in lengths.items()}

    def _line(
        self, row: Sequence[str], widths: dict[int, int], styles: Sequence[Style], room: int
    ) -> Iterator[Segment]:
        start = reached = 0
        margin = min(next(iter(widths.values()), 0) + 2 * _GAP, room // 3)
        for i, width in widths.items():
            if length := cell_len(row[i]):
                place = start + (width - length if self.headers[i] in self.right else 0)
                place = max(place, reached + _GAP if reached else 0)
                if reached and place + length > room:
                    yield Segment.line()
                    reached = 0
                    place = max(min(place if self.headers[i] in self.right else margin, room - length), 2 * _GAP)
                yield Segment(" " * (place - reached))
                yield Segment(row[i], styles[i])
                reached = place + length
            start += width + _GAP
        yield Segment.line()
