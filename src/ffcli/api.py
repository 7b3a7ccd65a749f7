"""The public functions that join several layers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.formats.source import Source
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.graph import Graph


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
    values = {name: to_dim(value) for name, value in (dims or {}).items()}
    return Source(model, settings or {}, values, shapes, strict).load()
