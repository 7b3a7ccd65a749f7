"""What each part of a workload does to a plan's memory and time."""

import pytest

import ffcli
from tests.search.cases import LLAMA, ideal, perceptron, plan

PLAIN = {"recompute": "none", "shard_optimizer": False, "shard_weights": False}
WIDTH = 64


def state_bytes(record):
    return sum(record["memory"][use] for use in ("weights", "gradients", "optimizer"))


@pytest.mark.parametrize(
    ("workload", "pins", "each"),
    [
        ({}, {"shard_optimizer": False}, 2 + 4 + 4 + 8),
        ({}, {"shard_optimizer": True, "shard_weights": False}, 2 + 4 + (4 + 8) / 4),
        ({"precision": "bf16"}, {"shard_optimizer": False}, 2 + 2 + 4),
        ({"precision": "fp32"}, {"shard_optimizer": False}, 4 + 4 + 8),
        ({"optimizer": "adam8bit"}, {"shard_optimizer": False}, 2 + 4 + 4 + 2),
        ({"optimizer": "sgd"}, {"shard_optimizer": False}, 2 + 4 + 4 + 4),
    ],
)
def test_the_bytes_of_a_parameter_under_megatron(workload, pins, each):
    record = plan(perceptron(2), ideal(4), data=4, workload=workload | {"stack": "megatron"}, **pins).plan
    assert state_bytes(record) == each * (4 * WIDTH * WIDTH + WIDTH)


@pytest.mark.parametrize("group", [2, 4])
@pytest.mark.parametrize(("stack", "each"), [("megatron", 2 + 4 + 8), ("pytorch", 4 + 8)])
def test_weights_and_state_are_divided_by_the_shard_group_and_fsdp2_keeps_no_16_bit_copy(stack, each, group):
    memory = plan(perceptron(2), ideal(4), data=4, shard_group=group, workload={"stack": stack}).plan["memory"]
    assert memory["weights"] + memory["optimizer"] == each * (4 * WIDTH * WIDTH + WIDTH) / group


@pytest.mark.parametrize(("targets", "layers"), [(None, 7), ("q_proj,o_proj", 2)])
def test_lora_trains_two_thin_matrices_for_each_layer_but_the_head(targets, layers):
    square = LLAMA | {"intermediate_size": 32, "num_key_value_heads": 4}
    model = ffcli.load("llama", settings=square, dims={"batch": 2, "seq": 8})
    workload = {"lora": 4, "lora_targets": targets, "precision": "bf16"}
    memory = plan(model, "a100:1", workload=workload, microbatch=1).plan["memory"]
    assert memory["optimizer"] == 2 * layers * (2 * 4 * 32) * 8  # peft's adapters are float32


def test_qlora_stores_a_layers_weight_in_a_little_over_four_bits():
    def weights(**more):
        return plan(perceptron(2), "a100:1", workload={"lora": 1, **more}).plan["memory"]["weights"]

    assert weights() - weights(base_bits=4) == pytest.approx(4 * WIDTH * WIDTH * (2 - 4.127 / 8), abs=2)


def wide_vocabulary(**workload):
    model = ffcli.load("llama", settings=LLAMA | {"vocab_size": 50_000}, dims={"batch": 1, "seq": 8192})
    return plan(model, "a100:1", workload=workload, recompute="none").plan


@pytest.mark.parametrize(
    ("workload", "bytes_for_each_logit"),
    [({}, 3 * 4), ({"stack": "megatron"}, 2), ({"loss": "chunked"}, 2 * 1024 / 8192)],
)
def test_the_loss_holds_the_logits_as_the_stack_does(workload, bytes_for_each_logit):
    assert wide_vocabulary(**workload)["memory"]["loss"] == pytest.approx(
        bytes_for_each_logit * 50_000 * 8192, rel=0.01
    )


def test_a_hidden_state_is_not_taken_for_logits():
    model = ffcli.load("llama", settings=LLAMA | {"head": "none"}, dims={"batch": 1, "seq": 8})
    assert plan(model, "a100:1").plan["logits"] is None
    assert plan(model, "a100:1", workload={"loss": "cross-entropy"}).plan["logits"] == model.outputs[0]


def test_fp8_speeds_up_the_blocks_products_on_a_device_that_has_it():
    model = ffcli.load("llama", settings={"num_hidden_layers": 4}, dims={"batch": 1, "seq": 4096})

    def forward(precision):
        workload = {"stack": "megatron", "precision": precision}
        return plan(model, "h100:1", workload=workload).plan["time"]["forward"]

    assert 0.5 < forward("fp8") / forward("mixed") < 0.9


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 5, 40])
def test_attention_costs_the_pairs_that_its_mask_lets_through(causal, window):
    length, features = 16, 8
    b = ffcli.GraphBuilder()
    x = b.input([1, 1, length, features])
    b.attention(x, x, x, causal=causal, window=window)
    pairs = 0
    for query in range(length):
        for key in range(length):
            pairs += (key <= query or not causal) and (window is None or query - key < window)
    assert plan(b.build(), ideal(1)).plan["time"]["forward"] == pytest.approx(4 * pairs * features / 1e12, rel=1e-6)


def test_a_plan_fits_only_with_its_reserve_which_headroom_replaces():
    found = plan(perceptron(2), "a100:1")
    spare = found.plan["machine"]["memory_bytes"] - found.plan["peak_bytes"]
    assert found.plan["reserve_bytes"] >= 1 << 30
    assert ffcli.cost(found, headroom=spare).plan["fits"]
    assert not ffcli.cost(found, headroom=spare + 1).plan["fits"]
