"""What a run of a plan on PyTorch found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ffcli.errors import Error
from ffcli.ir.graph import Graph
from ffcli.run.compare import Comparison
from ffcli.run.pytorch.traffic import Traffic
from ffcli.text import listing, quote

#: Both runs are in float64, but add in different orders, and the backward pass of a deep model magnifies that.
TOLERANCE = 1e-7


@dataclass(frozen=True)
class TorchVerdict:
    graph: Graph
    seed: int
    #: gloo or nccl.
    transport: str
    outputs: tuple[Comparison, ...]
    #: The last weight first, as the backward pass meets them.
    gradients: tuple[Comparison, ...]
    traffic: tuple[Traffic, ...]
    #: Weights whose gradient has no finite element, so that agreement shows little.
    blank: tuple[str, ...]
    #: The values chosen for the symbols that had none.
    dims: Mapping[str, int] = field(default_factory=dict)
    #: Where the run departs from the plan.
    notes: tuple[str, ...] = ()

    @property
    def failure(self) -> Comparison | None:
        return next((found for found in (*self.outputs, *self.gradients) if found.difference), None)

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def traffic_agrees(self) -> bool | None:
        """None where nothing was priced."""
        return (
            None
            if self.graph.plan is None or any(row.priced is None for row in self.traffic)
            else all(row.agrees for row in self.traffic)
        )

    def check(self) -> None:
        """Raise an `Error` that names the first output or gradient that differs, if one does."""
        if (failure := self.failure) is None:
            return
        what = "output" if failure in self.outputs else "the gradient of"
        details = [str(failure.difference)]
        if others := [quote(c.tensor) for c in self.gradients if c.difference and c is not failure]:
            details.append(f"gradients that differ after it: {listing(others, 6)}")
        cause = f"{what} {quote(failure.tensor)} differs from a single process's"
        raise Error(cause, details=details, hint="--backend numpy checks each node, and names the first that is wrong")
