"""Flags for Megatron-LM's `pretrain_gpt.py`. Those that describe the model and the data are the user's own."""

from __future__ import annotations

from collections.abc import Iterator

from ffcli.formats.trainers.job import Job, Settings

VERSION = "0.21.0"


def obstacles(job: Job) -> Iterator[str]:
    """Why Megatron-LM cannot run a plan."""
    choices, workload = job.choices, job.workload
    yield from job.layer_obstacles(copies_key_heads=True)
    if job.has_experts and choices.tensor > 1 and not choices.sequence_parallel:
        yield "Its experts need sequence parallelism with a tensor axis. Plan with `--pin sequence_parallel=true`."
    if choices.shard_weights and choices.pipeline > 1:
        yield "It shards weights only with no pipeline. Plan with `--pin shard_weights=false`."
    if choices.is_hybrid and choices.expert > choices.tensor * job.shard_group:
        yield f"A shard group must hold whole groups of experts. Plan with `--pin shard_group={choices.replicas}`."
    if workload.precision == "bf16":
        yield "It always keeps master weights, which the plan does not count. Plan with `--precision mixed`."
    if workload.optimizer == "adam8bit" and job.shard_group == 1 < choices.replicas:
        yield "Only its distributed optimizer has 8-bit moments. Plan with `--pin shard_optimizer=true`."
    if workload.optimizer == "sgd" and job.shard_group > 1 and not choices.shard_weights:
        yield "Its distributed optimizer is for Adam. Plan with `--pin shard_optimizer=false`."
    if workload.loss == "chunked":
        yield "Its loss holds all of a microbatch's logits. Plan with `--loss cross-entropy`."
    if workload.lora:
        yield "It has no flag for LoRA. Plan without `--lora`."


def settings(job: Job) -> Settings:
    """The data-parallel degree has no flag: it is what the others leave of the devices."""
    choices = job.choices
    flags: dict[str, object] = {
        "tensor-model-parallel-size": choices.tensor,
        "pipeline-model-parallel-size": choices.pipeline,
        "global-batch-size": job.batch,
        "micro-batch-size": choices.microbatch,
        "seq-length": job.length,
    }
    if len(set(job.layers)) > 1:
        flags["pipeline-model-parallel-layout"] = "E" + "|".join(f"t*{n}" if n else "" for n in job.layers) + "L"
    elif choices.interleave > 1:
        flags["num-virtual-stages-per-pipeline-rank"] = choices.interleave
    if choices.context > 1:
        flags["context-parallel-size"] = choices.context
        flags["cp-comm-type"] = "a2a" if choices.context_style == "ulysses" else "p2p"
    if job.has_experts:
        flags["expert-model-parallel-size"] = choices.expert
        flags["expert-tensor-parallel-size"] = choices.tensor if job.slices_experts else 1
        flags["moe-token-dispatcher-type"] = "alltoall"
    if choices.sequence_parallel:
        flags["sequence-parallel"] = None
    if choices.tensor_overlap:
        flags["tp-comm-overlap"] = None
    if choices.recompute != "none":
        flags["recompute-granularity"] = choices.recompute
    if choices.recompute == "full":
        flags |= {"recompute-method": "uniform", "recompute-num-layers": 1}
    if not choices.flash_attention:
        flags["attention-backend"] = "unfused"
    flags |= _sharding(job) | _workload(job)

    uses_fsdp = "use-megatron-fsdp" in flags
    notes = job.notes("megatron")
    if uses_fsdp:
        notes.append("Its FSDP refuses to start if CUDA_DEVICE_MAX_CONNECTIONS is 1.")
    needs_one_connection = not uses_fsdp and (choices.tensor > 1 or choices.context > 1)
    return Settings(flags, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if needs_one_connection else {}, notes)


def _sharding(job: Job) -> dict[str, object]:
    choices, flags = job.choices, dict[str, object]()
    if choices.replicas > 1:
        flags["overlap-grad-reduce"] = None
    if job.shard_group > 1 or job.workload.optimizer == "adam8bit":
        flags |= {"use-distributed-optimizer": None, **({"overlap-param-gather": None} if flags else {})}
    if 1 < job.shard_group < choices.replicas:
        flags["num-distributed-optimizer-instances"] = choices.replicas // job.shard_group
    if job.shard_group > 1 and choices.shard_weights:
        flags["use-megatron-fsdp"] = None
        flags |= {"data-parallel-sharding-strategy": "optim_grads_params", "ckpt-format": "fsdp_dtensor"}
        if job.workload.stack == "megatron" and job.workload.precision != "fp32":
            flags["megatron-fsdp-grad-comm-dtype"] = "bf16"
    return flags


def _workload(job: Job) -> dict[str, object]:
    workload, flags = job.workload, dict[str, object]()
    if workload.precision != "fp32":
        flags |= {"bf16": None, "accumulate-allreduce-grads-in-fp32": None}
    if workload.precision == "fp8":
        flags["fp8-format"] = "hybrid"
    if workload.optimizer == "sgd":
        flags["optimizer"] = "sgd"
    if workload.optimizer == "adam8bit":
        flags |= {"use-precision-aware-optimizer": None, "exp-avg-dtype": "fp8", "exp-avg-sq-dtype": "fp8"}
    if job.step.model.logits:
        flags["cross-entropy-loss-fusion"] = None
    return flags
