"""Attention is recognized with any chain of masks, and stays the same function."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ffcli
from tests.run.evaluation import evaluate

LOWEST = float(np.finfo(np.float32).min)
fills = st.sampled_from([LOWEST, -1e35])
steps = st.one_of(
    st.tuples(st.sampled_from(["keep", "hide", "add"]), fills),
    st.tuples(st.just("scale"), st.sampled_from([0.5, 0.125])),
    st.tuples(st.just("bias"), st.just(1.0)),
)


def masked_attention(chain, random):
    """The graph, and values for its inputs. Masks hide so much that some queries see no key."""
    b = ffcli.GraphBuilder()
    values = {}

    def given_input(array):
        name = f"x{len(values)}"
        values[name] = array
        return b.input(array.shape, str(array.dtype), name=name)

    q, k, v = (given_input(random.standard_normal(shape, np.float32)) for shape in ((2, 8, 4), (2, 4, 3), (2, 3, 4)))
    scores = b.matmul(q, k)
    for kind, number in chain:
        chosen = random.random((8, 3)) < 0.5
        if kind == "keep":
            scores = b.where(given_input(chosen), scores, b.constant(value=number))
        elif kind == "hide":
            scores = b.where(given_input(chosen), b.constant(value=number), scores)
        elif kind == "add":
            scores = b.add(given_input(np.float32(number / 8) * chosen), scores)
        elif kind == "bias":
            scores = b.add(scores, given_input(random.standard_normal((8, 3), np.float32)))
        else:
            scores = b.scalar_mul(scores, number)
    return b.build(b.matmul(b.softmax(scores), v, name="y")), values


@pytest.mark.filterwarnings("ignore:overflow")
@given(st.lists(steps, max_size=4))
@example([("keep", LOWEST), ("keep", LOWEST)])
@example([("add", LOWEST), ("scale", 0.5), ("hide", LOWEST)])
def test_a_chain_of_masks_stays_the_same_function(chain):
    graph, values = masked_attention(chain, np.random.default_rng(0))
    recognized = ffcli.substitute(graph, ["recognize"])
    assert "attention" in {node.op.name for node in recognized.nodes}
    np.testing.assert_allclose(evaluate(recognized, values)["y"], evaluate(graph, values)["y"], atol=1e-5)
