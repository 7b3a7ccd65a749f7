"""Feeding exported settings to the trainers' own configuration code: `python configuration.py < cases.json`.

It prints, for each case, what the trainer understood. The releases are made for GPUs, Python 3.12 and a newer PyTorch,
so packages that only their kernels and data loaders use are stood in for. No check of theirs is.
"""

import contextlib
import importlib.abc
import importlib.machinery
import json
import os
import sys
import tempfile
import types
import typing
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.compile_fx  # before triton seems to exist
import torch.distributed.pipelining
import typing_extensions

ABSENT = {"attn_gym", "datasets", "einops", "grain", "renderers", "triton"}


class AnyClass(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return AnyClass(name, (Anything,), {})

    def __getitem__(cls, item):
        return cls


class Anything(metaclass=AnyClass):
    __dataclass_fields__ = types.MappingProxyType({})

    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, *args, **kwargs):
        return self


class AnyModule(types.ModuleType):
    __version__ = "0"

    def __getattr__(self, name):
        return getattr(Anything, name)


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ABSENT else None

    def create_module(self, spec):
        return AnyModule(spec.name)

    def exec_module(self, module):
        pass


def torchtitan(case):
    from torchtitan.config import ConfigLoader
    from torchtitan.distributed.parallelism_context import ParallelismContext

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sys, "path", [folder, *sys.path]):
        (Path(folder) / "ffcli_recipe.py").write_text(case["recipe"])
        sys.modules.pop("ffcli_recipe", None)
        config = ConfigLoader().load(case["flags"])
    given = config.parallelism
    mesh = ParallelismContext(
        dp_replicate=given.data_parallel_replicate_degree,
        dp_shard=given.data_parallel_shard_degree,
        cp=given.context_parallel_degree,
        tp=given.tensor_parallel_degree,
        pp=given.pipeline_parallel_degree,
        ep=given.expert_parallel_degree,
        world_size=case["devices"],
        enable_sequence_parallel=given.enable_sequence_parallel,
    )
    length, training = config.training.max_context_length, config.training
    stages = given.pipeline_parallel_module_fqns_per_model_part or [
        [f"layers.{n}" for n in range(len(config.model.layers))]
    ]
    assert [name for stage in stages for name in stage if "." in name] == [
        f"layers.{n}" for n in range(len(config.model.layers))
    ]
    return {
        "data": mesh.dp_replicate * mesh.dp_shard,
        "context": mesh.cp,
        "tensor": mesh.tp,
        "pipeline": mesh.pp,
        "expert": mesh.ep,
        "interleave": len(stages) // mesh.pp,
        "microbatch": training.num_tokens_per_microbatch_per_dp_rank // length,
        "batch": training.num_tokens_per_train_step // length,
        "float32_gradients": training.mixed_precision_reduce == "float32",
    }


def megatron(case):
    from megatron.training import arguments
    from megatron.training.argument_utils import core_transformer_config_from_args

    hopper = mock.patch.object(arguments, "get_device_arch_version", lambda: 9)
    capability = mock.patch.object(torch.cuda, "get_device_capability", lambda: (9, 0))
    with mock.patch.object(sys, "argv", ["pretrain_gpt.py", *case["model"], *case["flags"]]), hopper, capability:
        args = arguments.validate_args(arguments.parse_args())
        config = core_transformer_config_from_args(args)
    return {
        "data": args.data_parallel_size,
        "context": config.context_parallel_size,
        "tensor": config.tensor_model_parallel_size,
        "pipeline": config.pipeline_model_parallel_size,
        "expert": config.expert_model_parallel_size,
        "interleave": config.virtual_pipeline_model_parallel_size or 1,
        "microbatch": args.micro_batch_size,
        "batch": args.global_batch_size,
        "float32_gradients": args.accumulate_allreduce_grads_in_fp32 or not args.bf16,
    }


def accelerate(case):
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.commands import launch
    from accelerate.utils import launch as launch_utils
    from torch.distributed.fsdp import MixedPrecisionPolicy

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(launch, "default_config_file", f"{folder}/none"):
        args = launch.launch_command_parser().parse_args([*case["flags"], "--machine_rank=0", "train.py"])
        args, _, _ = launch._validate_launch_command(args)
    with mock.patch.object(launch_utils, "is_port_in_use", lambda port: False):
        os.environ.update(launch_utils.prepare_multi_gpu_env(args))
    reduce_type = None  # DDP reduces gradients in the type of the weights
    if args.use_fsdp:
        types_named = case.get("fsdp_plugin", {}).get("mixed_precision_policy", {})
        policy = MixedPrecisionPolicy(**{key: getattr(torch, name) for key, name in types_named.items()})
        plugin = FullyShardedDataParallelPlugin(mixed_precision_policy=policy if types_named else None)
        if args.mixed_precision != "no":
            plugin.set_mixed_precision(args.mixed_precision)  # as AcceleratorState does
            reduce_type = plugin.mixed_precision_policy.reduce_dtype
        assert plugin.fsdp_version == 2
    degrees = ParallelismConfig()
    if args.use_parallelism_config:
        state = {"multi_device": True, "is_fsdp2": True, "num_processes": args.num_processes, "is_main_process": True}
        degrees._validate_accelerator(types.SimpleNamespace(**state))
    return {
        "data": args.num_processes // degrees.cp_size // degrees.tp_size,
        "context": degrees.cp_size,
        "tensor": degrees.tp_size,
    } | ({"float32_gradients": reduce_type == torch.float32} if reduce_type else {})


def understood(case):
    environment = {"WORLD_SIZE": str(case["devices"]), "RANK": "1", **case["env"]}
    with mock.patch.dict(os.environ, environment), contextlib.redirect_stdout(sys.stderr):
        try:
            return globals()[case["trainer"]](case)
        except (Exception, SystemExit) as error:
            return {"refused": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    sys.meta_path.append(StandIns())
    sys.modules["torch.utils.tensorboard"] = AnyModule("tensorboard")
    typing.override = typing_extensions.override
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(torch.distributed.pipelining).setdefault(name, None)
    print(json.dumps([understood(case) for case in json.load(sys.stdin)]))
