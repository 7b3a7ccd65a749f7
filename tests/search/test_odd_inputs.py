"""The planner's promises, on graphs, machines and pins that are out of the ordinary."""

import itertools

import pytest

import ffcli
from ffcli import cost, to_json, verify
from ffcli.costs.machine import preset_machine
from ffcli.errors import Error
from ffcli.search.candidates import NEAR_TIE
from ffcli.step.choices import Pins
from tests.search.cases import ideal, perceptron, plan, search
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
    searched = search(model, machine).run(Pins(**pins)).best
    assert verify(found, model).ok
    assert to_json(cost(found)) == to_json(found)
    assert found.plan["step_seconds"] == pytest.approx(searched.seconds)
    assert found.plan["peak_bytes"] == searched.peak_bytes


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
def test_pins_are_honoured_or_refused_by_name_and_gain_no_more_than_a_near_tie(count):
    machine = preset_machine("a100:6").model_copy(update={"devices_per_node": 3})
    searching = search(perceptron(1, batch=6, width=3072), machine)
    best = searching.run(Pins()).best.seconds
    for given in map(dict, itertools.combinations(PINS, count)):
        pins = Pins(**given)
        try:
            found = searching.run(pins)
            refusal = None if found else searching.space(pins).obstacle()
        except Error as error:
            refusal = error
        if refusal:
            assert any(f"{key}=" in str(refusal) for key in given)
        else:
            assert {key: getattr(found.best.choices, key) for key in given} == given
            assert found.best.seconds * NEAR_TIE >= best, given


@pytest.mark.slow
def test_inception_is_priced_alike_again():
    found = plan(ffcli.load("inception_v3"), "a100:8", budget=4)
    assert to_json(cost(found)) == to_json(found)


@pytest.mark.parametrize("trainable", [True, False])
def test_mfu_counts_only_the_gradients_that_are_computed(trainable):
    b = ffcli.GraphBuilder()
    b.matmul(b.input([8192, 8192]), b.weight([8192, 8192], trainable=trainable))
    record = plan(b.build(), "a100:1", microbatch=8192).plan
    flops = 2 * 8192**3 * (1 + trainable)
    assert record["throughput"]["mfu"] == pytest.approx(flops / record["step_seconds"] / record["machine"]["flops"])


def test_mfu_leaves_out_the_keys_beyond_a_window():
    def counted_flops(window):
        settings = {"num_hidden_layers": 1, "sliding_window": window}
        record = plan(ffcli.load("llama", settings=settings, dims={"batch": 1, "seq": 4096}), "a100:1").plan
        return record["throughput"]["mfu"] * record["step_seconds"] * record["machine"]["flops"]

    # Two products for each query, key and feature, and two more for each in the backward pass.
    assert counted_flops(8192) - counted_flops(1024) == pytest.approx(2 * 6 * 4096 * (4096 - 1024) * 4096, rel=0.02)


def test_a_node_with_no_rule_runs_as_copies_on_the_whole_batch(cli):
    declared = {"name": "noise", "shape": [8, 16], "dtype": "float32", "declared": True}
    nodes = [
        {"name": "x", "op": "input", "attrs": {"shape": [8, 16]}},
        {"name": "a", "op": "linear", "inputs": ["x"], "attrs": {"out_features": 16}},
        {"name": "noise", "op": "torch", "inputs": ["a"], "attrs": {"target": "aten.poisson"}, "outputs": [declared]},
        {"name": "b", "op": "linear", "inputs": ["noise"], "attrs": {"out_features": 16}},
    ]
    saved = cli("parallelize", "-", "--machine=a100:2", "--pin=data=2", stdin={"nodes": nodes})
    noise = next(node for node in saved.json["nodes"] if node["name"] == "noise")
    assert noise["outputs"][0]["parallel"] == {"shard": [1, 1], "sum": 1, "copy": 2}
    assert saved.json["plan"]["choices"]["microbatch"] == 4
    assert cli("cost", "-", stdin=saved.data).data == saved.data


def test_a_weight_that_no_output_needs_stays_in_the_plan_and_takes_memory():
    def planned(*, with_spares):
        b = ffcli.GraphBuilder()
        x = b.input([8, 16])
        y = b.linear(x, 16, name="used")
        if with_spares:
            b.weight([1000], name="spare")
            b.linear(x, 100, use_bias=False, name="pooler")
        return plan(b.build(y), "a100:2", data=2, shard_optimizer=False)

    found, lean = planned(with_spares=True), planned(with_spares=False)
    assert {"spare", "pooler.weight"} <= found.tensors.keys()
    assert found.plan["memory"]["weights"] - lean.plan["memory"]["weights"] == 2 * (1000 + 1600)
    assert to_json(cost(found)) == to_json(found)
