import json
import os
import re
import subprocess
import sys
from functools import cache
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

import ffcli
from ffcli.formats.placements import to_placements
from ffcli.formats.trainers import trainer_settings
from ffcli.step.reading import read_step
from tests.run.pytorch.plans import MODELS, TEXT, plan

TRAINERS = ("torchtitan", "megatron", "accelerate")


def exported(graph, devices=4, workload=(), **pins):
    return json.loads(to_placements(plan(graph, devices, workload, **pins)))


def test_uneven_stages_are_spelt_out_for_both_trainers_that_have_a_pipeline():
    graph = ffcli.load("llama", settings=MODELS["llama"][0] | {"num_hidden_layers": 5}, dims=TEXT)
    found = exported(graph, data=1, tensor=2, pipeline=2, microbatch=2)
    stages = found["torchtitan"]["settings"]["parallelism"]["pipeline_parallel_module_fqns_per_model_part"]
    first = sum(entry["stages"] == [0] for name, entry in found["weights"].items() if "up_proj" in name)
    assert stages[0] == ["tok_embeddings", *(f"layers.{number}" for number in range(first))]
    assert f"--pipeline-model-parallel-layout=Et*{first}|t*{5 - first}L" in found["megatron"]["flags"]
    assert found["megatron"]["env"] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert found["accelerate"]["flags"] is None and "--pin pipeline=1" in found["accelerate"]["notes"][0]


def test_key_heads_are_copied_by_megatron_alone_and_the_others_name_the_degree_that_divides():
    found = exported("llama", tensor=4)
    assert "--tensor-model-parallel-size=4" in found["megatron"]["flags"]
    assert found["torchtitan"]["flags"] is None and "--pin tensor=2" in found["torchtitan"]["notes"][0]


@pytest.mark.parametrize("pins", [{"tensor": 4, "mixed": True}, {"pipeline": 2, "branches": True}])
def test_a_layout_that_is_not_plain_has_no_flags_and_names_the_pin(pins):
    found = exported("dlrm", **pins)
    for trainer in TRAINERS:
        assert found[trainer]["flags"] is None and re.search("--pin (mixed|branches)=false", found[trainer]["notes"][0])


def test_any_model_with_data_parallelism_has_flags_for_accelerate_alone():
    found = exported("dlrm", data=4, microbatch=1)
    assert [found[trainer]["flags"] is None for trainer in TRAINERS] == [True, True, False]
    assert found["accelerate"]["env"] == {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "2"}


DENSE = "--num-attention-heads=32 --group-query-attention --swiglu --disable-bias-linear --normalization=RMSNorm"
DENSE += " --position-embedding-type=rope --max-position-embeddings=32768 --untie-embeddings-and-output-weights"
DENSE += " --no-rope-fusion --no-gradient-accumulation-fusion --vocab-size=128256"
#: Built-ins at sizes that torchtitan has, with Megatron's flags for them.
REAL = {
    "llama": f"{DENSE} --num-layers=32 --hidden-size=4096 --ffn-hidden-size=14336 --num-query-groups=8",
    "qwen3_moe": f"{DENSE} --num-layers=48 --hidden-size=2048 --num-query-groups=4 --kv-channels=128 --num-experts=128",
}
SLICED = {"sequence_parallel": True, "loss_parallel": True}
FSDP, ZERO = {"shard_weights": True}, {"shard_optimizer": True}
OVERLAPPED = ZERO | SLICED | {"tensor_overlap": True}
#: The model, the devices, the workload, the pins, and the initials of the trainers that can run it.
PLANS = [
    ("llama", 8, {}, {"data": 8, **FSDP}, "tma"),
    ("llama", 8, {}, {"data": 8, "recompute": "full"}, "tma"),
    ("llama", 16, {"stack": "megatron"}, {"data": 16, **FSDP, "shard_group": 8, "recompute": "full"}, "tma"),
    ("llama", 16, {"precision": "fp32"}, {"data": 4, "tensor": 4, **FSDP}, "tma"),
    ("llama", 16, {}, {"data": 4, "context": 4, "context_style": "ring", **FSDP, "shard_group": 16}, "tma"),
    ("llama", 16, {}, {"data": 4, "context": 2, "tensor": 2, "context_style": "ulysses", **ZERO, **SLICED}, "tm"),
    ("llama", 24, {}, {"data": 4, "tensor": 2, "pipeline": 3, **ZERO, **SLICED, "recompute": "selective"}, "tm"),
    ("llama", 16, {}, {"data": 4, "pipeline": 4, "interleave": 2, **ZERO}, "tm"),
    ("llama", 8, {"precision": "bf16", "loss": "chunked"}, {"data": 8, **FSDP}, "ta"),
    ("llama", 32, {"stack": "megatron", "precision": "fp8"}, {"data": 2, "tensor": 16, **ZERO, **SLICED}, "m"),
    ("llama", 8, {"stack": "megatron", "optimizer": "adam8bit"}, {"data": 2, "tensor": 4, **OVERLAPPED}, "m"),
    ("qwen3_moe", 16, {}, {"data": 16, "expert": 8, **FSDP}, "tm"),
    ("qwen3_moe", 32, {}, {"data": 4, "tensor": 2, "pipeline": 4, "expert": 4, **ZERO, **SLICED}, "tm"),
]  # fmt: skip


@cache
def real(name):
    return ffcli.load(name, dims={"batch": 64, "seq": 4096})


@pytest.mark.slow
def test_the_trainers_own_code_takes_the_settings_and_understands_the_plans():
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    if not (folder := os.environ.get("FFCLI_TRAINERS")):
        pytest.skip("FFCLI_TRAINERS does not name a folder with torchtitan and megatron-core; .ci/run makes one")
    installed = {found.name: found.version for found in distributions(path=[folder])}
    versions = installed["torchtitan"], installed["megatron-core"], version("accelerate")
    cases, expected = [], []
    for name, devices, workload, pins, takers in PLANS:
        pins = {"tensor": 1, "pipeline": 1, "microbatch": 1} | pins
        made = plan(real(name), devices, workload | {"ignore_memory": True}, **pins)
        found = trainer_settings(made, read_step(made))
        assert tuple(found[trainer]["version"] for trainer in TRAINERS) == versions
        assert "".join(trainer[0] for trainer in TRAINERS if found[trainer]["flags"]) == takers, (pins, found)
        for trainer in (trainer for trainer in TRAINERS if found[trainer]["flags"]):
            cases.append(found[trainer] | {"trainer": trainer, "devices": devices, "model": REAL[name].split()})
            expected.append(dict(made.plan["choices"], batch=64, float32_gradients=workload.get("precision") != "bf16"))
    # So that a stand-in cannot have turned the checks off: without its variable, Megatron must refuse.
    cases.append(next(case for case in cases if "CUDA_DEVICE_MAX_CONNECTIONS" in case["env"]) | {"env": {}})

    environment = os.environ | {"PYTHONPATH": folder}
    script = [sys.executable, Path(__file__).with_name("configuration.py")]
    run = subprocess.run(script, input=json.dumps(cases), capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr[-3000:]
    *answers, refusal = json.loads(run.stdout.splitlines()[-1])
    compared = zip(cases, answers, expected, strict=False)
    assert [(case["trainer"], case["flags"], x) for case, x, choices in compared if x.items() - choices.items()] == []
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in refusal["refused"]
