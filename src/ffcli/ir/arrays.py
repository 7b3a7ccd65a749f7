"""The numbers that a model's file stores for its tensors. Only what needs numbers pays for reading them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias

from ffcli.lazy import Array, np

#: For each tensor's name, the function that reads its array.
Readers: TypeAlias = Mapping[str, Callable[[], Array]]


class Values(Mapping[str, Array]):
    """A read-only mapping from tensor names to NumPy arrays, which are read each time and never kept.

    `find` is called once, when the first name is asked for. The mapping may have names that a graph has not,
    since a rewrite hands it on whole.
    """

    def __init__(self, find: Callable[[], Readers] = dict) -> None:
        self._find = find

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> Values:
        """The values in another mapping."""
        return cls(lambda: {name: partial(arrays.__getitem__, name) for name in arrays})

    @cached_property
    def _readers(self) -> Readers:
        return self._find()

    def __getitem__(self, name: str) -> Array:
        array = np.asarray(self._readers[name]()).view()
        array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __or__(self, other: Values) -> Values:
        """The values of both. As with dictionaries, `other` wins where both have a name."""
        return Values(lambda: {**self._readers, **other._readers})

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the arrays, since the process that opens it may not have the file."""
        return Values.of, (dict(self),)

    def __deepcopy__(self, memo: object) -> Values:
        return self

    def __repr__(self) -> str:
        return "<Values>"
