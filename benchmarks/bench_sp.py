"""How `sp-decompose` scales on plain DAGs."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measure import Row, Usage, ffcli

Edges = list[tuple[int, int]]


def diamonds(size: int) -> Edges:
    sides = ((0, 1), (0, 2), (1, 3), (2, 3))
    return [(top + u, top + v) for top in range(0, size - 3, 3) for u, v in sides]


def nested(size: int) -> Edges:
    """Each level runs the next one beside a single node, and has a shortcut that other paths imply."""
    edges = []
    for level in range((size - 1) // 3):
        start, side, end = 2 * level, 2 * level + 1, size - 1 - level
        edges += [(start, side), (side, end), (start, start + 2), (end - 1, end), (start, end)]
    return edges


def layered(size: int, width: int = 10) -> Edges:
    """Each node needs two of the layer before, which is not SP."""
    rng = random.Random(0)
    layer_before = lambda node: range((node // width - 1) * width, node // width * width)  # noqa: E731
    return [(source, node) for node in range(width, size) for source in rng.sample(layer_before(node), 2)]


def usage(folder: Path, shape: Callable[[int], Edges], size: int) -> Usage:
    rng = random.Random(0)
    nodes = [{"id": node, "cost": rng.randint(1, 100)} for node in range(size)]
    edges = [{"source": source, "target": target} for source, target in shape(size)]
    path = folder / "dag.json"
    path.write_text(json.dumps({"directed": True, "nodes": nodes, "edges": edges}))
    return ffcli("sp-decompose", path)


def rows(folder: Path) -> Iterator[Row]:
    for name, shape in (("a chain of diamonds", diamonds), ("deep nesting", nested)):
        large, small = usage(folder, shape, 100_000), usage(folder, shape, 10_000)
        what = f"`sp-decompose` of {name}, 100,000 / 10,000 nodes"
        yield Row(f"{what}: time", large.seconds, small.seconds, "s", at_most=13)
        yield Row(f"{what}: memory", large.peak_bytes / 1e6, small.peak_bytes / 1e6, "MB", at_most=13)
    large, small = usage(folder, layered, 10_000), usage(folder, layered, 1_000)
    what = "`sp-decompose` of a layered DAG that is not SP, 10,000 / 1,000 nodes: time"
    yield Row(what, large.seconds, small.seconds, "s", at_most=20)
