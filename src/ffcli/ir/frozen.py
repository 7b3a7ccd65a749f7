"""Nested lists and dictionaries in a form that can be hashed, for data that the graph only carries."""

from __future__ import annotations

import math
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from ffcli.errors import Error
from ffcli.text import quote

#: Lists and dictionaries within each other. An ONNX subgraph takes five levels.
MAX_DEPTH = 200


class FrozenMap(Mapping[str, Any]):
    """An immutable, hashable dictionary. The lists in it become tuples, and the dictionaries frozen maps."""

    def __init__(self, items: Mapping[str, Any] | None = None, depth: int = 0) -> None:
        self._items = {key: freeze(value, depth + 1) for key, value in (items or {}).items()}

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    # Those of `Mapping` go through an exception for each key that is missing.
    def __contains__(self, key: object) -> bool:
        return key in self._items

    def get(self, key: str, default: Any = None) -> Any:
        return self._items.get(key, default)

    def items(self) -> ItemsView[str, Any]:
        return self._items.items()

    def values(self) -> ValuesView[Any]:
        return self._items.values()

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenMap) and self._items == other._items

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def freeze(value: Any, depth: int = 0) -> Any:
    """Refuses what could not be written as JSON again."""
    if depth > MAX_DEPTH:
        raise Error(f"lists and objects are nested past the limit of {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return FrozenMap(value, depth)
    if isinstance(value, float) and not math.isfinite(value):
        raise Error(f"expected a finite number, found {quote(value)}")
    return tuple([freeze(item, depth + 1) for item in value]) if isinstance(value, list) else value


def thaw(value: Any) -> Any:
    """The inverse of `freeze`: plain lists and dictionaries, as JSON has them."""
    if isinstance(value, FrozenMap):
        return {key: thaw(item) for key, item in value.items()}
    return list(map(thaw, value)) if isinstance(value, tuple) else value
