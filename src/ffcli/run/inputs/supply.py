"""Which numbers each model of a check runs on.

A model runs on its own values. Those that it lacks it takes from the other model, by name, and what neither has
is drawn from the seed and the tensor's name. Inputs are drawn once for both.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ffcli.errors import Error
from ffcli.ir.arrays import Values
from ffcli.ir.dtype import is_float, is_integer
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import spell_shape
from ffcli.ir.values import is_symbolic, to_array
from ffcli.lazy import Array
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input, Weight
from ffcli.run.compare import tolerance
from ffcli.run.inputs.drawing import SeededValues
from ffcli.run.inputs.uses import Kind
from ffcli.run.schedule import needed
from ffcli.run.whole import is_supplied, rounded
from ffcli.text import quote


class Origins(NamedTuple):
    """How many of a model's weights and large constants had their values from each place."""

    own: int = 0
    borrowed: int = 0
    drawn: int = 0


class Supply(Mapping[str, Array]):
    """The arrays for one model's inputs, weights and large constants.

    With `vary_defaults`, an input that has a default is drawn like any other, where that is safe.
    """

    def __init__(self, graph: Graph, other: Graph | None, drawn: SeededValues, *, vary_defaults: bool = False) -> None:
        self._graph, self._drawn = graph, drawn
        #: For each name, the model whose value it takes, or None if it is drawn.
        self._owners: dict[str, Graph | None] = {}
        for name in sources(graph):
            owner = next((model for model in (graph, other) if model and has_value(model, name)), None)
            if owner and _is_input(graph, name) and not self._keeps_default(owner, other, name, vary_defaults):
                owner = None
            self._owners[name] = owner

    def _keeps_default(self, owner: Graph, other: Graph | None, name: str, vary: bool) -> bool:
        tensor = self._graph.tensors[name].type
        if tensor.shape is not None and stored_value(owner, name).shape != tensor.shape:
            return False
        if other and has_value(other, name) and not _is_input(other, name):
            return True  # the other model has frozen it
        # Other integers may be sizes or axes, which no drawn number would suit.
        safe = not is_integer(tensor.dtype) or self._drawn.use(name).kind in (Kind.INDEX, Kind.MASK, Kind.TRUTH)
        return not (vary and safe and tensor.shape is not None)

    def __getitem__(self, name: str) -> Array:
        tensor, owner = self._graph.tensors[name].type, self._owners[name]
        array = self._drawn[name] if owner is None else stored_value(owner, name)
        if tensor.shape is not None and array.shape != tensor.shape:
            shapes = f"{spell_shape(tensor.shape)} in one model, but {spell_shape(array.shape)} in the other"
            hint = "inputs and weights are matched by name; were both made with the same --set and --dim?"
            raise Error(f"{quote(name)} is {shapes}", hint=hint)
        return rounded(array, tensor.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)

    def origins(self) -> Origins:
        """Where the values of all but the inputs come from."""
        counts: Counter[str] = Counter()
        for name, owner in self._owners.items():
            if not _is_input(self._graph, name):
                counts["drawn" if owner is None else "own" if owner is self._graph else "borrowed"] += 1
        return Origins(**counts)


def sources(graph: Graph) -> list[str]:
    """The inputs, weights and large constants that the graph's outputs are computed from."""
    return [node.outputs[0].name for node in needed(graph, graph.outputs) if is_supplied(node.op)]


def has_value(graph: Graph, name: str) -> bool:
    """Whether a model stores numbers under a name: for a weight, a constant, or an input's default."""
    op = graph.producers[name].op if name in graph.producers else None
    if isinstance(op, Input):
        op = op.default
    if isinstance(op, Constant) and op.value is not None:
        return not is_symbolic(op.value)
    return isinstance(op, Constant | Weight) and name in graph.values


def stored_value(graph: Graph, name: str) -> Array:
    """The numbers that `has_value` speaks of."""
    op = graph.producers[name].op
    constant = op.default if isinstance(op, Input) else op
    if isinstance(constant, Constant) and constant.value is not None:
        return to_array(graph.tensors[name].type._replace(shape=constant.shape, value=constant.value))
    return graph.values[name] if isinstance(op, Input) else graph.value_of(name)


def without_weights(graph: Graph) -> Graph:
    """The graph with no values for its weights. Its constants and defaults keep theirs."""
    others = [node.outputs[0].name for node in graph.nodes if is_supplied(node.op) and not isinstance(node.op, Weight)]
    kept = {name: partial(graph.values.__getitem__, name) for name in others if name in graph.values}
    return replace(graph, values=Values(lambda: kept))


def stored_differences(graphs: Sequence[Graph]) -> dict[str, tuple[int, ...]]:
    """The tensors that two models both store and read, with other numbers, each with the first place that differs."""
    ours, theirs = ({node.outputs[0].name for node in needed(g, g.outputs) if not node.operands} for g in graphs)
    found = {}
    for name in sorted(ours & theirs):
        if not all(has_value(graph, name) for graph in graphs):
            continue
        a, b = (stored_value(graph, name) for graph in graphs)
        if a.shape != b.shape or not a.size or np.array_equal(a, b):
            continue
        differs = a != b
        if all(is_float(graph.tensors[name].type.dtype) for graph in graphs):
            allowed = max(tolerance(graph.tensors[name].type.dtype) for graph in graphs)
            differs = ~np.isclose(a.astype(float), b.astype(float), allowed, allowed * 1e-3, equal_nan=True)
        if np.any(differs):
            found[name] = tuple(map(int, np.unravel_index(np.argmax(differs), a.shape)))
    return found


def _is_input(graph: Graph, name: str) -> bool:
    return isinstance(graph.producers[name].op, Input)
