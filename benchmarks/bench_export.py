"""`simplify` and `export-onnx` against onnxslim: the nodes that are left, and the time from file to bytes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnxslim

import ffcli
from benchmarks.deployed import EXPORTED_HERE, FROM_THE_HUB
from benchmarks.measure import Row
from ffcli.formats.onnx.export import export


def ours(path: Path) -> bytes:
    return export(ffcli.simplify(ffcli.load(path))).to_bytes()


def theirs(path: Path) -> bytes:
    slimmed: bytes = onnxslim.slim(onnx.load(path)).SerializeToString()
    return slimmed


def node_count(graph: onnx.GraphProto) -> int:
    return sum(1 + sum(node_count(attribute.g) for attribute in node.attribute) for node in graph.node)


def measured(simplifier: Callable[[Path], bytes], path: Path) -> tuple[int, float]:
    start = time.process_time()
    data = simplifier(path)
    seconds = time.process_time() - start
    return node_count(onnx.ModelProto.FromString(data).graph), seconds


def rows(folder: Path) -> Iterator[Row]:
    files = {name: model.file(folder) for name, model in (EXPORTED_HERE | FROM_THE_HUB).items()}
    for simplifier in (ours, theirs):  # what either imports on first use is not timed
        simplifier(next(iter(files.values())))
    nodes, seconds = [0, 0], [0.0, 0.0]
    for name, path in files.items():
        results = [measured(simplifier, path) for simplifier in (ours, theirs)]
        for side, (count, spent) in enumerate(results):
            nodes[side] += count
            seconds[side] += spent
        yield Row(f"nodes left of {name}, ffcli / onnxslim", results[0][0], results[1][0], "nodes", at_most=1)
    yield Row(f"nodes left of all {len(files)}, ffcli / onnxslim", nodes[0], nodes[1], "nodes", at_most=0.999)
    yield Row(
        f"simplifying and writing all {len(files)}, ffcli / onnxslim: time", seconds[0], seconds[1], "s", at_most=1
    )
