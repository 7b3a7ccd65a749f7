"""Inference of parallel shapes and mappings, whose cost must not grow with the number of pieces."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, call
from ffcli import Graph, GraphBuilder


def model(side: int, on_mesh: bool) -> Graph:
    """Megatron MLPs on side x side devices. Each has its own width, so that none is answered from a cache."""
    b = GraphBuilder(mesh={"data": side, "tensor": side} if on_mesh else None)
    data, tensor = ({"mesh_axes": [axis]} if on_mesh else {} for axis in ("data", "tensor"))
    x = b.repartition(b.input(["batch", "seq", 1024]), 0, side, **data)
    for layer in range(1, 151):
        hidden = b.linear(b.layer_norm(b.replicate(x, side, **tensor)), 4096 * layer)
        x = b.reduction(b.linear(b.gelu(hidden), 1024 + 32 * layer), side, **tensor)
    return b.build(x)


def rows(folder: Path) -> Iterator[Row]:
    for on_mesh, how in ((True, "on a mesh"), (False, "by degrees alone")):
        many, few = (call(partial(model, side, on_mesh)) for side in (32, 2))
        yield Row(f"parallel inference {how}: 1,024 devices against 4", many, few, "s", at_most=1.5)
