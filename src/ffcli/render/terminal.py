"""Drawing tables and trees as text, with users' names shown as they were typed."""

from __future__ import annotations

import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from ffcli.text import printable

#: The width of a file or a pipe.
UNLIMITED = 100_000

_NARROWEST = 20
_GAP = 2
_SLACK = 8


def draw(content: RenderableType, *, terminal: bool = False) -> str:
    """What rich draws for `content`: in colour for a terminal, and as wide as that or as `COLUMNS` says."""
    stated = os.environ.get("COLUMNS", "")
    has_width = terminal or (stated.isdecimal() and len(stated) < 6 and int(stated) > 0)
    width = max(shutil.get_terminal_size().columns, _NARROWEST) if has_width else UNLIMITED
    text = io.StringIO()
    console = Console(file=text, force_terminal=terminal, width=width, markup=False, emoji=False, highlight=False)
    console.print(content, crop=False)
    return text.getvalue()


def wrapped(text: str, room: int) -> list[str]:
    """Text in lines of at most `room` cells. It breaks at spaces, or failing that after an operator or a separator."""
    if cell_len(text) <= room:
        return [text]
    lines, used = [""], 0
    for word in re.findall(r" *[^ ]+", text):
        parts = [word] if cell_len(word.lstrip()) <= room else re.findall(r"[^*/.,]*[*/.,]+|[^*/.,]+", word)
        for part in (piece for each in parts for piece in _chopped(each, room)):
            if used + cell_len(part) > room:
                part = part.lstrip()
                lines.append("")
                used = 0
            lines[-1] += part
            used += cell_len(part)
    return [line for line in lines if line]


def _chopped(word: str, room: int) -> list[str]:
    return [word] if cell_len(word.lstrip()) <= room else chop_cells(word, room)


def paragraph(text: str, style: str = "") -> Text:
    """Text that is wrapped to the window."""
    return Text(printable(text), style)


@dataclass(frozen=True)
class Facts:
    """Labels, each with a text that is wrapped beside it."""

    items: Sequence[tuple[str, str]]
    indent: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        width = self.indent + max((cell_len(label) for label, text in self.items if text), default=0) + _GAP
        width = min(width, options.max_width // 2)
        for label, text in self.items:
            label = " " * self.indent + printable(label)
            if text and cell_len(label) >= width:  # it gets a line of its own
                for part in wrapped(label, options.max_width):
                    yield from (Segment(part, Style(dim=True)), Segment.line())
                label = ""
            for part in wrapped(printable(text), options.max_width - width) if text else ():
                padded = label + " " * (width - cell_len(label))
                yield from (Segment(padded, Style(dim=True)), Segment(part), Segment.line())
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
                text = printable(row.text)
                indent = min(len(text) - len(text.lstrip()), room // 2)
                fits = cell_len(text) <= room
                for number, part in enumerate(
                    [text[indent:]] if fits else wrapped(text.lstrip(), room - indent - _GAP)
                ):
                    yield Segment(" " * (indent + _GAP * bool(number)) + part, Style.parse(row.style or "none"))
                    yield Segment.line()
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
                if not reached and place + length > room:
                    place = place and max(
                        min(place if self.headers[i] in self.right else margin, room - length), 2 * _GAP
                    )
                for number, part in enumerate(wrapped(row[i], room - place)):
                    if number:
                        yield Segment.line()
                    yield from (Segment(" " * (place - reached)), Segment(part, styles[i]))
                reached = place + cell_len(part)
            start += width + _GAP
        yield Segment.line()
