"""Comparing a model with a reference, end to end, and telling rounding from a real difference.

Each model runs by itself, and only their outputs decide. Models that are equal on paper can still come apart: a
constant is rounded in one of them, and the model amplifies that, or it tips a tie in an argmax or a quantizer.
So outputs that differ get a second look, in two ways:

- The tolerance is raised to a multiple of what the models' own types cost them. That is measured, by running each
  again with every tensor rounded to its type.
- Where an operator that decides something has operands that differ by no more than the tolerance, it is given the
  reference's, so that both decide alike, and the outputs are compared again.

The error that is reported is always the first, untouched one.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ffcli.errors import CannotRun, Error, Notice
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import spell_shape
from ffcli.lazy import Array
from ffcli.run.compare import Comparison, compare, tolerance, tolerances
from ffcli.run.inputs.supply import has_value, sources
from ffcli.run.schedule import needed
from ffcli.run.whole import Evaluation, Random, Run, rounded
from ffcli.text import listing, quote

#: How many times a model's own rounding error another model may be away from it.
ROUNDING_FACTOR = 3
#: No rounding excuses a larger error.
MAX_TOLERANCE = 0.25

_STEPPED = ("floor", "ceil", "round", "sign", "mod", "fake_quantize_per_tensor_affine")
#: ONNX operators that decide inside, and yet give real numbers.
_STEPPED_INSIDE = ("Mod", "Hardmax", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MoE", "QMoE")


class Runnable(NamedTuple):
    """A model with all that it runs on."""

    graph: Graph
    values: Mapping[str, Array]
    random: Mapping[str, Random]

    def run(self, adjust: Callable[[Evaluation], Sequence[Array]] | None = None) -> Run:
        """A new run of the model. See `Run` for `adjust`."""
        return Run(self.graph, self.values, self.random, adjust)


class Outcome(NamedTuple):
    """How each output of a model compares with the reference's."""

    outputs: tuple[Comparison, ...]
    #: The node at which rounding first tipped a tie, if the outputs agree but for that.
    tie: str | None = None


def compare_outputs(
    model: Runnable, found: Mapping[str, Array], reference: Runnable, expected: Mapping[str, Array]
) -> Outcome:
    """Compare the outputs that the two sides gave."""
    both = tolerances(model.graph), tolerances(reference.graph)
    allowed = {name: max(each[name] for each in both) for name in model.graph.outputs}

    def compared(arrays: Mapping[str, Array]) -> tuple[Comparison, ...]:
        return tuple(compare(name, arrays[name], expected[name], allowed[name]) for name in allowed)

    failed = [c for c in compared(found) if c.difference]
    if not failed:
        return Outcome(compared(found))
    decides = _deciding(model.graph, both[0])
    if not (decides or all(c.error is not None and c.error <= MAX_TOLERANCE for c in failed)):
        return Outcome(compared(found))
    decisions = _decisions(model, decides), _decisions(reference, _deciding(reference.graph, both[1]))
    try:
        for side, exact, made in zip((model, reference), (found, expected), decisions, strict=True):
            for name, error in _rounding_errors(side, exact, made).items():
                allowed[name] = max(allowed[name], min(ROUNDING_FACTOR * error, MAX_TOLERANCE))
        outputs = compared(found)
        if not decides or not any(c.difference for c in outputs):
            return Outcome(outputs)
        ties = _Ties(model, decides, decisions[1], max(*allowed.values(), *(max(each.values()) for each in both)))
        settled = compared(ties.run.outputs())
    except CannotRun:  # such as a size that depends on data, and has come out otherwise
        return Outcome(compared(found))
    if ties.first is None or any(c.difference for c in settled):
        return Outcome(outputs)
    return Outcome(tuple(c._replace(difference=None) for c in outputs), ties.first)


def _deciding(graph: Graph, allowed: Mapping[str, float]) -> set[str]:
    """The nodes whose result the least change in a real operand can move by more than the tolerance."""
    found = set()
    for node in graph.nodes:
        if node.op.name == "shape" or not any(is_float(t.dtype) and t.value is None for t in graph.operand_types(node)):
            continue
        coarse = any(not is_float(t.type.dtype) or tolerance(t.type.dtype) > allowed[t.name] for t in node.outputs)
        if coarse or node.op.name in _STEPPED or node.op.title in _STEPPED_INSIDE:
            found.add(node.name)
    return found


def _decisions(side: Runnable, deciding: Collection[str]) -> dict[str, Evaluation]:
    return {step.node.name: step for step in side.run() if step.node.name in deciding} if deciding else {}


def _rounding_errors(
    side: Runnable, exact: Mapping[str, Array], decisions: Mapping[str, Evaluation]
) -> dict[str, float]:
    """How far each output moves when every tensor is rounded to its type, and every decision stays as it was."""

    def adjust(step: Evaluation) -> Sequence[Array]:
        return _stored(decisions.get(step.node.name, step))

    outputs = side.run(adjust).outputs()
    return {name: compare(name, array, exact[name], 0.0).error or 0.0 for name, array in outputs.items()}


def _stored(step: Evaluation) -> list[Array]:
    return [rounded(array, tensor.type.dtype) for array, tensor in zip(step.results, step.node.outputs, strict=True)]


class _Ties:
    """A run of the model in which each node that decides reads the reference's numbers, where they agree with its own.

    Numbers are matched by value, so it does not matter what either model calls them, or whether the deciding
    operator is fused into another. Other nodes keep the model's own numbers, so errors still add up.
    """

    def __init__(
        self, model: Runnable, deciding: Collection[str], theirs: Mapping[str, Evaluation], allowed: float
    ) -> None:
        self.run, self._deciding, self._allowed = model.run(self._adjust), deciding, allowed
        self._theirs: defaultdict[tuple[int, ...], list[Array]] = defaultdict(list)
        for array in filter(_is_real, (array for step in theirs.values() for array in step.operands)):
            self._theirs[array.shape].append(array)
        #: The first node whose results that changed.
        self.first: str | None = None

    def _adjust(self, step: Evaluation) -> Sequence[Array]:
        if step.node.name not in self._deciding:
            return step.results
        operands = [self._counterpart(array) if _is_real(array) else array for array in step.operands]
        settled = step._replace(results=self.run.results(step.node, operands))
        if self.first is None and any(map(self._error, _stored(step), _stored(settled))):
            self.first = step.node.name
        return settled.results

    def _counterpart(self, ours: Array) -> Array:
        """The reference's nearest array, if one is within the tolerance."""
        alike = [
            theirs for theirs in self._theirs[ours.shape] if not self._error(ours.flat[:64], theirs.flat[:64], 1000)
        ]
        found = [
            (c.error or 0.0, theirs)
            for theirs in alike
            if not (c := compare("", ours, theirs, self._allowed)).difference
        ]
        return min(found, key=lambda pair: pair[0])[1] if found else ours

    def _error(self, ours: Array, theirs: Array, factor: float = 1) -> str | None:
        return compare("", ours, theirs, min(1.0, factor * self._allowed)).difference


def _is_real(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def first_difference(model: Runnable, reference: Runnable, outputs: Sequence[Comparison]) -> Comparison:
    """The first tensor that differs on the way to an output that does. Others may share no more than a name."""
    failed = [c for c in outputs if c.difference]
    ours, theirs = (
        {tensor.name for node in needed(side.graph, [c.tensor for c in failed]) for tensor in node.outputs}
        for side in (model, reference)
    )
    shared, both = ours & theirs, (tolerances(model.graph), tolerances(reference.graph))
    run, other = model.run(), reference.run()
    steps = iter(other)
    waiting: dict[str, Array] = {}
    for name in (tensor.name for step in run for tensor in step.node.outputs if tensor.name in shared):
        while name not in waiting:  # the reference goes only as far as it has to
            waiting.update((t.name, other.arrays[t.name]) for t in next(steps).node.outputs if t.name in shared)
        comparison = compare(name, run.arrays[name], waiting.pop(name), max(each[name] for each in both))
        if comparison.difference:
            return comparison
    return failed[0]


def unmatched(graph: Graph, against: Graph) -> list[str]:
    """The inputs and weights that only one of the two models reads."""
    ours, theirs = (dict.fromkeys(sources(model)) for model in (graph, against))
    return [name for name in (*ours, *theirs) if (name in ours) != (name in theirs)]


def check_interfaces(graph: Graph, against: Graph) -> None:
    """Refuse two models whose outputs have other names, or that cannot be given the same inputs and weights."""
    if set(graph.outputs) != set(against.outputs):
        ours, theirs = (listing(map(quote, model.outputs)) for model in (graph, against))
        raise Error(
            f"the model's outputs are {ours}, but the reference's are {theirs}",
            hint='outputs are matched by name: rename them, or list the same "outputs" in both',
        )
    read = set(sources(against))
    shared = [name for name in sources(graph) if name in read]
    shared = [name for name in shared if not (has_value(graph, name) and has_value(against, name))]
    for name in shared:
        mine, other = graph.tensors[name].type.shape, against.tensors[name].type.shape
        if mine != other:
            shapes = f"{spell_shape(mine)} in the model, but {spell_shape(other)}"
            hint = "inputs and weights are matched by name; were both made with the same --set and --dim?"
            raise Error(f"{quote(name)} is {shapes} in the reference", hint=hint)
    pairs = [(graph.tensors[name], against.tensors[name]) for name in (*shared, *graph.outputs)]
    retyped = [(a, b) for a, b in pairs if a.type.dtype and b.type.dtype and a.dtype != b.dtype]
    # Models in two precisions can be compared. Any other change of type comes first, and is an error.
    for a, b in sorted(retyped, key=lambda pair: is_float(pair[0].dtype) and is_float(pair[1].dtype))[:1]:
        cause = f"{quote(a.name)} is {a.dtype} in the model, but {b.dtype} in the reference"
        if not (is_float(a.dtype) and is_float(b.dtype)):
            raise Error(cause)
        warnings.warn(cause, Notice, stacklevel=2)
