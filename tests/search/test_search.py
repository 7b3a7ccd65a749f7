import json
from collections import Counter

import pytest

import ffcli
from ffcli import verify
from ffcli.costs.machine import preset_machine
from ffcli.search.candidates import NEAR_TIE
from ffcli.step.choices import Choices, Pins
from tests.search.cases import SMALL, mixture, plan, search, small


@pytest.mark.parametrize(
    "name", [name if name in ("llama", "dlrm", "vit") else pytest.param(name, marks=pytest.mark.slow) for name in SMALL]
)
def test_the_plan_of_a_built_in_computes_the_model(name):
    model = small(name)
    assert verify(plan(model, "a100:4", budget=4), model).ok


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in ("dlrm", "gpt2", "resnet50", "transformer"))]
)
@pytest.mark.parametrize(
    "pins",
    [
        {"data": 2, "tensor": 2, "pipeline": 2, "interleave": 1, "shard_weights": True, "sequence_parallel": True},
        {"data": 1, "tensor": 2, "interleave": 2, "microbatch": 1, "recompute": "full", "sequence_parallel": False},
        {"data": 2, "tensor": 4, "mixed": True},
    ],
)
def test_a_pinned_plan_has_its_pins_and_computes_the_model(name, pins):
    model = small(name)
    found = plan(model, "a100:8", **pins)
    choices = found.plan["choices"]
    assert {key: choices[key] for key in pins} == pins
    assert {node.stage for node in found.nodes} == set(range(choices["pipeline"] * choices["interleave"]))
    assert verify(found, model).ok


@pytest.mark.parametrize(
    ("name", "settings", "rows"),
    [
        ("gpt2", {"n_layer": 2, "n_head": 8}, {"c_proj"}),
        ("gpt2", {"n_layer": 2, "n_embd": 2048, "n_head": 16}, {"c_proj"}),
        ("llama", {"num_hidden_layers": 2}, {"o_proj", "down_proj"}),
    ],
)
def test_a_tensor_degree_alone_leads_to_megatrons_columns_then_rows(name, settings, rows):
    found = plan(ffcli.load(name, settings=settings, dims={"batch": 16, "seq": 1024}), "a100:8", budget=4, tensor=8)
    layers = [node for node in found.nodes if node.op.name == "linear" and node.scope]
    assert len(layers) >= 12
    for node in layers:
        assert node.mapping[0].inputs[1] == (node.name.rpartition(".")[2] in rows), node.name


@pytest.mark.parametrize("name", ["dlrm", "candle_uno"])
def test_models_with_large_weights_and_small_batches_beat_data_parallelism(name):
    record = plan(ffcli.load(name), "a100:16").plan
    assert record["baselines"]["data_parallel"]["step_seconds"] >= 1.5 * record["step_seconds"]


def test_independent_branches_take_separate_devices_and_run_side_by_side():
    b = ffcli.GraphBuilder()
    x = b.relu(b.input([1, 1001]))
    towers = [b.linear(b.linear(x, 100_003), 7) for _ in range(2)]  # sizes that no tensor axis divides
    b.add(*towers)
    model = b.build()
    found = plan(model, "a100:2")
    assert found.plan["choices"]["branches"]
    assert Counter(node.stage for node in found.nodes if node.op.name == "linear") == {1: 2, 2: 2}
    assert found.plan["step_seconds"] < 0.6 * plan(model, "a100:1").plan["step_seconds"]


def test_a_tight_memory_is_met_by_recomputing_or_sharding():
    model = ffcli.load("gpt2", settings={"n_layer": 8, "vocab_size": 1024}, dims={"batch": 4, "seq": 1024})
    roomy = plan(model, "a100:4", headroom=0).plan
    tight = preset_machine("a100:4").model_copy(update={"memory_bytes": roomy["peak_bytes"] * 6 // 10})
    squeezed = plan(model, tight, headroom=0).plan
    assert squeezed["peak_bytes"] <= tight.memory_bytes
    assert squeezed["step_seconds"] > roomy["step_seconds"]


def test_the_budget_lets_a_rewrite_that_pays_be_used():
    plain, rewritten = (plan(small("split_test"), "a100:1", budget=budget) for budget in (0, 4))
    assert rewritten.plan["step_seconds"] < plain.plan["step_seconds"]
    assert len(rewritten.nodes) < len(plain.nodes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the values of")
@pytest.mark.parametrize(
    ("name", "dims"),
    [("llama_dynamo_noopt", {"seq": 8}), ("mobilenetv2_dynamo", {"height": 32, "width": 32})],
)
def test_the_plan_of_an_onnx_export_computes_the_model(reference_data, name, dims):
    model = ffcli.load(reference_data / "onnx" / "models" / f"{name}.onnx", dims=dims | {"batch": 4})
    found = plan(model, "a100:4", data=2, tensor=2)
    assert found.plan["baselines"]["data_parallel"]["fits"]
    assert verify(found, model).ok


@pytest.mark.parametrize(
    ("model", "pins", "words"),
    [
        ("llama", {"context": 4, "context_style": "ring"}, "CP 4, ring"),
        ("llama", {"context": 2, "tensor": 2, "context_style": "ulysses"}, "CP 2 x TP 2, Ulysses"),
        ("llama", {"data": 4, "shard_group": 2}, "HSDP 4"),
        ("llama", {"tensor": 2, "data": 2, "loss_parallel": True}, "TP 2"),
        ("mixture", {"data": 4, "expert": 2}, "EP 2"),
        ("mixture", {"data": 2, "tensor": 2, "expert": 4, "shard_weights": True}, "EP 4"),
    ],
)
def test_each_kind_of_parallelism_is_named_computes_the_model_and_is_priced_alike_again(model, pins, words):
    model = mixture() if model == "mixture" else small(model)
    found = plan(model, "a100:4", **pins)
    assert words in str(Choices(**found.plan["choices"]))
    assert not found.plan["choices"]["mixed"]
    assert verify(found, model).ok
    assert ffcli.to_json(ffcli.cost(found)) == ffcli.to_json(found)


def test_a_sequence_too_long_for_one_device_is_sliced_without_being_asked():
    model = ffcli.load("llama", dims={"batch": 2, "seq": 131072})
    choices = search(model, "h100:64").run(Pins()).best.choices
    assert choices.context > 1
    assert not choices.mixed


def test_the_experts_of_a_large_mixture_are_dealt_out_without_being_asked():
    model = ffcli.load("mixtral", settings={"num_hidden_layers": 4}, dims={"batch": 16, "seq": 2048})
    assert search(model, "h100:16", stack="megatron").run(Pins(context=1)).best.choices.expert > 1


def test_llama_8b_gets_plain_data_parallelism_and_no_runner_up_that_can_launch_is_clearly_faster():
    model = ffcli.load("llama", dims={"batch": 512, "seq": 8192})
    best, runners_up = search(model, "h100:64").run(Pins(), runners_up=3)
    assert (best.choices.data, best.refusal) == (64, None)
    assert runners_up
    assert all(best.seconds <= NEAR_TIE * other.seconds for other in runners_up if other.refusal is None)


def test_an_exotic_plan_wins_where_it_is_clearly_ahead():
    found = search(ffcli.load("dlrm"), "a100:16")
    exotic, plain = found.run(Pins()).best, found.run(Pins(mixed=False, branches=False)).best
    assert exotic.refusal
    assert exotic.seconds * NEAR_TIE < plain.seconds


def test_under_megatron_the_winner_is_one_that_megatron_takes():
    assert search(ffcli.load("dlrm"), "a100:16", stack="megatron").run(Pins()).best.refusal is None


@pytest.mark.slow
def test_405b_keeps_its_tensor_axis_within_a_node():
    settings = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
    model = ffcli.load("llama", settings=settings, dims={"batch": 2048, "seq": 8192})
    best = search(model, "h100:16384", stack="megatron").run(Pins()).best
    assert best.fits
    assert best.choices.tensor <= 8


@pytest.mark.slow
def test_the_free_search_is_no_slower_than_nvidias_own_layouts(reference_data, tmp_path):
    for run in json.loads((reference_data / "measured" / "nvidia_dense.json").read_text())["runs"]:
        (path := tmp_path / "config.json").write_text(json.dumps(run["config"]))
        workload = {key.replace("-", "_"): value for key, value in run["flags"].items()}
        searching = search(ffcli.load(path, dims=run["dim"]), workload.pop("machine"), **workload)
        ours, theirs = searching.run(Pins()).best, searching.run(Pins.of(run["pin"])).best
        assert (ours.fits, ours.refusal) == (True, None), run["name"]
        assert ours.seconds <= NEAR_TIE * theirs.seconds, run["name"]
