"""Masks and rotary tables that follow from positions become attributes, and no others do."""

import pytest

import ffcli
from tests.rewrite import recognition_samples as samples
from tests.rewrite.graphs import check_same, graph, ops
from tests.rewrite.recognition_samples import LOWEST, additive, band, masked

LENGTHS = pytest.mark.parametrize("seq", ["seq", 6, 40])


def recognized(body, seq):
    before = graph(body, x=[2, seq, 8])
    after = ffcli.substitute(before, "recognize")
    check_same(before, after)
    return after


def only(model, name):
    (node,) = [node for node in model.nodes if node.op.name == name]
    return node


def square(b, x, value, dtype):
    return b.full([x.shape[1]] * 2, value, dtype)


@LENGTHS
@pytest.mark.parametrize(
    ("mask", "window"),
    [
        (band, None),
        (lambda b, x: band(b, x, 3), 3),
        (lambda b, x: additive(b, band(b, x, 2)), 2),
        (lambda b, x: b.tril(square(b, x, 1, "bool")), None),
        (lambda b, x: b.logical_not(b.cast(b.triu(square(b, x, 1, "float32"), 1), "bool")), None),
        (lambda b, x: b.triu(square(b, x, "-inf", "float32"), 1), None),
        (lambda b, x: b.where(b.logical_not(band(b, x)), b.constant(value=LOWEST), b.constant(value=0.0)), None),
    ],
)
def test_a_band_becomes_causal_and_a_window(mask, window, seq):
    node = only(recognized(lambda b, x: masked(b, x, mask(b, x)), seq), "attention")
    assert (node.op.causal, node.op.window, len(node.inputs)) == (True, window, 3)


@LENGTHS
@pytest.mark.parametrize(
    "mask",
    [
        lambda b, x: band(b, x, shift=1),
        lambda b, x: band(b, x, shift=-1),
        lambda b, x: b.transpose(band(b, x)),
        lambda b, x: b.logical_not(band(b, x, 2)),
        lambda b, x: b.where(band(b, x), b.constant(value=0.0), b.constant(value=-3.0)),
        lambda b, x: additive(b, b.logical_and(band(b, x), b.input([2, 1, 1, x.shape[1]], "bool"))),
    ],
)
def test_any_other_mask_stays(mask, seq):
    node = only(recognized(lambda b, x: masked(b, x, mask(b, x)), seq), "attention")
    assert (node.op.causal, len(node.inputs)) == (False, 4)


def test_padding_stays_when_the_band_is_taken_out():
    def body(b, x):
        return masked(b, x, b.logical_and(band(b, x), b.input([2, 1, 1, "seq"], "bool", name="padding")))

    node = only(recognized(body, "seq"), "attention")
    assert (node.op.causal, node.inputs[3]) == (True, "padding")


@pytest.mark.parametrize("seq", ["seq", 7, 200, 300])
@pytest.mark.parametrize("body", [samples.rotated, samples.rotated_by_neighbours])
def test_a_rotation_by_position_has_its_frequencies(body, seq):
    model = recognized(body, seq)
    assert only(model, "rotary_embedding").op.frequencies == pytest.approx(samples.FREQUENCIES)
    assert "cos" not in ops(model)


def test_a_rotation_from_another_position_keeps_its_tables():
    model = recognized(lambda b, x: samples.rotated(b, x, start=5), "seq")
    assert {"apply_rotary", "cos"} <= set(ops(model))
