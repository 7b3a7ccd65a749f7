"""The sentences above a picture: what it is of, how it is spread over devices, and what its SP method did."""

from __future__ import annotations

from collections.abc import Iterator

from ffcli.analysis.structure import has_work
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph, mesh_size
from ffcli.render.picture.outline import Outline
from ffcli.sp import Comparison, Decomposition
from ffcli.text import counted
from ffcli.units import spell_bytes, spell_count, spell_seconds


def heading(outline: Outline) -> str:
    return outline.graph.name if outline.graph else "DAG"


def captions(outline: Outline) -> Iterator[str]:
    if outline.graph:
        yield from _devices(outline.graph)
    if outline.decomposition:
        yield from _method(outline.decomposition)
        if outline.graph and not has_work(outline.graph):
            yield "each node costs 1, since not every size is known"


def _devices(graph: Graph) -> Iterator[str]:
    if graph.mesh:
        axes = " x ".join(f"{name} {size}" for name, size in graph.mesh)
        yield f"mesh of {counted(mesh_size(graph.mesh), 'device')}: {axes}"
    seconds, peak = ((graph.plan or FrozenMap()).get(key) for key in ("step_seconds", "peak_bytes"))
    if isinstance(seconds, int | float) and isinstance(peak, int | float):
        yield f"estimated: {spell_seconds(seconds)} a step, {spell_bytes(peak)} on the fullest device"


def _method(result: Decomposition) -> Iterator[str]:
    added = f", {counted(len(result.added_orderings), 'barrier')} added" if result.method == "synchronize" else ""
    yield f"series-parallel structure: {result.method}{added}"
    yield _compared("critical path", result.critical_path)
    yield _compared("work", result.work)
    if result.witness:
        yield "the witness has the paths a → c, a → d, b → d and no other"


def _compared(what: str, measure: Comparison) -> str:
    graph, tree = (f"{value:,.10g}" if value < 1e7 else spell_count(value) for value in measure)
    change = f" ({measure.tree / measure.graph - 1:+.1%})" if measure.graph and measure.tree != measure.graph else ""
    return f"{what}: {graph} in the graph, {tree} in the tree{change}"
