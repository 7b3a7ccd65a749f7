"""Finding the batch, and what a computation across it rules out."""

import pytest

import ffcli
from tests.search.cases import plan, small
from tests.search.odd import ODD


def test_a_sequence_first_model_is_split_along_its_batch():
    found = plan(ODD["sequence_first"](), "a100:2", data=2, microbatch=1)
    assert found.plan["workload"]["batch"] == 4
    assert found.tensors[found.outputs[0]].type.parallel.shard == (1, 2, 1)


def test_a_product_across_the_batch_does_not_make_the_features_the_batch():
    assert plan(ODD["across_the_batch"](), "a100:2").plan["workload"]["batch"] == 8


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


def test_an_input_that_nothing_reads_does_not_set_the_batch():
    assert plan(ODD["unused_sources"](), "a100:1").plan["workload"]["batch"] == 8


def batch_second(shape):
    b = ffcli.GraphBuilder()
    b.linear(b.input(shape, name="x"), 4)
    return b.build()


def test_the_size_that_the_model_calls_its_batch_is_the_batch(cli):
    graph = ffcli.to_json(batch_second([6, "batch", 8]))
    workload = cli("parallelize", "-", "--machine=a100:2", "--dim=batch=4", stdin=graph).json["plan"]["workload"]
    assert (workload["batch"], workload["batch_axes"]) == (4, {"x": 1})


@pytest.mark.parametrize("axis", [1, -2, {"x": 1}])
def test_the_user_may_name_the_batchs_axis(axis):
    assert ffcli.parallelize(batch_second([6, 4, 8]), "a100:2", batch_axis=axis).plan["workload"]["batch"] == 4


def test_an_axis_of_an_unknown_input_is_refused():
    with pytest.raises(ffcli.Error, match='unknown input "y"'):
        ffcli.parallelize(batch_second([6, 4, 8]), "a100:2", batch_axis={"y": 1})


@pytest.mark.parametrize("across", ["mean", "max", "softmax", "cumsum"])
def test_a_computation_across_the_batch_rules_out_microbatches(across):
    b = ffcli.GraphBuilder()
    x = b.linear(b.input([8, 16]), 16)
    mixed = getattr(b, f"reduce_{across}")(x, axes=[0], keepdims=True) if across in ("mean", "max") else None
    b.linear(b.sub(x, mixed or getattr(b, across)(x, axis=0)), 4)
    model = b.build()
    assert plan(model, "a100:1").plan["choices"]["microbatch"] == 8
    with pytest.raises(ffcli.Error, match="across the batch"):
        plan(model, "a100:1", microbatch=2)


def test_a_batch_norm_may_see_a_microbatch_and_the_plan_says_so():
    assert plan(small("resnet50"), "a100:1", microbatch=2).plan["microbatch_statistics"]
    assert not plan(small("resnet50"), "a100:1", microbatch=4).plan["microbatch_statistics"]
