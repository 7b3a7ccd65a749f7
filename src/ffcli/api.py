"""The public functions that join several layers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.formats.source import Source
from ffcli.ir.dim_syntax import to_dim, to_symbol_name
from ffcli.ir.graph import Graph
from ffcli.plan import DEFAULT_BUDGET


def load(
    model: str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    strict: bool = False,
) -> Graph:
    """Read a built-in or a file of any supported format. The options are `--set`, `--dim` and so on."""
    shapes = {name: tuple(map(to_dim, shape)) for name, shape in (input_shapes or {}).items()}
    values = {to_symbol_name(name): to_dim(value) for name, value in (dims or {}).items()}
    return Source(model, settings or {}, values, shapes, strict).load()


def parallelize(
    model: Graph,
    machine: str | os.PathLike[str],
    *,
    pins: Mapping[str, Any] | None = None,
    budget: int = DEFAULT_BUDGET,
) -> Graph:
    """A plan for training `model` on a machine such as `"h100:64"` or a machine file. Its figures are in `.plan`."""
    from ffcli.formats.machine_file import load_machine
    from ffcli.plan import planner
    from ffcli.plan.choices import Pins

    return planner.parallelize(model, load_machine(machine), Pins.parse(dict(pins or {}), "choice"), budget).plan


def cost(plan: Graph, machine: str | os.PathLike[str] | None = None) -> Graph:
    """A plan priced again, on its own machine or on another with as many devices."""
    from ffcli.formats.machine_file import load_machine
    from ffcli.plan import pricing

    return pricing.cost(plan, None if machine is None else load_machine(machine))
