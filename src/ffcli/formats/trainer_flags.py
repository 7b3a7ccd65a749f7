"""The flags that ask torchtitan and Megatron-LM for a plan's layout. The manual has the sources of their names."""

from __future__ import annotations

from typing import Any

from ffcli.plan.choices import Choices
from ffcli.run.pytorch.spread import Spread

#: Flags with their values (None for one that takes none), and what the flags cannot say.
_Request = tuple[dict[str, object], list[str]]

_OWN_CUTS = "It chooses where stages end by itself, and may not cut where the plan does."


def trainer_flags(spread: Spread) -> dict[str, Any]:
    """For each trainer, `flags` and `notes`. Where the layout is not a plain one, `flags` is null."""
    trainers = {"torchtitan": _torchtitan, "megatron": _megatron}
    if obstacle := _obstacle(spread):
        return {name: {"flags": None, "notes": [obstacle]} for name in trainers}
    found = {}
    for name, request in trainers.items():
        flags, notes = request(spread.choices, spread.program.batch.size)
        spelt = [f"--{flag}" if value is None else f"--{flag}={value}" for flag, value in flags.items()]
        found[name] = {"flags": spelt, "notes": notes + [_OWN_CUTS] * (spread.choices.pipeline > 1)}
    return found


def _obstacle(spread: Spread) -> str | None:
    if not spread.is_plan:
        return "The graph has a mesh, but no plan."
    if spread.choices.branches:
        return "The plan runs branches side by side, which is not a pipeline."
    if spread.choices.mixed and spread.choices.tensor > 1:
        return "The plan uses its tensor axis freely; `--pin mixed=false` asks for plain tensor parallelism."
    return None


def _torchtitan(choices: Choices, batch: int) -> _Request:
    sharded = choices.data > 1 and (choices.shard_weights or choices.shard_optimizer)
    flags: dict[str, object] = {
        "parallelism.data_parallel_replicate_degree": 1 if sharded else choices.data,
        "parallelism.data_parallel_shard_degree": choices.data if sharded else 1,
        "parallelism.tensor_parallel_degree": choices.tensor,
        "parallelism.pipeline_parallel_degree": choices.pipeline,
        "training.global_batch_size": batch,
        # It accumulates gradients over local batches, and only a pipeline cuts those into microbatches.
        "training.local_batch_size": batch // choices.data if choices.pipeline > 1 else choices.microbatch,
        "activation_checkpoint.mode": choices.recompute,
    }
    notes = []
    if sharded:
        flags["parallelism.fsdp_reshard_after_forward"] = "always" if choices.shard_weights else "never"
    if sharded and not choices.shard_weights:
        notes.append("It cannot shard the optimizer alone. The nearest is FSDP that keeps the gathered weights.")
    if choices.tensor > 1 and not choices.sequence_parallel:
        flags["parallelism.no-enable-sequence-parallel"] = None
    if choices.pipeline > 1:
        flags["parallelism.pipeline_parallel_schedule"] = "Interleaved1F1B" if choices.interleave > 1 else "1F1B"
        flags["parallelism.pipeline_parallel_microbatch_size"] = choices.microbatch
    if choices.interleave > 1:
        count = choices.pipeline * choices.interleave
        notes.append(f"Set --parallelism.pipeline_parallel_layers_per_stage so that there are {count} stages.")
    if choices.recompute == "selective":
        notes.append("Its selective checkpointing has its own policy, where the plan recomputes attention alone.")
    return flags, notes


def _megatron(choices: Choices, batch: int) -> _Request:
    """The data-parallel degree has no flag: it is what the other two leave of the devices."""
    flags: dict[str, object] = {
        "tensor-model-parallel-size": choices.tensor,
        "pipeline-model-parallel-size": choices.pipeline,
        "global-batch-size": batch,
        "micro-batch-size": choices.microbatch,
    }
    if choices.interleave > 1:
        flags["num-virtual-stages-per-pipeline-rank"] = choices.interleave
    if choices.sequence_parallel:
        flags["sequence-parallel"] = None
    if choices.data > 1 and (choices.shard_optimizer or choices.shard_weights):
        flags["use-distributed-optimizer"] = None
    if choices.data > 1 and choices.shard_weights:
        flags["use-megatron-fsdp"] = None
        flags |= {"data-parallel-sharding-strategy": "optim_grads_params", "ckpt-format": "fsdp_dtensor"}
    if choices.recompute != "none":
        flags["recompute-granularity"] = choices.recompute
    if choices.recompute == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    return flags, []
