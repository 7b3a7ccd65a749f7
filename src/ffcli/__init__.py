"""Shapes, series-parallel structure, pictures and parallel plans for ML models.

This is the whole public API. Each name is imported on first use, which keeps start-up short.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "1.0.0"

if TYPE_CHECKING:
    from ffcli.api import load as load
    from ffcli.builder.config import ModelConfig as ModelConfig
    from ffcli.builder.layers import GraphBuilder as GraphBuilder
    from ffcli.errors import Error as Error
    from ffcli.formats.graph_file import to_json as to_json
    from ffcli.ir.graph import Graph as Graph
    from ffcli.ir.tensor import Tensor as Tensor

_HOMES = {
    "Error": "errors",
    "Graph": "ir.graph",
    "GraphBuilder": "builder.layers",
    "ModelConfig": "builder.config",
    "Tensor": "ir.tensor",
    "load": "api",
    "to_json": "formats.graph_file",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ffcli' has no attribute {name!r}")
    return getattr(import_module(f"ffcli.{_HOMES[name]}"), name)
