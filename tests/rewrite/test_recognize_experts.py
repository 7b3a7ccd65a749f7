import pytest

import ffcli
from ffcli.analysis.summary import summarize
from tests.rewrite.graphs import check_same, graph, ops
from tests.rewrite.recognition_samples import clamped_swiglu, grouped_experts, swiglu


def recognized(**options):
    before = graph(lambda b, x: grouped_experts(b, x, **options), x=["batch", "seq", 8])
    after = ffcli.substitute(before, "recognize")
    check_same(before, after)
    return after


@pytest.mark.parametrize("hidden", [swiglu, clamped_swiglu, lambda b, x: b.scalar_pow(b.relu(x), 2)])
def test_the_experts_and_their_router_keep_the_batch_and_the_sequence(hidden):
    model = recognized(hidden=hidden)
    assert "experts" in ops(model)
    assert {"reshape", "sort", "grouped_matmul"}.isdisjoint(ops(model))


@pytest.mark.parametrize(
    "options", [{"divisor": 3}, {"hidden": lambda b, x: b.tanh(x)}, {"hidden": lambda b, x: b.scalar_pow(b.silu(x), 2)}]
)
def test_grouped_products_that_compute_something_else_stay(options):
    assert "experts" not in ops(recognized(**options))


def test_the_active_parameters_are_the_same_before_and_after():
    before = graph(lambda b, x: grouped_experts(b, x, bias=True), x=["batch", "seq", 8])
    counts = [
        summarize(model).total.active_parameters.value for model in (before, ffcli.substitute(before, "recognize"))
    ]
    assert counts == [9 * 3 + 2 * (9 * 10 + 6 * 8)] * 2
