"""Flags for `accelerate launch`, with FSDP2. The training script is the user's own."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ffcli.formats.trainers.job import Job, Settings

VERSION = "1.16.0"


def obstacles(job: Job) -> Iterator[str]:
    """Why accelerate cannot run a plan."""
    choices = job.choices
    lacking = {
        "pipeline=1": (choices.pipeline > 1, "It trains with no pipeline."),
        "expert=1": (choices.expert > 1, "It has no axis for experts."),
        "sequence_parallel=false": (choices.sequence_parallel, "Its tensor parallelism keeps the sequence whole."),
        "loss_parallel=false": (choices.loss_parallel, "transformers gathers the logits."),
        "context_style=ring": (choices.context_style == "ulysses", "It has Ulysses only under DeepSpeed."),
        "recompute=full": (choices.recompute == "selective", "It recomputes whole layers or nothing."),
        "shard_weights=true": (
            job.shard_group == 1 and choices.replicas > 1 and choices.context * choices.tensor > 1,
            "It combines tensor and context parallelism only with FSDP.",
        ),
        "tensor=1": (choices.replicas == 1 < choices.tensor, "Its tensor parallelism needs FSDP beside it."),
    }
    for pin, (applies, cause) in lacking.items():
        if applies:
            yield f"{cause} Plan with `--pin {pin}`."
    if job.is_transformer:
        yield from job.head_obstacles(copies_key_heads=False)
    elif choices.tensor > 1:
        yield "Its tensor parallelism is that of transformers' models. Plan with `--pin tensor=1`."
    yield from job.fsdp_obstacles()
    if job.workload.precision == "fp8":
        yield "Its 8-bit products need a backend's own settings. Plan with `--precision mixed`."


def settings(job: Job) -> Settings:
    """`fsdp_plugin` has the arguments of `FullyShardedDataParallelPlugin` that no flag can give."""
    choices, workload = job.choices, job.workload
    flags: dict[str, object] = {
        "num_processes": job.devices,
        "num_machines": math.ceil(job.devices / job.devices_per_node),
        "mixed_precision": "bf16" if workload.precision == "mixed" else "no",
    }
    notes = job.notes("pytorch")
    dtype = "bfloat16" if workload.precision == "bf16" or workload.lora else "float32"
    notes.append(f"Load the model in {dtype}, and give each process batches of {choices.microbatch}.")
    more = {}
    if job.shard_group > 1:
        flags |= _fsdp(job)
        if workload.precision == "mixed":
            more["fsdp_plugin"] = {"mixed_precision_policy": {"param_dtype": "bfloat16", "reduce_dtype": "float32"}}
            notes.append(
                "By its flags alone it reduces gradients in bfloat16. For the float32 that was priced, give "
                "Accelerator a FullyShardedDataParallelPlugin with the MixedPrecisionPolicy in `fsdp_plugin`."
            )
        if not choices.shard_weights:
            notes.append("It cannot shard the optimizer alone. The nearest is FSDP that keeps the gathered weights.")
    else:
        if job.devices > 1:
            flags["multi_gpu"] = None
        if choices.recompute == "full":
            notes.append("Call the model's gradient_checkpointing_enable().")
    if choices.tensor > 1:
        notes.append("Load the model with transformers' tensor parallelism, on the accelerator's mesh.")
    if choices.context > 1:
        notes.append("Run each step within accelerator.maybe_context_parallel().")
    if workload.optimizer != "adam" or workload.lora or workload.loss == "chunked":
        notes.append(f"The script must supply the rest of what was priced: {workload}, loss {workload.loss}.")
    return Settings(flags, {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": str(job.microbatches)}, notes, more)


def _fsdp(job: Job) -> dict[str, object]:
    choices = job.choices
    flags: dict[str, object] = {
        "use_fsdp": None,
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if job.is_transformer else "SIZE_BASED_WRAP",
        "fsdp_reshard_after_forward": str(choices.shard_weights).lower(),
        "fsdp_activation_checkpointing": str(choices.recompute == "full").lower(),
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }
    replicate, shard = job.fsdp_degrees()
    if shard < job.devices:
        degrees = {"dp_replicate": replicate, "dp_shard": shard, "cp": choices.context, "tp": choices.tensor}
        flags["use_parallelism_config"] = None
        flags |= {f"parallelism_config_{axis}_size": degree for axis, degree in degrees.items()}
    return flags
