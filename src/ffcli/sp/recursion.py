"""Recursion on the heap, for functions that go as deep as a graph.

Such a function is a generator. It writes `value = yield f(x)` for a recursive call, and `run` drives it.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any, TypeAlias, TypeVar, cast

R = TypeVar("R")
Recursive: TypeAlias = Generator[Any, Any, R]


def run(call: Recursive[R]) -> R:
    """The result of a recursive generator, computed with a list for its stack."""
    stack: list[Recursive[Any]] = [call]
    value = None
    while stack:
        try:
            stack.append(stack[-1].send(value))
            value = None
        except StopIteration as stop:
            stack.pop()
            value = stop.value
    return cast("R", value)


def each(calls: Iterable[Recursive[R]]) -> Recursive[list[R]]:
    """The results of several calls."""
    results = []
    for call in calls:
        results.append((yield call))
    return results
