"""Following a second model beside the one that is checked, and comparing tensors of the same name."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from ffcli.errors import Error, Notice
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Tensor, spell_shape
from ffcli.lazy import Array
from ffcli.run.budget import elements
from ffcli.run.compare import Comparison, compare, rounding_within, tolerances
from ffcli.run.schedule import needed, schedule
from ffcli.run.whole import Run, is_supplied
from ffcli.text import listing, quote


class Reference:
    """The reference's run, which goes only as far as the tensor that it is asked for."""

    def __init__(self, graph: Graph, against: Graph, values: Mapping[str, Array]) -> None:
        _check_interfaces(graph, against)
        self._graph, self._against = graph, against
        self._steps = iter(Run(against, values))
        self._tolerances = tolerances(graph), tolerances(against)
        ours, theirs = (_computed(model) for model in (graph, against))
        self._shared = {name for name in ours if name in theirs}
        self._waiting: dict[str, Array] = {}
        self.comparisons: dict[str, Comparison] = {}

    def meet(self, name: str, array: Array) -> Array:
        """Compare a tensor with its namesake, if it has one, and return the array to go on with.

        That is the reference's where the two differ only by rounding. Rounding then neither grows with
        depth nor tips a later comparison, floor or argmax.
        """
        if name not in self._shared:
            return array
        while name not in self._waiting:
            node, _, results = next(self._steps)
            made = zip((tensor.name for tensor in node.outputs), results, strict=True)
            self._waiting.update(pair for pair in made if pair[0] in self._shared)
        expected, allowed = self._waiting.pop(name), max(each[name] for each in self._tolerances)
        self.comparisons[name] = found = compare(name, array, expected, allowed)
        alike = self._graph.tensors[name].type.dtype == self._against.tensors[name].type.dtype
        rounding = found.error is not None and found.error <= rounding_within(allowed)
        return expected if alike and rounding else array

    def waiting_elements(self) -> int:
        """The most elements that the reference has made ahead of their turn."""
        order = iter(_computed(self._against).values())
        waiting: dict[str, int] = {}
        held = most = 0
        for name in (name for name in _computed(self._graph) if name in self._shared):
            while name not in waiting:
                if (tensor := next(order)).name in self._shared:
                    waiting[tensor.name] = elements(tensor.type)
                    held += waiting[tensor.name]
            most = max(most, held)
            held -= waiting.pop(name)
        return most

    def first_difference(self) -> Comparison | None:
        """The first tensor that differs on the way to an output that does. Others may share no more than a name."""
        failed = [name for name in self._graph.outputs if self.comparisons[name].difference]
        ours, theirs = (
            {tensor.name for node in needed(model, failed) for tensor in node.outputs}
            for model in (self._graph, self._against)
        )
        suspects = (c for name, c in self.comparisons.items() if name in ours and name in theirs and c.difference)
        return next(suspects, None)

    def unmatched(self) -> list[str]:
        """The inputs and weights that only one of the two models reads."""
        ours, theirs = _sources(self._graph), _sources(self._against)
        return [name for name in (*ours, *theirs) if (name in ours) != (name in theirs)]


def _sources(graph: Graph) -> dict[str, Tensor]:
    return {node.outputs[0].name: node.outputs[0] for node in needed(graph, graph.outputs) if is_supplied(node.op)}


def _computed(graph: Graph) -> dict[str, Tensor]:
    """The tensors worth comparing, in the order that a run makes them."""
    outputs, nodes = set(graph.outputs), (turn.node for turn in schedule(graph, graph.outputs))
    return {t.name: t for node in nodes for t in node.outputs if t.name in outputs or not is_supplied(node.op)}


def _check_interfaces(graph: Graph, against: Graph) -> None:
    if set(graph.outputs) != set(against.outputs):
        ours, theirs = (listing(map(quote, model.outputs)) for model in (graph, against))
        raise Error(
            f"the model's outputs are {ours}, but the reference's are {theirs}",
            hint='outputs are matched by name: rename them, or list the same "outputs" in both',
        )
    sources = _sources(against)
    pairs = [(tensor, sources[name]) for name, tensor in _sources(graph).items() if name in sources]
    for mine, other in pairs:
        if mine.type.shape != other.type.shape:
            shapes = f"{spell_shape(mine.type.shape)} in the model, but {spell_shape(other.type.shape)}"
            hint = "inputs and weights are matched by name; were both made with the same --set and --dim?"
            raise Error(f"{quote(mine.name)} is {shapes} in the reference", hint=hint)
    pairs += [(graph.tensors[name], against.tensors[name]) for name in graph.outputs]
    retyped = [(a, b) for a, b in pairs if a.type.dtype and b.type.dtype and a.dtype != b.dtype]
    # Models in two precisions can be compared. Any other change of type comes first, and is an error.
    for mine, other in sorted(retyped, key=lambda pair: is_float(pair[0].dtype) and is_float(pair[1].dtype))[:1]:
        cause = f"{quote(mine.name)} is {mine.dtype} in the model, but {other.dtype} in the reference"
        if not (is_float(mine.dtype) and is_float(other.dtype)):
            raise Error(cause)
        warnings.warn(cause, Notice, stacklevel=2)
