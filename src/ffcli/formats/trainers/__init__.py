"""A plan as settings for the trainers that people use. The manual says how each was checked."""

from __future__ import annotations

from typing import Any

from ffcli.formats.trainers import accelerate, megatron, torchtitan
from ffcli.formats.trainers.job import Job, Settings
from ffcli.ir.graph import Graph
from ffcli.step.step import Step

_TRAINERS = {"torchtitan": torchtitan, "megatron": megatron, "accelerate": accelerate}


def trainer_settings(plan: Graph, step: Step | None) -> dict[str, dict[str, Any]]:
    """For each trainer: the `version` checked, `flags`, `env` and `notes`. Where it cannot run the plan, no flags."""
    job = None if step is None else Job(plan, step)
    found = {}
    for name, trainer in _TRAINERS.items():
        obstacles = ["The graph has a mesh, but no plan."] if job is None else job.obstacles()
        if job is not None and not obstacles:
            obstacles = list(trainer.obstacles(job))
        settings = Settings(None, notes=obstacles) if obstacles or job is None else trainer.settings(job)
        found[name] = {"version": trainer.VERSION, **settings.as_json()}
    return found
