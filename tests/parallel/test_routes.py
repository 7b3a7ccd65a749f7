import pytest
from hypothesis import given
from hypothesis import strategies as st

import ffcli
from ffcli.ir.tensor import Layout
from ffcli.parallel.routes import adjoint, redistributions, route

AXES = ("a", "b", "c")


@st.composite
def layouts(draw):
    roles = {axis: draw(st.sampled_from([0, 0, 1, "sum", "copy", None])) for axis in AXES}
    sliced = [(axis, roles[axis]) for axis in draw(st.permutations(AXES)) if isinstance(roles[axis], int)]
    return Layout.of(2, sliced + [(axis, role) for axis, role in roles.items() if isinstance(role, str)])


@given(layouts(), layouts())
def test_a_route_arrives_and_touches_only_the_innermost_slices(have, want):
    roles, slicing = dict(have.roles), [list(axes) for axes in have.shard]
    for axes, before, after, _ in route(have, want, AXES):
        assert {roles.get(axis) for axis in axes} == {before}
        if isinstance(before, int):
            assert slicing[before][-len(axes) :] == list(axes)
            del slicing[before][-len(axes) :]
        if isinstance(after, int):
            slicing[after] += axes
        roles.update(dict.fromkeys(axes, after))
    assert {axis: role for axis, role in roles.items() if role is not None} == want.roles
    assert tuple(map(tuple, slicing)) == want.shard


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
    taken = route(Layout.of(2, [("a", before)]), Layout.of(2, [("a", after)]), AXES)
    assert [step.kind for step in (*taken, *adjoint(taken))] == [forward, backward]


def test_a_weights_leading_run_is_how_it_is_stored_and_moves_nothing():
    b = ffcli.GraphBuilder(mesh={"data": 2})
    sharded = b.repartition(b.weight([4]), 0, 2, ["data"])
    b.relu(b.replicate(b.combine(sharded, 0, 2, ["data"]), 2, ["data"]))
    b.relu(b.replicate(b.weight([4]), 2, ["data"]))
    assert [[step.kind for step in run.transitions] for run in redistributions(b.build())] == [["all_gather"], []]
