"""Names: making up one that nothing else has, and what several paths of them share."""

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile


class Names:
    """The names that are reserved here, and those that are in any of `taken` at the time of asking."""

    def __init__(self, *taken: Container[str]) -> None:
        self._reserved: set[str] = set()
        self._taken = (*taken, self._reserved)
        self._suffixes: dict[str, int] = {}

    def reserve(self, names: Iterable[str]) -> None:
        """Keep new names away from these."""
        self._reserved.update(names)

    def unused(self, stem: str) -> str:
        """`stem`, or else `stem_N`."""
        name = stem
        while self._is_taken(name):
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        return name

    def _is_taken(self, name: str) -> bool:
        for names in self._taken:  # noqa: SIM110  (a generator takes three times as long, for each unnamed node)
            if name in names:
                return True
        return False

    def claim(self, stem: str) -> str:
        """An unused name, which is then reserved."""
        self._reserved.add(name := self.unused(stem))
        return name


def common_prefix(paths: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """The parts that all the paths start with."""
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
