import json

import pytest

from tests.search.cases import LLAMA

MODEL = ["llama", *(f"--set={key}={value}" for key, value in LLAMA.items()), "--dim=batch=8", "--dim=seq=8"]
PINS = ["--pin=data=2", "--pin=tensor=2", "--pin=pipeline=2", "--pin=shard_weights=true", "--pin=microbatch=1"]


@pytest.fixture(scope="module")
def runs():
    """Lets `saved` plan once, although `cli` lasts for only one test."""
    return []


@pytest.fixture
def saved(cli, runs):
    if not runs:
        runs.append(cli("parallelize", *MODEL, "--machine=a100:8", *PINS))
    return runs[0]


def test_pricing_a_plan_again_gives_the_same_bytes(cli, saved):
    assert cli("cost", "-", stdin=saved.data).data == saved.data
    assert cli("infer-shapes", "-", stdin=saved.data).data == saved.data


def test_cost_trusts_no_derived_figure(cli, saved):
    edited = saved.json
    edited["plan"] |= {"step_seconds": 1e-9, "peak_bytes": 1, "baselines": {}}
    assert cli("cost", "-", stdin=edited).json == saved.json


def test_cost_follows_a_choice_that_does_not_change_the_graph(cli, saved):
    edited = saved.json
    edited["plan"]["choices"]["recompute"] = "full"
    assert cli("cost", "-", stdin=edited).json["plan"]["time"]["recomputation"] > 0


def test_a_plan_is_priced_on_a_machine_from_a_file(cli, saved, tmp_path):
    machine = saved.json["plan"]["machine"]
    machine["intra_node"]["latency"] *= 10
    (path := tmp_path / "slow.json").write_text(json.dumps(machine))
    repriced = cli("cost", "-", "--machine", path, stdin=saved.data).json
    assert repriced["nodes"] == saved.json["nodes"]
    assert repriced["plan"]["step_seconds"] > saved.json["plan"]["step_seconds"]


def test_a_plan_can_be_planned_again(cli, saved):
    again = cli("parallelize", "-", "--machine=a100:2", "--pin=tensor=2", stdin=saved.data)
    assert again.json["mesh"] == [{"name": "tensor", "size": 2}]
    assert cli("verify", "-", "--against", *MODEL, stdin=again.data).code == 0


def test_the_stages_cover_the_machine(saved):
    plan = saved.json["plan"]
    assert {(stage["first_device"], stage["devices"]) for stage in plan["stages"]} == {(0, 4), (4, 4)}
    assert sum(plan["time"].values()) == pytest.approx(plan["step_seconds"])
    assert sum(plan["memory"].values()) == pytest.approx(plan["peak_bytes"], abs=3)


def test_the_table_uses_peoples_words_and_calls_its_figures_estimates(cli):
    text = cli("parallelize", *MODEL, "--machine=a100:8", *PINS, "--format=table").out
    for words in ("FSDP 2 x TP 2 x PP 2", "tokens/s", "MFU", "bubble", "data parallel", "Megatron", "estimate"):
        assert words in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["llama", "--machine=a100:8"], ["batch", "seq", "--dim"]),
        ([*MODEL, "--machine=a1000:8"], ["a1000", '"a100"']),
        ([*MODEL, "--machine=a100"], ["a100:8"]),
        ([*MODEL, "--machine=a100:0"], ["devices", "0"]),
        ([*MODEL, "--machine=a100:8", "--pin=tenser=2"], ["tenser", "tensor"]),
        ([*MODEL, "--machine=a100:8", "--pin=recompute=some"], ["recompute", "selective"]),
        ([*MODEL, "--machine=a100:8", "--pin=tensor=3"], ["8 devices", "tensor=3"]),
        (
            [*MODEL, "--machine=a100:8", "--pin=data=2", "--pin=tensor=2", "--pin=pipeline=1", "--pin=context=1"],
            ["8 devices", "fill"],
        ),
        ([*MODEL, "--machine=a100:7", "--pin=tensor=7"], ["tensor=7", "embed_tokens", "[48, 32]"]),
        ([*MODEL, "--machine=a100:8", "--pin=microbatch=3"], ["batch of 8", "microbatch=3"]),
        ([*MODEL, "--machine=a100:8", "--pin=shard_weights=true", "--pin=shard_optimizer=false"], ["contradict"]),
        ([*MODEL, "--machine=a100:8", "--pin=tensor=1", "--pin=sequence_parallel=true"], ["contradict"]),
        ([*MODEL, "--machine=a100:8", "--pin=pipeline=1", "--pin=branches=true"], ["contradict"]),
        ([*MODEL, "--machine=a100:3", "--pin=context=3"], ["context=3", "sequence of 8"]),
        ([*MODEL, "--machine=a100:8", "--pin=expert=2"], ["expert=2", "mixture of experts"]),
        ([*MODEL, "--machine=a100:8", "--pin=cp=8", "--pin=context_style=ulysses"], ["ulysses", "4 heads"]),
        ([*MODEL, "--machine=a100:8", "--stack=deepspeed"], ["deepspeed", "megatron"]),
        ([*MODEL, "--machine=a100:8", "--base-bits=4"], ["--lora"]),
        ([*MODEL, "--machine=a100:8", "--lora=4", "--lora-targets=q_prj"], ["q_prj", "q_proj"]),
        ([*MODEL, "--machine=a100:8", "--headroom=lots"], ["--headroom", "4GiB"]),
        ([*MODEL, "--machine=a100:8", "--pin=pipeline=8", "--pin=interleave=64"], ["512 stages"]),
        (["llama", "--dim=batch=1", "--dim=seq=8", "--machine=a100:1"], ["no plan fits", "GiB", "80.0 GiB", "devices"]),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(cli, arguments, words):
    result = cli("parallelize", *arguments)
    assert (result.code, result.out) == (1, "")
    assert [word for word in words if word not in result.err] == []


def test_cost_refuses_what_does_not_match_the_graph(cli, saved):
    assert "not a plan" in cli("cost", "split_test").err
    assert "machine has 16" in cli("cost", "-", "--machine=h100:16", stdin=saved.data).err
    edited = saved.json
    edited["plan"]["choices"]["tensor"] = 4
    assert "parallelize PLAN --pin tensor=4" in cli("cost", "-", stdin=edited).err


def test_cost_refuses_choices_that_the_graph_cannot_run(cli, saved):
    edited = saved.json
    edited["plan"]["choices"]["shard_weights"] = False
    assert "--pin shard_weights=false" in cli("cost", "-", stdin=edited).err
    edited = cli("parallelize", "split_test", "--machine=a100:2", "--pin=interleave=2", "--budget=0").json
    edited["plan"]["choices"]["microbatch"] = 8
    assert "multiple of pipeline" in cli("cost", "-", stdin=edited).err


def test_the_table_says_when_devices_only_repeat_each_others_work(cli):
    assert (
        "7 devices repeat the same work" in cli("parallelize", "split_test", "--machine=a100:7", "--format=table").out
    )


@pytest.mark.parametrize("edit", [{"mode": "inference"}, {"dtype": "float32"}, {"optimizer": "lion"}, {"batch": 16}])
def test_cost_refuses_a_workload_that_it_would_not_price(cli, saved, edit):
    edited = saved.json
    edited["plan"]["workload"] |= edit
    result = cli("cost", "-", stdin=edited)
    assert result.code == 1
    assert "plan.workload" in result.err
    assert next(iter(edit)) in result.err


def test_a_size_with_a_unit_is_not_taken_for_a_formula(cli, saved):
    machine = saved.json["plan"]["machine"] | {"memory_bytes": "80GB"}
    assert 'expected an integer, found "80GB"' in cli("parallelize", "split_test", "--machine=-", stdin=machine).err


def test_the_table_says_what_was_assumed_when_the_peak_falls_and_how_far_to_trust_it(cli):
    flags = ["--machine=h100:8", "--stack=megatron", "--precision=fp8", "--lora=4", "--format=table"]
    text = " ".join(cli("parallelize", *MODEL, *flags).out.split())
    assert "megatron stack, fp8, Adam, LoRA of rank 4, cross-entropy" in text
    for words in ("in reserve", "live at the peak", "time was off by"):
        assert words in text


def test_the_table_says_where_no_run_checks_the_time(cli):
    assert "No measured run checks the time" in cli("parallelize", *MODEL, "--machine=l4:1", "--format=table").out


def test_cost_takes_another_workload_and_records_it(cli, saved):
    repriced = cli("cost", "-", "--optimizer=sgd", "--headroom=3GiB", stdin=saved.data).json["plan"]
    assert (repriced["workload"]["optimizer"], repriced["reserve_bytes"]) == ("sgd", 3 << 30)
    assert repriced["memory"]["optimizer"] < saved.json["plan"]["memory"]["optimizer"]


def test_pins_machines_and_sizes_are_taken_as_people_type_them(cli):
    short = cli("parallelize", *MODEL[:-1], "--dim=seq=1k", "--machine=2xH100", "--pin=tp=2")
    assert short.data == cli("parallelize", *MODEL[:-1], "--dim=seq=1024", "--machine=h100:2", "--pin=tensor=2").data
    assert short.json["plan"]["choices"]["tensor"] == 2


def test_ignore_memory_prints_a_plan_that_does_not_fit(cli):
    plan = cli("parallelize", *MODEL, "--machine=a100:1", "--headroom=80GiB", "--ignore-memory").json["plan"]
    assert plan["fits"] is False
