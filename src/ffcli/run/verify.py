"""The numerical check: a graph's pieces against its whole, and its whole against another model.

Whether two models compute one function cannot be decided, so they are tested, in NumPy, on inputs that are aimed at
where they could differ. `verification.trials` chooses the runs, and `inputs` the sizes and numbers of each. `whole`
runs a model, `pieces` runs each parallel node on its local shards, and `verification.reference` tells a difference
from rounding. This module makes the runs in turn, stops at the first that fails, and says what was left untried.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ffcli.errors import CannotRun, Error, Notice
from ffcli.ir.graph import Graph
from ffcli.lazy import Array
from ffcli.ops.onnx.onnxruntime import Unsupported
from ffcli.run.budget import check_budget
from ffcli.run.compare import Comparison, worst
from ffcli.run.inputs.drawing import Draw, SeededValues
from ffcli.run.inputs.noise import generators, has_dropout
from ffcli.run.inputs.supply import Origins, Supply, stored_differences, without_weights
from ffcli.run.pieces import check_pieces, is_in_pieces
from ffcli.run.verification.microbatches import check_microbatches
from ffcli.run.verification.reference import Runnable, check_interfaces, compare_outputs, first_difference, unmatched
from ffcli.run.verification.trials import Trial, Trials
from ffcli.text import counted, listing, quote

#: How many stored tensors that differ are looked into, when the outputs have not shown them.
_MOST_AIMED = 3


@dataclass(frozen=True)
class Verdict:
    """What `verify` found."""

    #: The graph that was run, with its symbols bound.
    graph: Graph
    seed: int
    #: The values chosen for the symbols that had none: in the run that failed, or else in the first.
    dims: Mapping[str, int]
    #: The runs that were made, as far as the first that failed.
    runs: tuple[Trial, ...] = ()
    #: Where the model's weights came from, and then the reference's.
    origins: tuple[Origins, ...] = ()
    #: Each tensor that was run in pieces, against the whole run's, as far as the first that differs.
    pieces: tuple[Comparison, ...] = ()
    #: A microbatch's worst output against the whole batch's, for a plan that has several.
    microbatch: Comparison | None = None
    #: Each output against the reference's, if there was one, in the run where it was furthest off.
    outputs: tuple[Comparison, ...] = ()
    #: The first tensor that differs.
    failure: Comparison | None = None
    #: Inputs and weights that only one of two models reads.
    unmatched: tuple[str, ...] = ()
    #: What may account for a difference.
    hint: str | None = None
    #: What a reader should know of how the verdict was reached.
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether all the numbers agree."""
        return self.failure is None

    def check(self) -> None:
        """Raise an `Error` that names the first tensor that differs, if one does."""
        if self.failure is None:
            return
        name, error, allowed, difference = self.failure
        wrong = [c for c in self.outputs if c.difference]
        other = "the reference's" if wrong else "the whole run's when it is computed in pieces"
        if self.failure is self.microbatch:
            other = "the whole batch's when it is computed a microbatch at a time"
        details = [str(difference)]
        if error is not None:
            details.append(f"the relative error is {error:.2g}, and the tolerance {allowed:.2g}")
        if later := [quote(c.tensor) + (f" by {c.error:.2g}" if c.error else "") for c in wrong if c.tensor != name]:
            details.append(f"outputs that differ after it: {listing(later)}")
        if str(self.runs[-1]):
            details.append(f"in a run with {self.runs[-1]}")
        cause = f"tensor {quote(name)} differs from {other}"
        raise Error(cause, details=details, hint=self.hint).within(str(self.graph.producers[name]))


def verify(
    graph: Graph, against: Graph | None = None, *, seed: int = 0, random_weights: bool = False, dropout: bool = True
) -> Verdict:
    """Run a graph whole and piece by piece, and compare it with `against` if that is given.

    Each model runs on its own values, takes those that it lacks from the other, and draws the rest from `seed`.
    With `random_weights`, every weight is drawn. Without `dropout`, dropout is the identity.

    Raises `CannotRun` for a model that is too large or cannot be computed, and `Error` for two models
    whose inputs, weights or outputs do not match.
    """
    graphs = [graph] if against is None else [graph, against]
    if random_weights:
        graphs = list(map(without_weights, graphs))
    check = _Check(graphs, seed, dropout)
    if against is not None:
        check_interfaces(*check.trials.sizing.bind(check.trials.first.dims))
        check.verdict = replace(check.verdict, unmatched=tuple(unmatched(graph, against)))
    for trial in check.trials:
        if not check.passes(trial):
            return check.verdict
    if not check.verdict.runs:
        raise check.refusals[0][1]
    differences = stored_differences(graphs) if against is not None else {}
    for place in list(dict.fromkeys(differences.values()))[:_MOST_AIMED]:
        if not all(map(check.passes, check.trials.aimed_at(place))):
            return check.verdict
    if differences:
        if not all(map(check.passes, check.trials.more())):
            return check.verdict
        check.note(f"The models store other numbers in {listing(map(quote, differences), 3)}, yet no output showed it.")
    return check.finish()


class _Check:
    """A verdict in the making. The model is the first of `graphs`, and the reference the second."""

    def __init__(self, graphs: Sequence[Graph], seed: int, dropout: bool) -> None:
        self.trials, self._seed = Trials(graphs), seed
        self.verdict = Verdict(self.trials.sizing.bind(self.trials.first.dims)[0], seed, self.trials.first.dims)
        #: The trials that could not be run.
        self.refusals: list[tuple[Trial, CannotRun]] = []
        self._finite: dict[str, bool] = {}
        dropping = list(map(has_dropout, graphs))
        self._one_drops = dropout and any(dropping) and not all(dropping)
        # An export is the model in one mode. One without dropout is for inference, and so is what it is held to.
        if self._one_drops and all(bool(g.metadata) != drops for g, drops in zip(graphs, dropping, strict=True)):
            dropout = self._one_drops = False
            self.note("Dropout is off in both models, since one was exported for inference.")
        self._random = generators(graphs, seed, dropout=dropout)

    def note(self, text: str) -> None:
        self.verdict = replace(self.verdict, notes=tuple(dict.fromkeys((*self.verdict.notes, text))))

    def passes(self, trial: Trial) -> bool:
        """Make one run. If it fails on inputs that the reference cannot take either, it is set aside."""
        graphs = self.trials.sizing.bind(trial.dims)
        try:
            check_budget(graphs)
        except CannotRun as error:
            raise _with_sizes(error, trial) from None
        try:
            self._run(trial, graphs)
        except CannotRun as error:
            if trial.needed or isinstance(error, Unsupported) or self._reference_runs(trial, graphs):
                raise _with_sizes(error, trial) from None
            self.refusals.append((trial, _with_sizes(error, trial)))
        except MemoryError:
            raise CannotRun("the run ran out of memory", hint="make the model smaller with --set or --dim") from None
        return self.verdict.ok

    def _reference_runs(self, trial: Trial, graphs: Sequence[Graph]) -> bool:
        try:
            return len(graphs) > 1 and bool(self._sides(graphs, trial.draw)[0][1].run().outputs())
        except CannotRun:
            return False

    def _sides(self, graphs: Sequence[Graph], draw: Draw) -> tuple[list[Runnable], tuple[Origins, ...]]:
        drawn = SeededValues(*reversed(graphs), seed=self._seed, draw=draw)
        pairs = zip(graphs, graphs[::-1] if len(graphs) > 1 else [None], strict=True)
        supplies = [Supply(graph, other, drawn, vary_defaults=draw.number > 0) for graph, other in pairs]
        return list(map(Runnable, graphs, supplies, self._random)), tuple(supply.origins() for supply in supplies)

    def _run(self, trial: Trial, graphs: Sequence[Graph]) -> None:
        (model, *references), origins = self._sides(graphs, trial.draw)
        verdict = replace(self.verdict, runs=(*self.verdict.runs, trial), origins=origins)
        failed = replace(verdict, graph=model.graph, dims=trial.dims)
        new_sizes = all(run.dims != trial.dims for run in self.verdict.runs)
        run, pieces = model.run(), []
        for step in run:
            if not new_sizes or not is_in_pieces(run.graph, step.node):
                continue
            for comparison in check_pieces(run.graph, step, self._seed):
                pieces.append(comparison)
                if comparison.difference:
                    self.verdict = replace(failed, pieces=tuple(pieces), failure=comparison)
                    return
        verdict = replace(verdict, pieces=_worst_of_each(verdict.pieces, pieces))
        self._note_finite(run.arrays)
        if model.graph.plan and not self.verdict.runs:
            others = self._sides(graphs, Draw(number=1))[0][0].values
            verdict = replace(verdict, microbatch=check_microbatches(model.graph, model.values, others))
            if verdict.microbatch and verdict.microbatch.difference:
                self.verdict = replace(verdict, failure=verdict.microbatch)
                return
        self.verdict = self._compared(verdict, trial, model, run.arrays, references[0]) if references else verdict

    def _compared(
        self, verdict: Verdict, trial: Trial, model: Runnable, found: Mapping[str, Array], reference: Runnable
    ) -> Verdict:
        try:
            expected = reference.run().outputs()
        except Error as error:
            raise error.within("the reference") from None
        outputs, tie = compare_outputs(model, found, reference, expected)
        if any(comparison.difference for comparison in outputs):
            failure = first_difference(model, reference, outputs)
            hint = self._hint(model.graph, reference.graph, failure, verdict.origins)
            return replace(verdict, graph=model.graph, dims=trial.dims, outputs=outputs, failure=failure, hint=hint)
        if tie is not None and not any(note.startswith("Rounding") for note in verdict.notes):
            note = (
                f"Rounding tips a tie at node {quote(tie)}. With ties decided alike, the outputs are within tolerance."
            )
            verdict = replace(verdict, notes=(*verdict.notes, note))
        return replace(verdict, outputs=_worst_of_each(verdict.outputs, outputs))

    def _hint(self, graph: Graph, against: Graph, failure: Comparison, origins: Sequence[Origins]) -> str | None:
        if self._one_drops:
            return "only one of the models has dropout; --no-dropout compares them as in inference"
        if graph.producers[failure.tensor].op.name == "weight":
            return "the models store other weights; --random-weights compares their structure alone"
        alone = self.verdict.unmatched
        fed = {node.outputs[0].name for node in (*graph.nodes, *against.nodes) if node.op.name == "input"}
        inputs = [name for name in alone if name in fed]
        if inputs or (alone and any(origin.drawn for origin in origins)):
            return f"values go by name, and only one of the models reads {listing(map(quote, inputs or alone), 6)}"
        return None

    def _note_finite(self, outputs: Mapping[str, Array]) -> None:
        for name, array in outputs.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
                self._finite[name] = self._finite.get(name, False) or bool(np.isfinite(array).any())

    def finish(self) -> Verdict:
        """The verdict of a check that has passed, with all that it left untried."""
        if blank := [quote(name) for name, finite in self._finite.items() if not finite]:
            warnings.warn(f"no element of {listing(blank)} is finite, so agreement there shows little", Notice, 3)
        if self.refusals:
            trial, error = self.refusals[0]
            cause = ": ".join([*error.places, error.cause])
            count = counted(len(self.refusals), "run")
            where = f"with {trial}, " if str(trial) else ""
            self.note(f"{count} could not be made; {where}{cause}")
        return replace(self.verdict, notes=(*self.verdict.notes, *self.trials.notes))


def _with_sizes(error: CannotRun, trial: Trial) -> CannotRun:
    if trial.dims:
        why = ", to pass a limit that only one of the models has" if trial.needed else ""
        error.details.append(f"the sizes chosen were {trial}{why}; --dim gives others")
    return error


def _worst_of_each(earlier: Sequence[Comparison], later: Sequence[Comparison]) -> tuple[Comparison, ...]:
    found = {comparison.tensor: comparison for comparison in earlier}
    for comparison in later:
        found[comparison.tensor] = worst([found.get(comparison.tensor, comparison), comparison])
    return tuple(found.values())
