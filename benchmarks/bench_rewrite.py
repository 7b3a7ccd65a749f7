"""How rewriting scales with the number of layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, call, ffcli
from ffcli.formats.source import Source
from ffcli.ir.graph import Graph
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.simplify import simplify
from ffcli.rewrite.substitute import substitute

FEW, MANY = 20, 200


def llama(layers: int) -> Graph:
    return Source("llama", {"num_hidden_layers": layers}).load()


def rows(folder: Path) -> Iterator[Row]:
    whole = [llama(MANY), llama(FEW)]
    decomposed = list(map(decompose_ops, whole))
    passes: list[tuple[str, Callable[[Graph], Graph], list[Graph]]] = [
        ("`decompose-ops`", decompose_ops, whole),
        ("`simplify`", simplify, decomposed),
        ("`recognize`", partial(substitute, rules=["recognize"]), decomposed),
        ("`algebraic`", partial(substitute, rules=["algebraic"]), whole),
        ("`parallelize` and `redistribute`", partial(substitute, rules=["parallelize", "redistribute"]), whole),
    ]
    for name, rewrite, graphs in passes:
        large, small = (call(partial(rewrite, graph)) for graph in graphs)
        yield Row(f"{name} on llama, {MANY} / {FEW} layers, the rewriting alone: time", large, small, "s", at_most=13)
    many, few = (ffcli("decompose-ops", "llama", "--set", f"num_hidden_layers={n}") for n in (MANY, FEW))
    what = f"`ffcli decompose-ops llama`, {MANY} / {FEW} layers"
    yield Row(f"{what}: time", many.seconds, few.seconds, "s", at_most=13)
    yield Row(f"{what}: memory", many.peak_bytes / 1e6, few.peak_bytes / 1e6, "MB", at_most=13)
