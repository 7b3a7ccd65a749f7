"""A recipe for torchtitan. It takes no setting as a flag: its flags name a Python function that returns them all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ffcli.formats.trainers.job import Job, Settings

VERSION = "0.4.0"
MODULE, FUNCTION = "ffcli_recipe", "plan"

#: Its models, by their number of layers, vocabulary and hidden size.
_FLAVORS = {
    (16, 128256, 2048): ("llama3", "1B"),
    (28, 128256, 3072): ("llama3", "3B"),
    (32, 128256, 4096): ("llama3", "8B"),
    (80, 128256, 8192): ("llama3", "70B"),
    (126, 128256, 16384): ("llama3", "405B"),
    (28, 151936, 1024): ("qwen3", "0.6B"),
    (28, 151936, 2048): ("qwen3", "1.7B"),
    (36, 151936, 2560): ("qwen3", "4B"),
    (36, 151936, 4096): ("qwen3", "8B"),
    (40, 151936, 5120): ("qwen3", "14B"),
    (64, 151936, 5120): ("qwen3", "32B"),
    (48, 151936, 2048): ("qwen3", "30B-A3B"),
    (94, 151936, 4096): ("qwen3", "235B-A22B"),
    (27, 102400, 2048): ("deepseek_v3", "16B"),
    (60, 102400, 5120): ("deepseek_v3", "236B"),
    (61, 129280, 7168): ("deepseek_v3", "671B"),
    (24, 201088, 2880): ("gpt_oss", "20b"),
    (36, 201088, 2880): ("gpt_oss", "120b"),
}
_REMAT = {
    "none": "None",
    "selective": 'remat.ActivationRematConfig(save_regions=["*"], recompute_regions=["*inner_attention"])',
    "full": "remat.FullActivationRematConfig()",
}
#: For each style of context parallelism, what each kind of attention becomes.
_CONTEXT_ATTENTION = {
    "ring": {
        "attention.FlexInnerAttention": "cp_attention.AllGatherKVFlexInnerAttention",
        "attention.SlidingWindowFlexInnerAttention": "cp_attention.AllGatherKVSlidingWindowFlexInnerAttention",
        "mla.MLAAttention": "cp_mla.AllGatherKVMLAFlexAttention",
    },
    "ulysses": {
        "attention.FlexInnerAttention": "cp_attention.UlyssesFlexInnerAttention",
        "attention.SlidingWindowFlexInnerAttention": "cp_attention.UlyssesSlidingWindowFlexInnerAttention",
        "mla.MLAAttention": "cp_mla.UlyssesMLAAttention",
    },
}
_RECIPE = '''\
"""A recipe for torchtitan {version}, from an ffcli plan: {choices}."""

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import ParallelismConfig, TrainingConfig
from torchtitan.distributed import activation_remat as remat
from torchtitan.models.{family} import build_model_config
from torchtitan.trainer import Trainer
{imports}

def {function}() -> Trainer.Config:
    parallelism = ParallelismConfig(
{parallelism}
    )
    training = TrainingConfig(
{training}
    )
    model = build_model_config("{flavor}", seq_len={length}, attn_backend="flex", parallelism=parallelism)
{context}    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=training,
        activation_remat={remat},
        loss={loss},
        # The rest is not the plan's: put your own tokenizer, data and learning rate here.
        hf_assets_path="./assets/hf",
        dataloader=GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-4)])),
    )
'''
_CONTEXT_IMPORTS = """\
from torchtitan.config.transform import ContextParallelTransform, transform_model_config_
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common.attention import attention, cp_attention, cp_mla, mla
"""


def obstacles(job: Job) -> Iterator[str]:
    """Why torchtitan cannot run a plan."""
    choices, workload = job.choices, job.workload
    yield from job.layer_obstacles(copies_key_heads=False)
    yield from job.fsdp_obstacles()
    if choices.pipeline > 1 and job.step.model.shared_weights:
        yield "It cannot tie weights in a pipeline. Plan with `--pin pipeline=1`."
    if 0 in job.layers[1:-1]:
        yield "It has no place for a stage with no layer. Plan with `--pin pipeline=1`."
    if job.has_experts and choices.expert < choices.tensor:
        yield f"Its experts are whole, so it needs expert >= tensor. Plan with `--pin expert={choices.tensor}`."
    elif choices.expert > 1 and max(job.shard_group, choices.context) * choices.tensor % choices.expert:
        pins = f"--pin shard_optimizer=true --pin shard_group={choices.replicas}"
        yield f"It takes the experts' devices from a shard group. Plan with `{pins}`."
    if choices.tensor_overlap:
        yield "It overlaps tensor parallelism only in compiled code. Plan with `--pin tensor_overlap=false`."
    if workload.precision == "fp8":
        yield "Its 8-bit format is MXFP8, which is not what was priced. Plan with `--precision mixed`."
    if workload.optimizer != "adam":
        yield "It has neither SGD nor 8-bit moments. Plan with `--optimizer adam`."
    if workload.lora:
        yield "Its LoRA is a transform that names its own layers. Plan without `--lora`."


def settings(job: Job) -> Settings:
    """`settings` has the arguments of its two configuration classes, and `recipe` a module that uses them."""
    notes = [f"Save `recipe` as {MODULE}.py on the Python path, and put your tokenizer and data in it."]
    family, flavor = _FLAVORS.get((sum(job.layers), *job.embedding), ("llama3", "YOUR_FLAVOR"))  # type: ignore[arg-type]
    if flavor == "YOUR_FLAVOR":
        notes.append("It has no model of this size. Add a flavor, and name it and its family in the recipe.")
    if job.shard_group > 1 and not job.choices.shard_weights:
        notes.append("It cannot shard the optimizer alone. The nearest is FSDP that keeps the gathered weights.")
    if job.choices.pipeline > 1 and job.choices.shard_weights:
        notes.append(
            "Its pipeline keeps a stage's gathered weights and whole gradients for a step, which is not priced."
        )
    sections = {"parallelism": _parallelism(job), "training": _training(job)}
    more = {"settings": sections, "recipe": _recipe(job, sections, family, flavor)}
    return Settings({"module": MODULE, "config": FUNCTION}, notes=notes + job.notes("pytorch"), more=more)


def _parallelism(job: Job) -> dict[str, Any]:
    choices = job.choices
    replicate, shard = job.fsdp_degrees()
    found: dict[str, Any] = {
        "data_parallel_replicate_degree": replicate,
        "data_parallel_shard_degree": shard,
        "context_parallel_degree": choices.context,
        "tensor_parallel_degree": choices.tensor,
        "pipeline_parallel_degree": choices.pipeline,
        "expert_parallel_degree": choices.expert,
        "enable_sequence_parallel": choices.sequence_parallel,
        "fsdp_reshard_after_forward": "always" if choices.shard_weights else "never",
        "fsdp_defer_gradient_reduction": not choices.shard_weights,
    }
    if choices.pipeline > 1:
        schedule = "1F1B" if job.microbatches >= choices.pipeline else "GPipe"
        found["pipeline_parallel_schedule"] = "Interleaved1F1B" if choices.interleave > 1 else schedule
        found["num_pp_microbatches"] = job.microbatches
        names = iter(f"layers.{number}" for number in range(sum(job.layers)))
        stages = [[next(names) for _ in range(count)] for count in job.layers]
        stages[0].insert(0, "tok_embeddings")
        stages[-1] += ["norm", "lm_head"]
        found["pipeline_parallel_module_fqns_per_model_part"] = stages
    return found


def _training(job: Job) -> dict[str, Any]:
    precision = job.workload.precision
    return {
        "max_context_length": job.length,
        "num_tokens_per_microbatch_per_dp_rank": job.choices.microbatch * job.length,
        "num_tokens_per_train_step": job.batch * job.length,
        "dtype": "bfloat16" if precision == "bf16" else "float32",
        "mixed_precision_param": "float32" if precision == "fp32" else "bfloat16",
        "mixed_precision_reduce": "bfloat16" if precision == "bf16" else "float32",
        # Their memory is not priced, and its all-to-all for experts cannot be captured.
        "disable_cuda_graphs": True,
    }


def _recipe(job: Job, sections: Mapping[str, Mapping[str, Any]], family: str, flavor: str) -> str:
    arguments = {name: [f"{key}={value!r}" for key, value in given.items()] for name, given in sections.items()}
    style, context = job.choices.context_style, ""
    if style == "ring":
        arguments["parallelism"].append("context_parallel_load_balancer=HeadTailCPLoadBalancer.Config()")
    if style:
        pairs = "".join(f"        {plain}: {parallel},\n" for plain, parallel in _CONTEXT_ATTENTION[style].items())
        context = f"    kernels = {{\n{pairs}    }}\n"
        context += (
            "    model = transform_model_config_(model, [ContextParallelTransform(inner_attention_map=kernels)])\n"
        )
    loss = "CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)"
    return _RECIPE.format(
        version=VERSION,
        choices=job.choices,
        function=FUNCTION,
        family=family,
        flavor=flavor,
        length=job.length,
        imports=_CONTEXT_IMPORTS if style else "",
        context=context,
        remat=_REMAT[job.choices.recompute],
        loss=f"ChunkedLossWrapper.Config(loss_fn={loss})" if job.workload.loss == "chunked" else loss,
        **{name: "\n".join(f"        {line}," for line in lines) for name, lines in arguments.items()},
    )
