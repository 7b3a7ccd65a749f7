"""Shapes, series-parallel structure, pictures and parallel plans for ML models.

These names and those of `ffcli.sp` are the whole public API. Each is imported on first use, which keeps
start-up short.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "1.1.0"

__all__ = [
    "Error",
    "Graph",
    "GraphBuilder",
    "ModelConfig",
    "Tensor",
    "cost",
    "decompose_ops",
    "diff",
    "extract",
    "load",
    "parallelize",
    "simplify",
    "sp",
    "sp_decompose",
    "substitute",
    "summary",
    "to_dot",
    "to_html",
    "to_json",
    "to_onnx",
    "to_svg",
    "to_v1",
    "transformers_names",
    "verify",
]

if TYPE_CHECKING:
    from ffcli import sp
    from ffcli.analysis.structure import decompose as sp_decompose
    from ffcli.analysis.transformers_names import transformers_names
    from ffcli.api import cost, parallelize
    from ffcli.builder.config import ModelConfig
    from ffcli.builder.layers import GraphBuilder
    from ffcli.errors import Error
    from ffcli.formats.diff_file import diff
    from ffcli.formats.graph_file import to_json
    from ffcli.formats.load import load
    from ffcli.formats.onnx.export import to_onnx
    from ffcli.formats.summary_file import summary
    from ffcli.formats.v1.writer import to_v1
    from ffcli.ir.graph import Graph
    from ffcli.ir.tensor import Tensor
    from ffcli.render.picture.export import to_dot, to_html, to_svg
    from ffcli.rewrite.decompose import decompose_ops
    from ffcli.rewrite.extract import extract
    from ffcli.rewrite.simplify import simplify
    from ffcli.rewrite.substitute import substitute
    from ffcli.run.pytorch.apply import apply_plan as apply_plan
    from ffcli.run.pytorch.interpreter.module import PlanModule as PlanModule
    from ffcli.run.verify import verify
else:
    _HOMES = {
        "Error": "errors:Error",
        "Graph": "ir.graph:Graph",
        "GraphBuilder": "builder.layers:GraphBuilder",
        "ModelConfig": "builder.config:ModelConfig",
        "PlanModule": "run.pytorch.interpreter.module:PlanModule",  # it needs torch, so `import *` leaves it out
        "Tensor": "ir.tensor:Tensor",
        "apply_plan": "run.pytorch.apply:apply_plan",  # it needs torch too
        "cost": "api:cost",
        "decompose_ops": "rewrite.decompose:decompose_ops",
        "diff": "formats.diff_file:diff",
        "extract": "rewrite.extract:extract",
        "load": "formats.load:load",
        "parallelize": "api:parallelize",
        "simplify": "rewrite.simplify:simplify",
        "sp": "sp:",
        "sp_decompose": "analysis.structure:decompose",
        "substitute": "rewrite.substitute:substitute",
        "summary": "formats.summary_file:summary",
        "to_dot": "render.picture.export:to_dot",
        "to_html": "render.picture.export:to_html",
        "to_json": "formats.graph_file:to_json",
        "to_onnx": "formats.onnx.export:to_onnx",
        "to_svg": "render.picture.export:to_svg",
        "to_v1": "formats.v1.writer:to_v1",
        "transformers_names": "analysis.transformers_names:transformers_names",
        "verify": "run.verify:verify",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'ffcli' has no attribute {name!r}")
        home, _, attribute = _HOMES[name].partition(":")
        module = import_module(f"ffcli.{home}")
        return getattr(module, attribute) if attribute else module

    def __dir__():
        return [*__all__, "__version__"]
