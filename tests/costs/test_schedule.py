"""Each term of the cost model against a formula worked by hand."""

from collections import Counter

import pytest

import ffcli
from ffcli.costs.hardware import Hardware
from ffcli.costs.step import price_step
from ffcli.step.stacks import MEGATRON
from tests.search.cases import LLAMA, ideal, mixture, perceptron, plan, step

BATCH, WIDTH = 8, 64
#: One layer's forward pass over the batch, at the ideal machine's 1e12 FLOP/s.
PRODUCT = 2 * BATCH * WIDTH * WIDTH / 1e12
PLAIN = {"recompute": "none", "shard_optimizer": False, "shard_weights": False}


def traffic(found, axis):
    """Bytes of each kind of collective in a step, along the axes of one kind of parallelism."""
    totals = Counter()
    for message in found.messages():
        if message.axes[0].startswith(axis):
            totals[message.kind] += message.bytes * message.times
    return totals


def test_the_backward_pass_takes_two_products_for_each_forward_one():
    time = plan(perceptron(3), ideal(1), microbatch=8, **PLAIN).plan["time"]
    assert (time["forward"], time["backward"]) == pytest.approx((6 * PRODUCT, 12 * PRODUCT))


def test_a_kernel_that_waits_for_memory_takes_its_bytes_over_the_bandwidth():
    b = ffcli.GraphBuilder()
    b.relu(b.input([8, 1000]))
    time = plan(b.build(), ideal(1, memory_bandwidth=1e9, kernel_latency=1e-6), microbatch=8).plan["time"]
    assert time["forward"] == pytest.approx(1e-6 + 2 * 8000 * 2 / 1e9)


@pytest.mark.parametrize(
    ("stages", "interleave", "microbatch"), [(2, 1, 1), (4, 1, 4), (2, 2, 1), (4, 2, 2), (2, 4, 4)]
)
def test_the_bubble_is_the_work_times_stages_less_one_over_interleave_times_microbatches(
    stages, interleave, microbatch
):
    pins = {"data": 1, "pipeline": stages, "interleave": interleave, "microbatch": microbatch}
    time = plan(perceptron(8), ideal(stages), **pins, **PLAIN).plan["time"]
    work = 3 * 16 * PRODUCT / stages
    assert time["forward"] + time["backward"] == pytest.approx(work)
    assert time["bubble"] == pytest.approx(work * (stages - 1) / (interleave * BATCH / microbatch))


def test_full_recomputation_reruns_each_block_but_the_last_up_to_its_last_saved_tensor():
    time = plan(perceptron(4), ideal(1), microbatch=8, recompute="full").plan["time"]
    assert time["recomputation"] == pytest.approx(3 * PRODUCT)  # the first of each block's two layers


def test_selective_recomputation_reruns_only_the_two_products_of_attention():
    model = ffcli.load("gpt2", settings={"n_layer": 3, "n_embd": 64, "n_head": 4}, dims={"batch": 2, "seq": 32})
    time = plan(model, ideal(1), microbatch=2, recompute="selective", flash_attention=False).plan["time"]
    assert time["recomputation"] == pytest.approx(3 * 4 * 2 * 32 * 32 * 64 / 1e12)


PARAMETERS = 4 * WIDTH * WIDTH + WIDTH


@pytest.mark.parametrize(("precision", "width"), [("mixed", 4), ("bf16", 2)])
def test_data_parallelism_reduces_each_gradient_once_a_step(precision, width):
    options = {"data": 4, "microbatch": 1, "workload": {"precision": precision}} | PLAIN
    assert traffic(step(perceptron(2), ideal(4), **options), "data") == {"all_reduce": width * PARAMETERS}
    time = plan(perceptron(2), ideal(4, inside=1e9), **options).plan["time"]
    assert time["gradient_sync"] == pytest.approx(2 * 3 / 4 * width * PARAMETERS / 1e9)


def test_overlap_hides_its_share_of_a_sync_that_is_shorter_than_the_backward_pass():
    time = plan(perceptron(8), ideal(4, inside=1e15, overlap=0.25), data=4, microbatch=1, **PLAIN).plan["time"]
    assert time["gradient_sync"] == pytest.approx(0.75 * 1.5 * 4 * (16 * WIDTH * WIDTH + WIDTH) / 1e15)


def test_sharded_weights_are_gathered_twice_and_scattered_once_for_each_microbatch():
    found = step(perceptron(2), ideal(4), data=4, microbatch=1, recompute="none", shard_group=4)
    matrices, vector = 2 * 4 * WIDTH * WIDTH, 2 * WIDTH  # an addition does not need its weight again
    assert traffic(found, "data") == {"all_gather": 2 * (2 * matrices + vector), "reduce_scatter": 2 * 4 * PARAMETERS}


def test_hybrid_sharding_gathers_within_a_group_and_reduces_shards_between_groups_once():
    found = step(perceptron(2), ideal(4), data=4, microbatch=1, recompute="none", shard_group=2)
    assert set(traffic(found, "data_inner")) == {"all_gather", "reduce_scatter"}
    assert traffic(found, "data_outer") == {"all_reduce": 4 * PARAMETERS / 2}


def test_a_pipeline_sends_each_microbatch_forward_and_its_gradient_back():
    found = step(perceptron(4), ideal(4), data=1, pipeline=4, interleave=1, microbatch=2, **PLAIN)
    assert traffic(found, "pipeline") == {"send": 3 * 2 * (2 * BATCH * WIDTH)}


@pytest.mark.parametrize("stages", [2, 4])
def test_the_first_stage_holds_as_many_microbatches_as_there_are_stages(stages):
    found = plan(perceptron(8), ideal(stages), data=1, pipeline=stages, interleave=1, microbatch=1, **PLAIN)
    per_block = 3 * 2 * WIDTH  # the inputs of two layers and of gelu
    in_flight = stages * (8 // stages) * per_block
    assert in_flight - per_block < found.plan["memory"]["activations"] <= in_flight  # some is freed before the peak


S, B, H, A, T = 256, 2, 512, 8, 4


def per_layer(measure, **pins):
    """Some measure of a plan of five transformer layers under Megatron, and of one of three."""

    def at(layers):
        settings = {"n_layer": layers, "n_embd": H, "n_head": A, "vocab_size": 512}
        model = ffcli.load("gpt2", settings=settings, dims={"batch": B, "seq": S})
        workload = {"stack": "megatron"}
        return measure(step(model, "a100:4", workload=workload, tensor=T, microbatch=B, flash_attention=False, **pins))

    return at(5), at(3)


def saved_bytes(found):
    schedule = price_step(found, Hardware(ideal(T), MEGATRON))
    return sum(
        count * cost.saved.total for count, cost in zip(found.pipeline.partition.counts, schedule.segments, strict=True)
    )


@pytest.mark.parametrize(
    ("sequence_parallel", "recompute", "formula"),
    [
        (False, "none", S * B * H * (10 + 24 / T + 5 * A * S / (H * T))),
        (True, "none", S * B * H * (34 + 5 * A * S / H) / T),
        (True, "selective", 34 * S * B * H / T),
        (False, "full", 2 * S * B * H),
    ],
)
def test_saved_activations_are_those_of_korthikanti_et_al(sequence_parallel, recompute, formula):
    more, fewer = per_layer(saved_bytes, sequence_parallel=sequence_parallel, recompute=recompute)
    assert (more - fewer) / 2 == pytest.approx(formula, rel=0.01)


@pytest.mark.parametrize(
    ("sequence_parallel", "counts"), [(False, {"all_reduce": 4}), (True, {"all_gather": 6, "reduce_scatter": 4})]
)
def test_a_megatron_layer_moves_its_activations_a_fixed_number_of_times(sequence_parallel, counts):
    more, fewer = per_layer(
        lambda found: traffic(found, "tensor"), sequence_parallel=sequence_parallel, recompute="none"
    )
    norms = {"all_reduce": 4 * 4 * H}  # the float32 gradients of two norms' weights and biases
    expected = Counter({kind: count * 2 * S * B * H for kind, count in counts.items()}) + Counter(norms)
    assert {kind: size / 2 for kind, size in (more - fewer).items()} == expected


def test_ring_attention_moves_only_keys_and_values_and_ulysses_all_four():
    model = ffcli.load("llama", settings=LLAMA, dims={"batch": 1, "seq": 64})
    queries, keys = 2 * 64 * 32, 2 * 64 * 16  # bytes in one layer

    def moved(style):
        found = step(model, ideal(2), context=2, context_style=style, **PLAIN)
        totals = Counter()
        for message in found.messages():
            totals[message.kind] += message.bytes * (message.purpose == "activations") / 2
        return +totals

    assert moved("ring") == {"all_gather": 2 * 2 * keys, "reduce_scatter": 2 * keys}
    assert moved("ulysses") == {"all_to_all": 2 * 2 * (queries + keys) / 2}


def test_context_parallelism_shares_causal_attention_out_evenly():
    model = ffcli.load("llama", settings=LLAMA, dims={"batch": 1, "seq": 4096})
    alone, shared = (plan(model, ideal(n), context=n, context_style="ring", **PLAIN).plan["time"] for n in (1, 4))
    assert shared["forward"] == pytest.approx(alone["forward"] / 4, rel=0.01)


def test_a_mixture_sends_each_routed_token_there_and_back_in_both_passes():
    messages = step(mixture(), ideal(4), data=4, expert=4, **PLAIN).messages()
    routed = [message for message in messages if message.purpose == "experts"]
    assert [(message.kind, message.bytes) for message in routed] == [("all_to_all", 8 * 2 * 32 * 2)] * (2 * 4)


def test_an_experts_gradient_is_reduced_only_among_the_devices_that_hold_it():
    found = step(mixture(), ideal(4), data=4, expert=2, **PLAIN)
    groups = {(".experts." in m.name, found.mesh.size(m.axes)) for m in found.messages() if m.purpose == "gradients"}
    assert groups == {(True, 2), (False, 4)}


def test_a_loss_on_a_sliced_vocabulary_never_gathers_the_logits():
    model = ffcli.load("llama", settings=LLAMA | {"vocab_size": 4096}, dims={"batch": 1, "seq": 512})
    sliced, whole = (plan(model, "a100:4", tensor=4, loss_parallel=choice, **PLAIN).plan for choice in (True, False))
    assert sliced["memory"]["loss"] == pytest.approx(whole["memory"]["loss"] / 4, rel=0.01)
