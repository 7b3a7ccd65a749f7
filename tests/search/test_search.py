import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffcli
from ffcli.plan.candidates import Bounds
from ffcli.plan.choices import Pins
from ffcli.plan.elimination import MAX_WIDTH, Eliminator
from ffcli.plan.machine import preset_machine
from ffcli.plan.options import left
from ffcli.plan.program import Program
from ffcli.plan.search import Search
from ffcli.plan.stages import balanced
from ffcli.run.verify import verify
from tests.search.cases import SMALL, perceptron, plan, small


@given(st.lists(st.sets(st.integers(0, 5), min_size=1, max_size=3), max_size=9), st.integers(0, 99))
def test_elimination_finds_the_least_sum(scopes, seed):
    random = np.random.default_rng(seed)
    terms = [(number, tuple(scope)) for number, scope in enumerate(scopes)]
    tables = [random.random((3,) * len(scope)) for scope in scopes]

    def total(values):
        return sum(tables[number][tuple(values[v] for v in scope)] for number, scope in terms)

    found = Eliminator(6, terms).minimize(tables.__getitem__)
    assert total(found) == pytest.approx(min(map(total, itertools.product(range(3), repeat=6))))


def test_elimination_holds_variables_where_it_would_be_too_wide():
    count = MAX_WIDTH + 4
    eliminator = Eliminator(count, [("differ", pair) for pair in itertools.combinations(range(count), 2)])
    assert eliminator.minimize(lambda kind: 1 - np.eye(2)) == [0] * count


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.data())
def test_stages_are_as_even_as_brute_force_makes_them(weights, data):
    count = data.draw(st.integers(1, len(weights)))
    elapsed = [0, *itertools.accumulate(weights)]

    def slowest(ends):
        return max(elapsed[b] - elapsed[a] for a, b in itertools.pairwise(ends))

    ends = balanced(elapsed, count)
    cuts = itertools.combinations(range(1, len(weights)), count - 1)
    assert ends == sorted(set(ends))
    assert slowest(ends) == min(slowest([0, *cut, len(weights)]) for cut in cuts)


def tiny_graph(shape, batch, widths):
    b = ffcli.GraphBuilder()
    x = b.linear(b.input([batch, widths[0]]), widths[1])
    if shape == "chain":
        b.linear(b.relu(x), widths[2])
    elif shape == "residual":
        b.add(x, b.linear(x, widths[1]))
    else:
        b.linear(x, widths[2])
        b.linear(x, widths[0])
    return b.build()


def makes_partial_sums(program, layouts):
    reads = (
        pair
        for node, read in zip(program.nodes, layouts.read, strict=True)
        for pair in zip(node.operands, read, strict=True)
    )
    return any(
        not program.data[name].weight and left(want) != want and layouts.made.get(name) != want for name, want in reads
    )


@pytest.mark.parametrize(
    ("shape", "batch", "widths"),
    [
        ("chain", 2, [16384, 512, 6]),
        ("chain", 4096, [512, 16384, 512]),
        ("residual", 4096, [6, 16384, 6]),
        ("fork", 2, [512, 16384, 16384]),
    ],
)
def test_the_search_finds_the_optimum_of_a_graph_small_enough_to_enumerate(shape, batch, widths):
    machine = preset_machine("a100:4").model_copy(update={"devices_per_node": 2})
    search = Search(Program(tiny_graph(shape, batch, widths)), machine)
    pins = Pins(microbatch=batch // 2, mixed=True)  # mixed leaves every operator every split
    space = search.space(pins)
    every = [
        candidate.seconds
        for family in space.families()
        for choices in [family._replace(microbatch=size) for size in space.microbatches(family)]
        for values in itertools.product(*map(range, search.problem.domains(choices)))
        if not makes_partial_sums(search.program, search.problem.layouts(values, choices))
        for candidate in search.pricer.candidates(values, choices, space, Bounds())
    ]
    assert search.run(pins)[0].seconds == pytest.approx(min(every), rel=1e-6)


def test_no_pin_gives_a_faster_plan_than_the_search_finds_alone():
    search = Search(Program(perceptron(3, batch=64, width=4096)), preset_machine("a100:4"))
    best = search.run(Pins())[0].seconds
    for data, tensor, microbatch in itertools.product([1, 2, 4], [1, 2, 4], [1, 4, 16]):
        if data * tensor <= 4:
            assert search.run(Pins(data=data, tensor=tensor, microbatch=microbatch))[0].seconds >= best * (1 - 1e-9)


@pytest.mark.parametrize("name", SMALL)
def test_the_plan_of_a_built_in_computes_the_model_and_beats_its_baselines(name):
    model = small(name)
    found = plan(model, "a100:4", budget=4)
    assert verify(found, model).ok
    baselines = found.plan["baselines"]
    assert baselines["data_parallel"] is not None
    assert all(found.plan["step_seconds"] <= other["step_seconds"] for other in baselines.values() if other)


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
        ("gpt2", {"n_layer": 2}, {"c_proj"}),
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
    roomy = plan(model, "a100:4").plan
    tight = preset_machine("a100:4").model_copy(update={"memory_bytes": roomy["peak_bytes"] * 6 // 10})
    squeezed = plan(model, tight).plan
    assert squeezed["peak_bytes"] <= tight.memory_bytes
    assert squeezed["step_seconds"] > roomy["step_seconds"]


def test_the_budget_lets_a_rewrite_that_pays_be_used():
    plain, rewritten = (plan(small("split_test"), "a100:1", budget=budget) for budget in (0, 4))
    assert rewritten.plan["step_seconds"] < plain.plan["step_seconds"]
    assert len(rewritten.nodes) < len(plain.nodes)


@pytest.mark.parametrize(
    ("name", "dims"),
    [("llama_dynamo_noopt", {"seq": 8}), ("mobilenetv2_dynamo", {"height": 32, "width": 32})],
)
def test_the_plan_of_an_onnx_export_computes_the_model(reference_data, name, dims):
    model = ffcli.load(reference_data / "onnx" / "models" / f"{name}.onnx", dims=dims | {"batch": 4})
    found = plan(model, "a100:4", data=2, tensor=2)
    assert found.plan["baselines"]["data_parallel"]["fits"]
    assert verify(found, model).ok


@pytest.mark.slow
def test_a_large_graph_is_tried_with_mixed_layouts_in_a_pipeline():
    model = ffcli.load("vit", settings={"num_hidden_layers": 4}, dims={"batch": 12})
    assert plan(model, "h100:16").plan["step_seconds"] <= plan(model, "h100:16", mixed=True).plan["step_seconds"]
