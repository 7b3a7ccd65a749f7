import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffcli
from ffcli.parallel.collectives import adjoint, ordered, redistributions, steps

AXES = ["a", "b", "c"]


@st.composite
def placements(draw):
    roles = [(axis, draw(st.sampled_from([0, 0, 1, "sum", "copy", None]))) for axis in draw(st.permutations(AXES))]
    return ordered(pair for pair in roles if pair[1] is not None)


@given(placements(), placements())
def test_steps_arrive_and_touch_only_the_innermost_slices(have, want):
    now = list(have)
    for step in steps(have, want):
        assert dict(now).get(step.axis) == step.before
        if isinstance(step.before, int):
            assert [axis for axis, role in now if role == step.before][-1] == step.axis
        now = [pair for pair in now if pair[0] != step.axis] + [(step.axis, step.after)] * (step.after is not None)
    assert ordered(now) == want


@pytest.mark.parametrize(
    ("before", "after", "forward", "backward"),
    [
        ("sum", "copy", "all_reduce", "all_reduce"),
        ("sum", 0, "reduce_scatter", "all_gather"),
        (0, "copy", "all_gather", "reduce_scatter"),
        (0, 1, "all_to_all", "all_to_all"),
        ("copy", 0, None, None),
    ],
)
def test_each_change_of_role_is_one_collective_with_its_adjoint(before, after, forward, backward):
    taken = steps((("a", before),), (("a", after),))
    assert [step.kind for step in (*taken, *adjoint(taken))] == [forward, backward]


def test_a_weights_leading_run_is_how_it_is_stored_and_moves_nothing():
    b = ffcli.GraphBuilder(mesh={"data": 2})
    sharded = b.repartition(b.weight([4]), 0, 2, ["data"])
    b.relu(b.replicate(b.combine(sharded, 0, 2, ["data"]), 2, ["data"]))
    b.relu(b.replicate(b.weight([4]), 2, ["data"]))
    assert [[step.kind for step in run.steps] for run in redistributions(b.build())] == [["all_gather"], []]
