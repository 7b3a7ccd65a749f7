"""Each term of the cost model against a formula worked by hand."""

from collections import Counter

import pytest

import ffcli
from ffcli.plan.network import Network
from tests.search.cases import ideal, perceptron, plan, priced

BATCH, WIDTH = 8, 64
#: One layer's forward pass over the batch, at the ideal machine's 1e12 FLOP/s.
PRODUCT = 2 * BATCH * WIDTH * WIDTH / 1e12
PLAIN = {"recompute": "none", "shard_optimizer": False, "shard_weights": False}


def traffic(found, axis):
    """Bytes of each kind of collective in a step, along one axis."""
    totals = Counter()
    for collective, _, count in found.collectives():
        if collective.axis == axis:
            totals[collective.kind] += collective.bytes * count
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


@pytest.mark.parametrize(
    ("kind", "share"),
    [("all_reduce", 2 * 3 / 4), ("all_gather", 3 / 4), ("reduce_scatter", 3 / 4), ("all_to_all", 3 / 4)],
)
def test_a_ring_sends_all_but_its_own_share(kind, share):
    network = Network(ideal(4, inside=1e9), {"tensor": 4})
    assert network.seconds(kind, "tensor", 1e6) == pytest.approx(share * 1e-3)


def test_a_collective_is_priced_at_the_level_that_it_crosses():
    machine = ideal(32, inside=300e9, outside=25e9)
    split = Network(machine, {"data": 4, "tensor": 8})
    assert split.seconds("all_gather", "tensor", 8e9) == pytest.approx(7 / 300)
    assert split.seconds("all_gather", "data", 4e9) == pytest.approx(3 / 25)
    whole = Network(machine, {"data": 32})
    assert whole.seconds("all_gather", "data", 32e9) == pytest.approx(31 / (8 * 25))  # a ring for each link
    assert whole.seconds("all_to_all", "data", 32e9) == pytest.approx(24 / 25)


def test_latency_grows_with_the_depth_of_a_tree():
    network = Network(ideal(64, latency=1e-6), {"data": 64})
    assert network.latency("all_gather", "data") == pytest.approx(6e-6)
    assert network.latency("all_reduce", "data") == pytest.approx(12e-6)


WEIGHT_BYTES = 2 * (4 * WIDTH * WIDTH + WIDTH)


def test_data_parallelism_reduces_each_gradient_once_a_step():
    found = priced(perceptron(2), ideal(4, inside=1e9), data=4, microbatch=1, **PLAIN)
    assert traffic(found, "data") == {"all_reduce": WEIGHT_BYTES}
    assert found.estimate().time["gradient_sync"] == pytest.approx(2 * 3 / 4 * WEIGHT_BYTES / 1e9)


def test_overlap_hides_its_share_of_the_sync_behind_one_backward_pass():
    def exposed(inside):
        machine = ideal(4, inside=inside, overlap=0.5)
        return plan(perceptron(2), machine, data=4, microbatch=1, **PLAIN).plan["time"]["gradient_sync"]

    sync, backward = 1.5 * WEIGHT_BYTES, 2 * 4 * PRODUCT / BATCH
    assert exposed(1e9) == pytest.approx(sync / 1e9 - 0.5 * backward)
    assert exposed(1e15) == pytest.approx(0.5 * sync / 1e15)


def test_sharded_weights_are_gathered_twice_and_scattered_once_for_each_microbatch():
    found = priced(perceptron(2), ideal(4), data=4, microbatch=1, recompute="none", shard_weights=True)
    matrices, vector = 2 * 4 * WIDTH * WIDTH, 2 * WIDTH  # an addition does not need its weight again
    assert traffic(found, "data") == {"all_gather": 2 * (2 * matrices + vector), "reduce_scatter": 2 * WEIGHT_BYTES}


@pytest.mark.parametrize(
    ("optimizer", "weights", "each"), [(False, False, 16), (True, False, 4 + 12 / 4), (True, True, 16 / 4)]
)
def test_a_parameter_takes_sixteen_bytes_less_what_is_sharded(optimizer, weights, each):
    memory = plan(perceptron(2), ideal(4), data=4, shard_optimizer=optimizer, shard_weights=weights).plan["memory"]
    assert memory["weights"] + memory["gradients"] + memory["optimizer"] == each * WEIGHT_BYTES / 2


def test_a_pipeline_sends_each_microbatch_forward_and_its_gradient_back():
    found = priced(perceptron(4), ideal(4), data=1, pipeline=4, interleave=1, microbatch=2, **PLAIN)
    assert traffic(found, "pipeline") == {"send": 3 * 2 * (2 * BATCH * WIDTH)}


def test_the_first_stage_holds_as_many_microbatches_as_there_are_stages():
    def held(stages):
        found = plan(perceptron(8), ideal(stages), data=1, pipeline=stages, interleave=1, microbatch=1, **PLAIN)
        return found.plan["memory"]["activations"]

    per_block = 3 * 2 * WIDTH  # the inputs of two layers and of gelu
    assert held(4) == 4 * 2 * per_block
    assert held(2) == 2 * 4 * per_block


S, B, H, A, T = 256, 2, 512, 8, 4


def per_layer(measure, **pins):
    """What two more transformer layers add, halved."""

    def at(layers):
        settings = {"n_layer": layers, "n_embd": H, "n_head": A, "vocab_size": 512}
        model = ffcli.load("gpt2", settings=settings, dims={"batch": B, "seq": S})
        return measure(priced(model, "a100:4", tensor=T, microbatch=B, flash_attention=False, **pins))

    return at(5), at(3)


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
    more, fewer = per_layer(
        lambda found: found.estimate().memory["activations"], sequence_parallel=sequence_parallel, recompute=recompute
    )
    assert (more - fewer) / 2 == pytest.approx(formula, rel=0.01)


@pytest.mark.parametrize(
    ("sequence_parallel", "counts"), [(False, {"all_reduce": 4}), (True, {"all_gather": 6, "reduce_scatter": 4})]
)
def test_a_megatron_layer_moves_its_activations_a_fixed_number_of_times(sequence_parallel, counts):
    more, fewer = per_layer(
        lambda found: traffic(found, "tensor"), sequence_parallel=sequence_parallel, recompute="none"
    )
    norms = {"all_reduce": 4 * 2 * H}  # the gradients of two norms' weights and biases
    expected = Counter({kind: count * 2 * S * B * H for kind, count in counts.items()}) + Counter(norms)
    assert {kind: size / 2 for kind, size in (more - fewer).items()} == expected
