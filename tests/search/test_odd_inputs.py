"""The planner's promises, on graphs, machines and pins that are out of the ordinary."""

import itertools

import pytest

import ffcli
from ffcli.errors import Error
from ffcli.formats.graph_file import to_json
from ffcli.plan.choices import Pins
from ffcli.plan.machine import preset_machine
from ffcli.plan.pricing import cost
from ffcli.plan.program import Program
from ffcli.plan.search import Search
from ffcli.plan.variants import prepared
from ffcli.run.verify import verify
from tests.search.cases import ideal, perceptron, plan
from tests.search.odd import ODD


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize(
    ("machine", "pins"),
    [
        ("a100:4", {"tensor": 2, "shard_weights": True, "branches": False, "mixed": True}),
        pytest.param("a100:4", {}, marks=pytest.mark.slow),
        pytest.param("a100:7", {}, marks=pytest.mark.slow),
        pytest.param("a100:1", {}, marks=pytest.mark.slow),
    ],
)
def test_an_odd_graphs_plan_computes_it_and_costs_what_the_search_said(name, machine, pins):
    model = ODD[name]()
    found = plan(model, machine, **pins)
    target = preset_machine(machine)
    searched = Search(Program(prepared(model, target.devices)), target).run(Pins(**pins))[0]
    assert verify(found, model).ok
    assert to_json(cost(found)) == to_json(found)
    assert found.plan["step_seconds"] == pytest.approx(searched.seconds)
    assert found.plan["peak_bytes"] == searched.peak_bytes


def test_an_input_that_nothing_reads_does_not_set_the_batch():
    assert plan(ODD["unused_sources"](), "a100:1").plan["workload"]["batch"] == 8


def test_a_model_with_no_weights_can_be_sliced_along_the_tensor_axis():
    b = ffcli.GraphBuilder()
    b.relu(b.input([1, 1 << 24]))
    alone, sliced = (plan(b.build(), ideal(count, memory_bandwidth=1e9)).plan["time"]["forward"] for count in (1, 4))
    assert sliced == pytest.approx(alone / 4)


def test_copies_are_chosen_where_splitting_the_batch_costs_more_than_it_saves():
    model = ODD["scalar_loss"]()
    assert (
        plan(model, "a100:4").plan["step_seconds"] <= plan(model, "a100:4", mixed=True, tensor=4).plan["step_seconds"]
    )


@pytest.mark.parametrize(
    ("shape", "words"), [([0, 4], "the batch is empty"), ([2**62] * 4, r"limit of 2\^63 elements")]
)
def test_an_empty_batch_or_an_absurd_size_is_refused(shape, words):
    b = ffcli.GraphBuilder()
    b.relu(b.input(shape))
    with pytest.raises(Error, match=words):
        plan(b.build(), "a100:2")


def test_a_step_that_takes_no_time_is_refused():
    with pytest.raises(Error, match="takes no time"):
        plan(ODD["only_views"](), ideal(1))


@pytest.mark.parametrize(
    ("pin", "axis"),
    [
        ("shard_weights", "data"),
        ("shard_optimizer", "data"),
        ("sequence_parallel", "tensor"),
        ("mixed", "tensor"),
        ("branches", "pipeline"),
    ],
)
def test_a_pin_to_true_gets_an_axis_to_work_on(pin, axis):
    assert plan(ODD["towers"](), "a100:2", **{pin: True}).plan["choices"][axis] == 2


def test_sharding_may_be_pinned_where_there_can_be_no_replicas():
    assert plan(ODD["one_sample"](), "a100:2", shard_optimizer=True).plan["choices"]["shard_optimizer"]


PINS = [
    *itertools.product(["data", "tensor", "pipeline"], [1, 3]),
    *itertools.product(["interleave", "microbatch"], [2]),
    *itertools.product(["sequence_parallel", "shard_optimizer", "shard_weights", "mixed", "branches"], [True]),
    ("recompute", "full"),
    ("shard_optimizer", False),
]


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_pins_are_honoured_or_refused_by_name_and_never_speed_the_plan_up(count):
    machine = preset_machine("a100:6").model_copy(update={"devices_per_node": 3})
    search = Search(Program(perceptron(1, batch=6, width=3072)), machine)
    best = search.run(Pins())[0].seconds
    for given in map(dict, itertools.combinations(PINS, count)):
        pins = Pins(**given)
        try:
            found = search.run(pins)
            refusal = None if found else search.space(pins).obstacle()
        except Error as error:
            refusal = error
        if refusal:
            assert any(f"{key}=" in str(refusal) for key in given)
        else:
            assert all(pins.admit(candidate.choices) for candidate in found), given
            assert found[0].seconds >= best * (1 - 1e-9), given


@pytest.mark.slow
def test_inception_is_planned_no_slower_than_its_baselines_and_priced_alike_again():
    found = plan(ffcli.load("inception_v3"), "a100:8", budget=4)
    assert all(found.plan["step_seconds"] <= other["step_seconds"] for other in found.plan["baselines"].values())
    assert to_json(cost(found)) == to_json(found)


def test_a_sequence_first_model_is_split_along_its_batch():
    found = plan(ODD["sequence_first"](), "a100:2", data=2, microbatch=1)
    assert found.plan["workload"]["batch"] == 4
    assert found.tensors[found.outputs[0]].type.parallel.shard == (1, 2, 1)


def test_a_product_across_the_batch_does_not_make_the_features_the_batch():
    assert plan(ODD["across_the_batch"](), "a100:2").plan["workload"]["batch"] == 8


@pytest.mark.parametrize("trainable", [True, False])
def test_mfu_counts_only_the_gradients_that_are_computed(trainable):
    b = ffcli.GraphBuilder()
    b.matmul(b.input([8192, 8192]), b.weight([8192, 8192], trainable=trainable))
    record = plan(b.build(), "a100:1", microbatch=8192).plan
    flops = 2 * 8192**3 * (1 + trainable)
    assert record["throughput"]["mfu"] == pytest.approx(flops / record["step_seconds"] / record["machine"]["flops"])


@pytest.mark.parametrize("name", ["mask_as_long_as_the_batch", "large_mask", "large_broadcast_mask", "stacked_cache"])
def test_a_mask_or_a_cache_is_not_taken_for_the_batch(name):
    found = plan(ODD[name](), "a100:2", data=2, microbatch=1)
    assert found.plan["workload"]["batch"] == 4
    assert found.tensors[found.outputs[0]].type.parallel.shard == (2, 1, 1, 1)


def test_an_operator_that_needs_the_whole_batch_does_not_make_the_sequence_the_batch():
    b = ffcli.GraphBuilder()
    b.linear(b.reverse(b.linear(b.input([4, 6, 2]), 2), 0), 2)
    assert plan(b.build(), "a100:1").plan["workload"]["batch"] == 4


@pytest.mark.parametrize("other", [[16, 2], [16, 4]])
def test_one_sample_stays_one_beside_an_input_as_long_as_its_sequence(other):
    b = ffcli.GraphBuilder()
    x = b.add(b.input([1, 1, 16, 2]), b.linear(b.input(other), 2))
    b.attention(x, x, x)
    assert plan(b.build(), "a100:1").plan["workload"]["batch"] == 1
