"""What the general tests of operators do not draw: sinks together with a mask, and long sequences."""

import numpy as np

import ffcli
from ffcli.ops.attention import QUERIES_AT_ONCE
from tests.run.evaluation import evaluate


def test_sinks_a_cap_a_window_and_a_mask_act_together_across_blocks_of_queries():
    random, n = np.random.default_rng(0), QUERIES_AT_ONCE + 9
    values = {
        "q": random.normal(size=(2, n, 3)),
        "k": random.normal(size=(1, n, 3)),
        "v": random.normal(size=(1, n, 5)),
    }
    values |= {"sinks": np.array([0.5, -1.0]), "mask": random.random((n, n)) < 0.7}
    b = ffcli.GraphBuilder()
    operands = [b.input(array.shape, str(array.dtype), name=name) for name, array in values.items()]
    b.attention(operands, causal=True, window=20, softcap=1.5, use_sinks=True, name="y")

    distance = np.arange(n)[:, None] - np.arange(n)
    powers = np.exp(1.5 * np.tanh(values["q"] @ values["k"].mT / np.sqrt(3) / 1.5))
    powers *= values["mask"] & (distance >= 0) & (distance < 20)
    expected = powers / (powers.sum(-1, keepdims=True) + np.exp(values["sinks"])[:, None, None]) @ values["v"]
    np.testing.assert_allclose(evaluate(b.build(), values)["y"], expected, atol=1e-12)


def test_a_slice_of_the_queries_is_turned_and_masked_by_its_place_in_the_whole():
    b = ffcli.GraphBuilder()
    long_rope = {"frequencies": [1, 0.5], "long_frequencies": [0.3, 0.1], "short_positions": 6, "interleaved": True}
    q = b.rotary_embedding(b.repartition(b.input([2, 8, 4]), 1, 2), **long_rope)
    k, v = (b.replicate(b.input([1, 8, features]), 2) for features in (4, 3))
    assert b.attention(q, k, v, causal=True, window=3, use_sinks=True).type.parallel.shard == (1, 2, 1)
    assert ffcli.verify(b.build()).ok
