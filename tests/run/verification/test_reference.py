"""Models that differ only in ways that one small, ordinary run would miss, and models that differ only by rounding."""

from dataclasses import replace

import numpy as np
import pytest

from ffcli import GraphBuilder, load, parallelize, to_json
from ffcli.errors import CannotRun
from ffcli.ir.arrays import Values
from ffcli.ir.frozen import FrozenMap
from ffcli.rewrite.decompose import decompose_ops
from ffcli.run.inputs.drawing import drawn_values
from ffcli.run.inputs.supply import Origins
from ffcli.run.verify import verify

RANDOM = np.random.default_rng(0)
SEQUENCE = ("batch", 2, "seq", 4)


def model(body, shape=(4, 8), dtype="float32", name="x", **values):
    b = GraphBuilder()
    graph = b.build(b.identity(body(b, b.input(shape, dtype, name=name)), name="y"))
    return replace(graph, values=Values.of(values))


def same(b, x):
    return x


def differ(first, second, **options):
    graphs = model(first, **options), model(second, **options)
    return not verify(*graphs).ok and not verify(*graphs[::-1]).ok


def layer(b, x):
    return b.linear(x, 8, use_bias=False, name="fc")


def test_each_model_runs_on_its_own_values_and_borrows_those_that_it_lacks():
    w = RANDOM.normal(size=(8, 8))
    stored, other, bare = model(layer, **{"fc.weight": w}), model(layer, **{"fc.weight": w.T}), model(layer)
    assert verify(stored, other).failure.tensor == "fc.weight"
    assert verify(bare, stored).origins == (Origins(borrowed=1), Origins(own=1))
    assert verify(stored, other, random_weights=True).origins == (Origins(drawn=1),) * 2
    assert verify(stored, other, random_weights=True).ok


def test_the_drawn_values_are_those_that_a_check_draws():
    bare = model(lambda b, x: b.conv_transpose(x, 2, 3, 2, name="up"), ("batch", 3, "n"))
    renamed = model(lambda b, x: b.conv_transpose(x, 2, 3, 2, name="other"), ("batch", 3, "n"))
    values = {name.replace("up", "other"): array for name, array in drawn_values(bare, 5).items()}
    assert verify(replace(renamed, values=Values.of(values)), bare, seed=5).ok


def test_one_row_of_a_large_table_is_found():
    def by_position(b, x):
        return b.add(x, b.embedding(b.arange("seq"), 3000, 2, name="e"))

    table = RANDOM.normal(size=(3000, 2))
    changed = table.copy()
    changed[2345] += 1
    for body, kind in [
        (lambda b, x: b.embedding(x, 3000, 2, name="e"), ((2, 3), "int64")),
        (by_position, (("seq", 2),)),
    ]:
        assert not verify(*(model(body, *kind, **{"e.weight": array}) for array in (table, changed))).ok


def test_a_weight_that_few_inputs_get_past_a_relu_is_found():
    def rare(b, x):
        return b.linear(b.relu(b.scalar_sub(x, 3)), 1, use_bias=False, name="fc")

    graphs = [model(rare, (1, 64), **{"fc.weight": np.r_[k, np.ones(63)][None]}) for k in (1.0, 2.0)]
    assert not any(verify(*graphs, seed=seed).ok for seed in range(4))


def test_a_stored_difference_that_no_output_shows_is_mentioned():
    def first_column(b, x):
        return b.slice(layer(b, x), [1], [0], [1])

    graphs = [model(first_column, **{"fc.weight": np.diag([1.0] + [k] * 7)}) for k in (1, 2)]
    assert 'other numbers in "fc.weight"' in verify(*graphs).notes[0]


@pytest.mark.parametrize("windows", [(4, None), (300, 301)])
def test_a_window_is_passed(windows):
    bodies = [lambda b, x, w=w: b.attention(x, x, x, causal=True, window=w) for w in windows]
    assert differ(*bodies, shape=SEQUENCE)
    assert not verify(*(decompose_ops(model(body, SEQUENCE)) for body in bodies)).ok


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_a_window_is_passed_whatever_each_model_calls_the_length(names):
    bodies = [lambda b, x, w=w: b.attention(x, x, x, causal=True, window=w) for w in (60, None)]
    assert not verify(*(model(body, (2, name, 4)) for body, name in zip(bodies, names, strict=True))).ok


def test_limits_on_positions_and_sizes_are_passed():
    def positions(limit):
        return lambda b, x: b.mul(x, b.cast(b.clip(b.arange("seq"), max=limit), "float32"))

    assert differ(positions(900), positions(None), shape=["seq"])
    assert differ(lambda b, x: b.slice(x, [0], [0], [700]), same, shape=["seq"])
    assert differ(lambda b, x: b.tril(x, 40), same, shape=["n", "n"])


def test_a_limit_that_only_one_model_has_and_no_run_can_pass_gives_no_verdict():
    bodies = [lambda b, x, w=w: b.attention(x, x, x, window=w) for w in (4_000_000, None)]
    with pytest.raises(CannotRun, match="a limit that only one of the models has"):
        verify(*(model(body, SEQUENCE) for body in bodies))
    assert "4,000,000" in verify(*[model(bodies[0], SEQUENCE)] * 2).notes[0]


def test_large_small_and_exact_numbers_are_reached():
    def compared(name, number, dtype):
        return lambda b, x: getattr(b, name)(x, b.constant(value=number, dtype=dtype))

    assert differ(lambda b, x: b.clip(x, 0, 5000), lambda b, x: b.relu(x))
    assert differ(lambda b, x: b.layer_norm(x, eps=1e-5, name="n"), lambda b, x: b.layer_norm(x, eps=1e-6, name="n"))
    assert differ(compared("greater", 0.5, "float32"), compared("greater_equal", 0.5, "float32"))
    assert differ(compared("equal", 50256, "int64"), compared("equal", 50257, "int64"), dtype="int64")
    assert differ(lambda b, x: b.relu(x), same, shape=())


def test_an_onnx_operator_gets_negative_integers():
    def remainder(fmod):
        three = {"value": 3, "dtype": "int64"}
        return lambda b, x: b.onnx(x, b.constant(**three), type="Mod", opset=13, attributes={"fmod": fmod})

    assert differ(remainder(0), remainder(1), dtype="int64")


def test_both_values_of_a_flag_are_tried():
    def chosen(otherwise):
        return lambda b, x: b.where(x, b.constant(value=1.0), b.constant(value=otherwise))

    assert differ(chosen(2.0), chosen(3.0), shape=(), dtype="bool")


def test_a_cast_rounds_and_a_narrow_type_overflows():
    def through(dtype, inside=same, shift=0):
        return lambda b, x: b.scalar_sub(b.cast(inside(b, b.cast(b.scalar_add(x, shift), dtype)), "float32"), shift)

    assert differ(through("bfloat16", shift=1000), same)
    assert differ(through("float16", shift=1e5), same)
    assert differ(through("float16", lambda b, x: b.scalar_div(b.scalar_mul(x, 6e4), 6e4)), same)
    assert differ(through("float16"), same)
    assert verify(model(through("float16", lambda b, x: b.relu(x))), model(lambda b, x: b.relu(x))).ok
    nudged = [model(lambda b, x, k=k: through("float16")(b, b.scalar_mul(x, k)), (64, 64)) for k in (1, 1 + 1e-6)]
    assert verify(*nudged).ok


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int64"])
def test_a_name_does_not_make_a_mask(dtype):
    assert differ(lambda b, x: b.mul(x, x), same, dtype=dtype, name="masked_image")


def test_an_image_that_is_also_tested_keeps_its_numbers():
    def where_set(power):
        return lambda b, x: b.where(b.cast(x, "bool"), b.scalar_pow(x, power), b.constant(value=7.0))

    assert differ(where_set(3), where_set(1))


def test_both_models_draw_the_same_dropout_masks():
    def twice(b, x):
        return b.sub(b.dropout(x, name="a"), b.dropout(x, name="b"))

    def once(b, x):
        return b.sub(*[b.dropout(x, name="a")] * 2)

    assert differ(lambda b, x: b.dropout(x, 0.1), lambda b, x: b.dropout(x, 0.2))
    assert differ(lambda b, x: b.dropout(x), same)
    assert differ(twice, once)
    assert verify(*(model(lambda b, x, name=name: b.dropout(x, name=name)) for name in "ab")).ok
    attention = model(lambda b, x: b.dropout(b.attention(x, x, x, dropout=0.3)), SEQUENCE)
    assert verify(decompose_ops(attention), attention).ok
    assert verify(model(lambda b, x: b.combine(b.dropout(b.repartition(x, 1, 2)), 1, 2))).ok


def test_dropout_is_off_on_request_and_against_an_onnx_file_for_inference():
    dropping, plain = model(lambda b, x: b.dropout(x)), model(same)
    assert verify(dropping, plain, dropout=False).ok
    assert "Dropout is off" in verify(dropping, replace(plain, metadata=FrozenMap({"opset": 20}))).notes[0]


def test_a_tie_that_rounding_tips_is_no_difference_but_its_error_is_shown():
    def quantized(factor):
        return model(lambda b, x: b.round(b.scalar_mul(x, factor), name="q"), (64, 64))

    verdict = verify(quantized(500.002), quantized(500))
    assert verdict.ok
    assert verdict.outputs[0].error > verdict.outputs[0].tolerance
    assert 'a tie at node "q"' in verdict.notes[0]
    assert not verify(quantized(500.2), quantized(500)).ok


def test_a_deep_model_agrees_with_its_half_precision_twin_and_not_with_a_wrong_one():
    def deep(b, x, slope=0.1):
        for index in range(24):
            x = b.leaky_relu(b.linear(x, 16, use_bias=False, name=f"fc{index}"), slope)
        return x

    def halved(slope):
        return model(lambda b, x: b.cast(deep(b, b.cast(x, "float16"), slope), "float32"), (16, 16))

    full = model(deep, (16, 16))
    full = replace(full, values=drawn_values(full))
    with pytest.warns(UserWarning, match="float16"):
        assert verify(halved(0.1), full).ok
        assert not verify(halved(0.12), full).ok


def test_defaults_are_compared_and_so_are_other_values():
    def gained(default, use=lambda b, gain: gain):
        return model(lambda b, x: b.mul(x, use(b, b.input([], default={"value": default}, name="gain"))))

    assert not verify(gained(2.0), gained(3.0)).ok
    assert not verify(gained(1.0, lambda b, gain: b.mul(gain, gain)), gained(1.0)).ok
    assert verify(model(lambda b, x: b.mul(x, b.constant(value=2.0, name="gain"))), gained(2.0)).ok


def test_a_plan_whose_microbatches_see_one_another_is_caught():
    def planned(body):
        record = {"choices": {"data": 1, "microbatch": 2}, "workload": {"batch_axes": {"x": 0}}}
        return replace(model(body, (8, 8)), plan=FrozenMap(record))

    assert verify(planned(lambda b, x: b.transpose(b.batch_norm(layer(b, x))))).microbatch.error == 0
    with pytest.raises(Exception, match="a microbatch at a time"):
        verify(planned(lambda b, x: b.sub(x, b.reduce_mean(x, [0], keepdims=True)))).check()


def test_weights_come_from_a_file_and_the_verdict_says_so(cli, tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    save_file({"fc.weight": np.eye(8, dtype=np.float32)}, weights := tmp_path / "w.safetensors")
    (tmp_path / "same.json").write_text(to_json(model(same)))
    command = ["verify", "-", "--against", tmp_path / "same.json"]
    result = cli(*command, "--weights", weights, stdin=to_json(model(layer))).json
    assert result["weights"]["model"] == {"own": 1, "borrowed": 0, "drawn": 0}
    assert cli(*command, stdin=to_json(model(layer))).code == 1
    assert not load(tmp_path / "same.json").values


def test_a_plan_that_spells_out_its_batch_norms_may_use_a_microbatchs_statistics():
    graph = model(lambda b, x: b.batch_norm(b.conv(x, 4, 1), name="norm"), (8, 2, 3, 3))
    verdict = verify(parallelize(graph, "a100:2", pins={"data": 2, "microbatch": 2}), graph)
    assert verdict.ok
    assert verdict.microbatch.error == 0


def test_a_model_that_fails_where_its_reference_runs_is_not_called_the_same():
    def by_position(last):
        return lambda b, x: b.take(
            b.weight([20], name="w"), b.onnx(b.arange("seq"), last(b), last(b), type="Min", opset=13)
        )

    safe, unsafe = (model(by_position(lambda b, n=n: b.constant(value=n, dtype="int64")), ["seq"]) for n in (19, 99))
    with pytest.raises(CannotRun, match="out of range"):
        verify(unsafe, safe)
    assert "could not be made" in verify(unsafe, unsafe).notes[0]
