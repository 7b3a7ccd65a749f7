"""Short names for long symbols and formulas, so that a table fits its window, and the key that explains them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator

from rich.console import Console, ConsoleOptions, RenderableType

from ffcli.render.terminal import Facts

#: Longer symbols and formulas are abbreviated.
MAX_SYMBOL, MAX_FORMULA = 9, 16


class Abbreviations:
    """Gives out short names as a table is made. Drawn after the table, it is the key to those that were used."""

    def __init__(self, symbols: Iterable[str] = ()) -> None:
        self._taken = set(symbols)
        self._long = {name for name in self._taken if len(name) > MAX_SYMBOL}
        self._symbols: dict[str, str] = {}
        self._formulas: dict[str, str] = {}
        self._formula_names = (name for n in itertools.count(1) if (name := f"F{n}") not in self._taken)

    def text(self, formula: object) -> str:
        """A formula with its long symbols as initials: `past_sequence_length + 1` becomes `psl + 1`."""
        return re.sub(r"\w+", lambda word: self._symbol(word[0]), str(formula))

    def size(self, formula: object) -> str:
        """The same, or a name such as `F1` if that is still long."""
        text = self.text(formula)
        if len(text) <= MAX_FORMULA or text.isdigit():
            return text
        if text not in self._formulas:
            self._formulas[text] = next(self._formula_names)
        return self._formulas[text]

    def _symbol(self, name: str) -> str:
        if name in self._long and name not in self._symbols:
            words = re.findall(r"[^\W\d_][^\WA-Z\d_]*|\d+", name)
            short = "".join(word if word.isdigit() else word[0].lower() for word in words[:6])
            short = short if len(words) > 1 and short.isidentifier() else name[:3]
            candidates = itertools.chain([short], (f"{short}_{n}" for n in itertools.count(2)))
            self._symbols[name] = next(candidate for candidate in candidates if candidate not in self._taken)
            self._taken.add(self._symbols[name])
        return self._symbols.get(name, name)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        entries = [(short, name) for name, short in self._symbols.items()]
        entries += [(name, text) for text, name in self._formulas.items()]
        if entries:
            yield from ("", Facts([(f"{short} =", text) for short, text in entries]))
