"""Models that are code: the modules of `ffcli_models`, and any that other packages name as `ffcli.models` entry points.

Each is a module with a `Config` (a `ModelConfig`) and a function `build(config) -> Graph`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from ffcli.ir.graph import Graph

if TYPE_CHECKING:
    from ffcli_models.parts.family import Family

_PACKAGE = "ffcli_models"
_GROUP = "ffcli.models"


@cache
def built_in_models() -> Mapping[str, EntryPoint]:
    """Every model that can be given by name, in alphabetical order. None is imported until its `load` is called."""
    models = {entry.name: entry for entry in [*entry_points(group=_GROUP), *_own_models()]}
    return dict(sorted(models.items()))


def build_model(name: str, settings: Mapping[str, Any]) -> Graph:
    """A built-in's graph, with `settings` in place of its defaults."""
    module = built_in_models()[name].load()
    graph: Graph = module.build(module.Config().updated(settings))
    return graph


@cache
def hugging_face_families() -> Mapping[str, Family]:
    """The families of transformers that one of our own built-ins stands for, by `model_type`."""
    families = {}
    for entry in _own_models():
        for family in getattr(entry.load(), "FAMILIES", ()):
            families[family.model_type] = replace(family, model=entry.name)
    return families


def _own_models() -> list[EntryPoint]:
    modules = pkgutil.iter_modules(import_module(_PACKAGE).__path__)
    return [EntryPoint(module.name, f"{_PACKAGE}.{module.name}", _GROUP) for module in modules if not module.ispkg]
