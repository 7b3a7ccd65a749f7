"""The numerical check: a graph's pieces against its whole, and its whole against another model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ffcli.errors import CannotRun, Error, Notice
from ffcli.ir.graph import Graph
from ffcli.lazy import Array
from ffcli.run.budget import check_budget
from ffcli.run.compare import Comparison
from ffcli.run.pieces import check_pieces, is_in_pieces
from ffcli.run.reference import Reference
from ffcli.run.sizing import bind_all
from ffcli.run.values import SeededValues
from ffcli.run.whole import Run
from ffcli.text import listing, quote


@dataclass(frozen=True)
class Verdict:
    """What `verify` found."""

    #: The graph that was run, with its symbols bound.
    graph: Graph
    seed: int
    #: The values chosen for the symbols that had none.
    dims: Mapping[str, int]
    #: Each tensor that was run in pieces, against the whole run's, as far as the first that differs.
    pieces: tuple[Comparison, ...]
    #: Each output against the reference's, if there was one.
    outputs: tuple[Comparison, ...]
    #: The first tensor that differs.
    failure: Comparison | None
    #: Inputs and weights that only one of two models reads.
    unmatched: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.failure is None

    def check(self) -> None:
        """Raise an `Error` that names the first tensor that differs, if one does."""
        if self.failure is None:
            return
        name, error, allowed, difference = self.failure
        other = "the reference's" if self.outputs else "the whole run's when it is computed in pieces"
        details = [str(difference)]
        if error is not None:
            details.append(f"the relative error is {error:.2g}, and the tolerance {allowed:.2g}")
        if wrong := [quote(c.tensor) for c in self.outputs if c.difference and c.tensor != name]:
            details.append(f"outputs that differ after it: {listing(wrong)}")
        hint = f"values go by name, and only one of the models reads {listing(map(quote, self.unmatched), 6)}"
        cause = f"tensor {quote(name)} differs from {other}"
        raise Error(cause, details=details, hint=hint if self.unmatched else None).within(
            str(self.graph.producers[name])
        )


def verify(graph: Graph, against: Graph | None = None, *, seed: int = 0) -> Verdict:
    """Run a graph on seeded values, whole and piece by piece, and compare it with `against` if that is given.

    Raises `CannotRun` for a model that is too large or cannot be computed, and `Error` for two models
    whose inputs, weights or outputs do not match.
    """
    graphs, dims = bind_all([graph] if against is None else [against, graph])
    graph, values = graphs[-1], SeededValues(*graphs, seed=seed)
    reference = None if against is None else Reference(graph, graphs[0], values)
    check_budget(graphs, reference.waiting_elements() if reference else 0)

    run = Run(graph, values)
    pieces: list[Comparison] = []
    try:
        for step in run:
            for comparison in check_pieces(graph, step, seed) if is_in_pieces(graph, step.node) else ():
                pieces.append(comparison)
                if comparison.difference:
                    return Verdict(graph, seed, dims, tuple(pieces), (), comparison)
            if reference:
                run.arrays.update({t.name: reference.meet(t.name, run.arrays[t.name]) for t in step.node.outputs})
    except CannotRun as error:
        if dims:
            chosen = listing(f"{name}={size}" for name, size in dims.items())
            error.details.append(f"the sizes chosen were {chosen}; --dim gives others")
        raise
    except MemoryError:
        raise CannotRun("the run ran out of memory", hint="make the model smaller with --set or --dim") from None
    _warn_if_vacuous(run.arrays)
    if reference is None:
        return Verdict(graph, seed, dims, tuple(pieces), (), None)
    outputs = tuple(reference.comparisons[name] for name in dict.fromkeys(graph.outputs))
    return Verdict(graph, seed, dims, tuple(pieces), outputs, reference.first_difference(), (*reference.unmatched(),))


def _warn_if_vacuous(outputs: Mapping[str, Array]) -> None:
    floats = {name: a for name, a in outputs.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f" and a.size}
    if blank := [quote(name) for name, array in floats.items() if not np.isfinite(array).any()]:
        warnings.warn(f"no element of {listing(blank)} is finite, so agreement there shows little", Notice, 3)
