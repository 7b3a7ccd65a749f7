"""The JSON that `verify` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ffcli.formats.json_layout import layout_json
from ffcli.ir.graph import mesh_size

if TYPE_CHECKING:
    from ffcli.run.compare import Comparison
    from ffcli.run.pytorch.verification.verdict import TorchVerdict, Traffic
    from ffcli.run.verify import Verdict


def numpy_json(verdict: Verdict) -> str:
    """The result of a check in NumPy."""
    own = {
        "runs": [{"dims": dict(run.dims), "scale": run.draw.scale} for run in verdict.runs],
        "weights": {
            side: origins._asdict() for side, origins in zip(("model", "reference"), verdict.origins, strict=False)
        },
        "tensors_in_pieces": len(verdict.pieces),
        "microbatch": verdict.microbatch and _comparison(verdict.microbatch),
        "notes": list(verdict.notes),
    }
    return _json(verdict, "numpy", own)


def torch_json(verdict: TorchVerdict) -> str:
    """The result of a check in PyTorch's processes, with its collectives and gradients."""
    own = {
        "processes": mesh_size(verdict.graph.mesh),
        "transport": verdict.transport,
        "collectives_agree": verdict.traffic_agrees,
        "collectives": list(map(_traffic, verdict.traffic)),
        "notes": list(verdict.notes),
        "gradients": list(map(_comparison, verdict.gradients)),
    }
    return _json(verdict, "torch", own)


def _json(verdict: Verdict | TorchVerdict, backend: str, own: dict[str, Any]) -> str:
    return layout_json(
        {
            "ok": verdict.ok,
            "backend": backend,
            "seed": verdict.seed,
            "dims": dict(verdict.dims),
            **own,
            "outputs": list(map(_comparison, verdict.outputs)),
            "first_difference": verdict.failure and _comparison(verdict.failure),
        }
    )


def _comparison(comparison: Comparison) -> dict[str, Any]:
    error, tolerance = (x and float(f"{x:.2g}") for x in (comparison.error, comparison.tolerance))
    return {**comparison._asdict(), "error": error, "tolerance": tolerance}


def _traffic(row: Traffic) -> dict[str, Any]:
    return row._asdict() | {"priced": row.priced and row.priced._asdict(), "ran": row.ran._asdict()}
