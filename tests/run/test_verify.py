"""What `verify` passes, what it catches, and what it refuses to run."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from ffcli import Error, GraphBuilder, load, to_json
from ffcli.errors import CannotRun, Notice
from ffcli.formats.graph_file import read_graph
from ffcli.run.budget import peak_bytes
from ffcli.run.inputs.drawing import SeededValues
from ffcli.run.inputs.sizing import bind_all
from ffcli.run.verify import verify
from tests.run.evaluation import evaluate

SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 20, "num_attention_heads": 8}
SET = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


def model(body, shape=(4, 8), dtype="float32", mesh=None):
    b = GraphBuilder(mesh=mesh)
    return b.build(b.identity(body(b, b.input(shape, dtype, name="x")), name="y"))


def scaled(factor, dtype="float32"):
    return model(lambda b, x: b.tanh(b.scalar_mul(b.linear(x, 8, name="fc"), factor, name="scaled")), dtype=dtype)


def deep(b, x, layers=150):
    for layer in range(layers):
        x = b.linear(x, 128, activation="relu", name=f"fc{layer}")
    return x


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [("float64", 1e-11, 1e-7), ("float32", 1e-6, 1e-3), ("float16", 1e-3, 3e-2), ("bfloat16", 1e-2, 0.2)],
)
def test_the_tolerance_fits_the_type(dtype, passes, fails):
    assert verify(scaled(1 + passes, dtype), scaled(1, dtype)).ok
    assert verify(scaled(1 + fails, dtype), scaled(1, dtype)).failure.tensor == "scaled"


def test_a_narrow_type_upstream_widens_the_tolerance():
    def through_half(factor):
        return model(lambda b, x: b.cast(b.scalar_mul(b.cast(x, "float16"), factor), "float32"))

    assert verify(through_half(1.001), through_half(1)).ok


def test_steps_within_the_tolerance_add_up_to_the_error_that_is_reported():
    def chain(factor):
        def body(b, x):
            for _ in range(32):
                x = b.scalar_mul(x, factor)
            return x

        return model(body, dtype="bfloat16")

    (output,) = verify(chain(1 + 1 / 64), chain(1)).outputs
    assert output.difference
    assert output.error == pytest.approx((1 + 1 / 64) ** 32 - 1)


def test_a_small_error_at_the_start_of_a_deep_model_shows_at_its_end():
    right, wrong = (model(lambda b, x, k=k: deep(b, b.scalar_mul(x, k, name="first"), 40)) for k in (1, 1.1))
    assert 1e-2 < np.abs(evaluate(right, SeededValues(right))["y"]).mean() < 1e2
    assert verify(wrong, right).failure.tensor == "first"


def test_tensors_that_share_only_a_name_do_not_fail_a_model():
    first = model(lambda b, x: b.scalar_mul(b.scalar_mul(x, 2, name="h"), 3))
    assert verify(first, model(lambda b, x: b.scalar_mul(b.scalar_mul(x, 3, name="h"), 2))).ok


def test_rounding_in_partial_sums_does_not_tip_a_tie():
    assert verify(model(lambda b, x: b.sign(b.reduction(b.partial(b.relu(x), 4), 4)), (32, 32))).ok


def test_a_mask_with_infinities_may_be_partial_sums():
    def masked(b, x):
        x = b.where(b.greater(x, b.constant(value=0.0)), x, b.constant(value="-inf"))
        return b.reduction(b.mul(b.partial(x, 2), b.replicate(x, 2)), 2)

    assert verify(model(masked)).ok


def test_an_onnx_operator_with_an_omitted_operand_splits_its_batch_within_its_types_tolerance():
    b = GraphBuilder()
    x = b.repartition(b.input([9, 4, 64], name="x"), 1, 4)
    w, r = (b.replicate(b.weight([1, 256, 64]), 4) for _ in range(2))
    state = b.repartition(b.input([1, 4, 64], name="state"), 1, 4)
    document = json.loads(to_json(b.build()))
    attrs = {"type": "LSTM", "opset": 14, "attributes": {"hidden_size": 64}}
    inputs = [x.name, w.name, r.name, "", "", state.name]
    document["nodes"].append({"name": "y", "op": "onnx", "inputs": inputs, "attrs": attrs})
    verdict = verify(read_graph(document | {"outputs": ["y"]}))
    assert verdict.ok
    assert verdict.graph.tensors["y"].type.parallel.shard == (1, 1, 4, 1)


def test_a_task_reads_only_its_own_device():
    def sliced(b, x):
        return b.relu(b.repartition(b.repartition(x, 0, 2, ["a"]), 1, 2, ["b"]), name="r")

    graph = model(sliced, (4, 4), mesh={"a": 2, "b": 2})
    node = graph.producers["r"]
    tensor, parallel = node.outputs[0], node.outputs[0].type.parallel
    swapped = parallel._replace(layout=parallel.layout._replace(shard=(("b",), ("a",))))
    wrong = replace(node, outputs=(replace(tensor, type=tensor.type._replace(parallel=swapped)),))
    assert verify(replace(graph, nodes=tuple(wrong if n is node else n for n in graph.nodes))).failure.tensor == "r"


def test_values_suit_their_uses_and_depend_only_on_name_and_seed():
    b = GraphBuilder()
    ids = b.cast(b.reshape(b.repartition(b.input([8, 50], "int32", name="ids"), 0, 2), [400]), "int64")
    seen = b.cast(b.input([4, 9], "int64", name="seen"), "float32")
    y = b.batch_norm(b.embedding(ids, 7, 16), statistics="running", name="bn")
    graph = b.build(y, b.softmax(b.scalar_mul(b.scalar_sub(seen, 1), 1e4)))
    values = SeededValues(graph)
    assert set(values["ids"].flat) == set(range(7))
    assert set(values["seen"].flat) == {0, 1}
    assert values["seen"][:, 0].all()
    assert (values["bn.running_var"] > 0).all()
    assert all(len(set(values[name])) == 16 for name in ("bn.weight", "bn.bias"))
    assert np.array_equal(values["ids"], SeededValues(scaled(1), graph)["ids"])
    assert not np.array_equal(values["ids"], SeededValues(graph, seed=1)["ids"])


def test_unbound_symbols_get_small_distinct_values_that_fit():
    b = GraphBuilder()
    b.conv(b.repartition(b.input(["batch", 3, "height", "width"]), 0, 4), 2, 21)
    b.add(b.concat([b.input(["past"]), b.input(["seq"])]), b.input(["all"]))
    b.assume("batch*width >= 100")
    _, dims = bind_all([b.build()])
    assert dims["batch"] % 4 == 0
    assert dims["all"] == dims["past"] + dims["seq"]
    assert 21 <= min(dims["height"], dims["width"]) <= max(dims.values()) < 64
    assert len(set(dims.values())) == len(dims)


def test_a_mask_with_a_length_of_its_own_covers_the_cache_and_the_new_positions():
    b = GraphBuilder()
    keys = b.concat([b.input(["past"]), b.input(["seq"])])
    graph = b.build(b.mul(keys, b.take(b.input(["all"], name="attention_mask"), b.arange("past + seq"))))
    assert verify(graph).ok


def test_a_size_in_one_model_settles_a_symbol_in_the_other():
    assert verify(*(model(lambda b, x: b.relu(x), (n, 2)) for n in (3000, "batch"))).dims == {"batch": 3000}


def test_a_size_that_depends_on_data_does_not_block_a_run():
    graph = model(lambda b, x: b.transpose(b.onnx(b.relu(x), type="NonZero", opset=13)), ("batch", 8))
    verdict = verify(graph, graph)
    assert verdict.ok
    assert list(verdict.dims) == ["batch"]


@pytest.mark.slow
def test_weights_are_drawn_late_and_freed_early():
    graph = model(deep)
    verify(scaled(1))  # imports are not the run's memory
    tracemalloc.start()
    verify(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    weight = 128 * 128 * 8
    assert weight < peak_bytes(graph) < 4 * weight
    assert peak < 15 * weight


def test_agreement_on_nothing_finite_is_mentioned():
    with pytest.warns(Notice, match='no element of "y" is finite'):
        verify(model(lambda b, x: b.sqrt(b.neg(b.exp(x)))))


def test_models_whose_names_or_shapes_do_not_match_are_refused():
    with pytest.raises(Error, match=r'"x" is \[4, 8\] in the model, but \[4, 9\]'):
        verify(model(lambda b, x: x), model(lambda b, x: x, (4, 9)))
    with pytest.raises(Error, match='outputs are "fc", but the reference\'s are "y"'):
        verify(replace(scaled(1), outputs=("fc",)), scaled(1))
    with pytest.raises(Error, match=r'only one of the models reads "a\.weight"'):
        verify(*(model(lambda b, x, name=name: b.linear(x, 2, name=name)) for name in "ab")).check()


def test_an_input_of_unknown_rank_cannot_be_run():
    with pytest.raises(CannotRun, match="shape is unknown"):
        verify(model(lambda b, x: x, None))


def test_a_difference_exits_1_and_names_the_first_tensor(cli, tmp_path):
    (reference := tmp_path / "reference.json").write_text(to_json(scaled(1)))
    result = cli("verify", "-", "--against", reference, "--format", "table", stdin=to_json(scaled(2)))
    assert result.code == 1
    assert "differs" in result.out
    assert 'node "scaled" (scalar_mul): tensor "scaled" differs' in result.err


def test_a_model_too_large_for_memory_exits_3_with_advice(cli):
    result = cli("verify", "-", stdin=to_json(model(lambda b, x: b.relu(x), (2**22, 2**22))))
    assert (result.code, result.out) == (3, "")
    assert all(words in result.err for words in ("TiB of memory", "--set", "--dim"))


def test_options_go_to_whichever_model_has_the_name(cli):
    text = to_json(load("llama", settings=SMALL, dims={"batch": 3}))
    result = cli("verify", "-", "--against", "llama", *SET, "--dim", "batch=3", "--seed", 5, stdin=text).json
    assert (result["ok"], list(result["dims"]), result["seed"]) == (True, ["seq"], 5)
    for flag, item, words in (("--set", "vocab_sze=3", '"vocab_size"'), ("--dim", "bach=3", '"batch"')):
        refusal = cli("verify", "-", "--against", "llama", *SET, flag, item, stdin=text)
        assert refusal.code == 1
        assert f"did you mean {words}" in refusal.err


def test_copies_of_a_constant_are_computed_with_in_its_own_type():
    b = GraphBuilder(mesh={"data": 2})
    scale = b.exp(b.replicate(b.constant(value=[0.6, 1.7]), 2, mesh_axes=["data"]))
    assert scale.type.value == tuple(np.exp(np.float32([0.6, 1.7])).tolist())
    assert verify(b.build(scale)).ok
