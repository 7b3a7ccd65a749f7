"""The leaves of a picture, with nothing in them of what they were made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

#: How a tensor is spread over devices, as far as the stroke of its edges tells.
Spread: TypeAlias = Literal["whole", "pieces", "sums"]


class Port(NamedTuple):
    """One output, as its edges are labelled."""

    lines: tuple[str, ...] = ()
    spread: Spread = "whole"


@dataclass(frozen=True, eq=False)
class Face:
    """What a step shows below its name. Two steps share one only if they compute the same thing."""

    operator: str
    family: str
    notes: tuple[str, ...] = ()
    ports: tuple[Port, ...] = (Port(),)

    @property
    def lines(self) -> tuple[str, ...]:
        """The operator, unless the notes spell it out, and the notes."""
        return (
            self.notes
            if self.notes and self.notes[-1].startswith(f"{self.operator} ")
            else (self.operator, *self.notes)
        )


class Read(NamedTuple):
    """An output of the step with the index `source`."""

    source: int
    port: int = 0


class Step(NamedTuple):
    """A node, with the nodes that are drawn inside it."""

    name: str
    face: Face
    reads: tuple[Read, ...]
    #: The names of the graph's nodes that it stands for, its own first.
    nodes: tuple[str, ...]
    scope: tuple[str, ...] = ()
    #: The ports that are outputs of the model.
    results: tuple[int, ...] = ()
    #: None unless the graph has a pipeline.
    stage: int | None = None


def reordered(steps: Sequence[Step], order: Sequence[int]) -> list[Step]:
    """The steps in another order. An index that comes twice makes a copy, which nothing reads."""
    place = {old: new for new, old in reversed(list(enumerate(order)))}
    moved = (steps[old] for old in order)
    return [step._replace(reads=tuple(Read(place[source], port) for source, port in step.reads)) for step in moved]


def short_name(name: str, scope: Sequence[str]) -> str:
    """A name without the parts at its front that the boxes around it already spell. A bare number keeps one."""
    for part in scope:
        rest = name.lstrip("./")
        tail = rest[len(part) + 1 :]
        if rest.startswith((f"{part}.", f"{part}/")) and tail and not tail.isdigit():
            name = tail
    return name
