"""The JSON of `verify --backend torch`."""

from __future__ import annotations

from typing import Any

from ffcli.ir.graph import mesh_size
from ffcli.run.compare import Comparison
from ffcli.run.pytorch.traffic import Traffic
from ffcli.run.pytorch.verdict import TorchVerdict


def torch_fields(verdict: TorchVerdict) -> dict[str, Any]:
    return {
        "ok": verdict.ok,
        "backend": "torch",
        "seed": verdict.seed,
        "dims": dict(verdict.dims),
        "processes": mesh_size(verdict.graph.mesh),
        "transport": verdict.transport,
        "first_difference": verdict.failure and comparison_fields(verdict.failure),
        "collectives_agree": verdict.traffic_agrees,
        "collectives": list(map(_traffic, verdict.traffic)),
        "notes": list(verdict.notes),
        "outputs": list(map(comparison_fields, verdict.outputs)),
        "gradients": list(map(comparison_fields, verdict.gradients)),
    }


def comparison_fields(comparison: Comparison) -> dict[str, Any]:
    return {**comparison._asdict(), "error": comparison.error and float(f"{comparison.error:.2g}")}


def _traffic(row: Traffic) -> dict[str, Any]:
    return row._asdict() | {"priced": row.priced and row.priced._asdict(), "ran": row.ran._asdict()}
