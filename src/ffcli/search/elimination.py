"""Minimizing a sum of tables over discrete variables, by eliminating the variables one at a time.

Taking a variable of least degree first makes series and parallel reductions wherever there are any, and
also copes with residual edges, which an SP tree leaves out. The result is exact while no variable has
more than `MAX_WIDTH` neighbours at its turn. Past that, the busiest variables are held at their first value.

The order depends only on the structure, so it is worked out once. Eliminations that combine the same
kinds of table in the same way are computed once too, which solves a repeated block once.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from ffcli.lazy import Array, np

MAX_WIDTH = 5

Kind = TypeVar("Kind", bound=Hashable)


class _Table(NamedTuple):
    number: int
    scope: tuple[int, ...]


#: The tables that an elimination adds up, each with the axis of the sum that each of its own becomes.
_Recipe = tuple[tuple[int, tuple[int, ...]], ...]


class Eliminator(Generic[Kind]):
    def __init__(self, variables: int, terms: Sequence[tuple[Kind, tuple[int, ...]]]) -> None:
        """Each term is a kind of table, and the distinct variables that index it."""
        self._variables = variables
        self._kinds = list(dict.fromkeys(kind for kind, _ in terms))
        numbers = {kind: number for number, kind in enumerate(self._kinds)}
        self._recipes: dict[tuple[bool, _Recipe], int] = {}
        #: For each variable in turn: the table that its elimination made, and that table's variables.
        self._turns: list[tuple[int, _Table]] = []
        self._tables = [_Table(numbers[kind], scope) for kind, scope in terms]
        self._touching: list[dict[int, None]] = [{} for _ in range(variables)]
        self._neighbours: list[set[int]] = [set() for _ in range(variables)]
        for index in range(len(self._tables)):
            self._attach(index)
        self._plan()

    def minimize(self, table_of: Callable[[Kind], Array]) -> list[int]:
        """The best value of each variable. Of equal ones, the first."""
        tables = [np.asarray(table_of(kind), dtype=float) for kind in self._kinds]
        best: dict[int, Array] = {}
        for (held, recipe), number in self._recipes.items():
            if held:
                ((source, (axis,)),) = recipe
                tables.append(tables[source].take(0, axis))
                continue
            rank = 1 + max(max(axes) for _, axes in recipe)
            total: Array = sum(_spread(tables[source], axes, rank) for source, axes in recipe)
            # Sums that are equal but for rounding must tie, so that repeated blocks choose alike.
            least = total.min(0)
            best[number] = (total <= least * (1 + 1e-9)).argmax(0)
            tables.append(least)
        values = [0] * self._variables
        for variable, (number, scope) in reversed(self._turns):
            values[variable] = best[number].item(*[values[other] for other in scope])
        return values

    def _plan(self) -> None:
        queue = [(len(near), variable) for variable, near in enumerate(self._neighbours)]
        heapq.heapify(queue)
        while queue:
            degree, variable = heapq.heappop(queue)
            near = self._neighbours[variable]
            if not self._touching[variable] or degree != len(near):
                continue
            if degree > MAX_WIDTH:
                variable = max(sorted(near), key=lambda other: len(self._neighbours[other]))
                near = self._neighbours[variable]
                self._hold(variable)
            else:
                self._eliminate(variable)
            for other in near:
                self._neighbours[other].discard(variable)
                heapq.heappush(queue, (len(self._neighbours[other]), other))

    def _eliminate(self, variable: int) -> None:
        tables = self._detach(variable)
        scope = list(dict.fromkeys([variable, *(other for table in tables for other in table.scope)]))
        recipe = tuple((table.number, tuple(map(scope.index, table.scope))) for table in tables)
        self._turns.append((variable, self._derive(False, recipe, tuple(scope[1:]))))

    def _hold(self, variable: int) -> None:
        for number, scope in self._detach(variable):
            self._derive(True, ((number, (scope.index(variable),)),), tuple(v for v in scope if v != variable))

    def _derive(self, held: bool, recipe: _Recipe, scope: tuple[int, ...]) -> _Table:
        table = _Table(self._recipes.setdefault((held, recipe), len(self._kinds) + len(self._recipes)), scope)
        self._tables.append(table)
        self._attach(len(self._tables) - 1)
        return table

    def _attach(self, index: int) -> None:
        scope = self._tables[index].scope
        for variable in scope:
            self._touching[variable][index] = None
            self._neighbours[variable].update(other for other in scope if other != variable)

    def _detach(self, variable: int) -> list[_Table]:
        indices = list(self._touching[variable])
        for index in indices:
            for other in self._tables[index].scope:
                del self._touching[other][index]
        return [self._tables[index] for index in indices]


def _spread(table: Array, axes: tuple[int, ...], rank: int) -> Array:
    """The table with its own axes at these places among `rank`, ready to broadcast."""
    order, index = _spreading(axes, rank)
    return table.transpose(order)[index]


@cache
def _spreading(axes: tuple[int, ...], rank: int) -> tuple[list[int], tuple[slice | None, ...]]:
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return order, tuple(slice(None) if axis in axes else None for axis in range(rank))
