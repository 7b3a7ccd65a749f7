"""Models that are code: the built-ins, and any that other packages add to the `ffcli.models` entry points.

An entry point names a module with a `Config` (a `ModelConfig`) and a function `build(config) -> Graph`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ffcli.ir.graph import Graph


@cache
def built_in_models() -> Mapping[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group="ffcli.models"), key=lambda e: e.name)}


def build_model(name: str, settings: Mapping[str, Any]) -> Graph:
    module = built_in_models()[name].load()
    graph: Graph = module.build(module.Config().updated(settings))
    return graph
