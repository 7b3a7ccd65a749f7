import pytest
from hypothesis import given

from ffcli.errors import Error
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.sizes import Sizes, broadcast
from tests.ir.formulas import POINTS, formulas, value_of


def listed(sizes):
    return list(map(str, sizes.constraints))


@given(formulas, formulas, formulas)
def test_a_comparison_holds_wherever_what_was_observed_holds(seen, left, right):
    sizes = Sizes()
    sizes.observe(to_dim(seen))
    for a, b in ((left, right), ("0", f"({seen}) * 2 + ({right}) % 2"), (left, seen)):
        if (verdict := sizes.at_most(to_dim(a), to_dim(b))) is not None:
            possible = [point for point in POINTS if value_of(seen, point) >= 0]
            assert all((value_of(a, point) <= value_of(b, point)) == verdict for point in possible)


def test_a_tensors_size_bounds_its_symbol():
    sizes = Sizes()
    sizes.observe(to_dim("(h - 7)//2"))
    assert sizes.at_most(7, to_dim("h"))
    assert sizes.at_most(8, to_dim("h")) is None


def test_undecided_sizes_that_must_be_equal_are_listed_without_their_common_factor():
    sizes = Sizes()
    sizes.equal(to_dim("8*b*n"), to_dim("40*b"), "")
    assert listed(sizes) == ["n == 5"]


def test_sizes_that_are_equal_only_when_empty_are_an_error():
    with pytest.raises(Error, match="the cause"):
        Sizes().equal(to_dim("12*b"), to_dim("10*b"), "the cause")
    with pytest.raises(Error, match="cannot be broadcast"):
        broadcast((to_dim("2*b"),), (to_dim("3*b"),))


def test_a_division_that_may_leave_a_remainder_is_listed():
    sizes = Sizes()
    assert str(sizes.divide(to_dim("6*b"), 8, "")) == "(3*b)//4"
    assert listed(sizes) == ["b % 4 == 0"]


def test_only_an_empty_tensor_is_assumed_away_and_the_assumption_is_the_weakest():
    sizes = Sizes()
    assert sizes.unless_empty(0, to_dim("past + seq - 1"))
    assert not sizes.unless_empty(0, to_dim("n - 5"))
    assert listed(sizes) == ["past + seq >= 1"]


def test_broadcasting_two_symbols_assumes_nothing():
    assert broadcast((to_dim("n"), 1), (to_dim("m"), 4)) == (to_dim("max(m, n)"), 4)


def test_fresh_symbols_avoid_the_names_in_use():
    sizes = Sizes()
    sizes.reserve(["u0", "u2"])
    assert [str(sizes.fresh()) for _ in range(2)] == ["u1", "u3"]


def test_a_bias_may_be_broadcast_but_may_not_widen_its_target():
    sizes, rows, given = Sizes(), to_dim("rows"), to_dim("given")
    assert sizes.broadcast_to((given, 1), (2, rows, 3), "the bias") == (2, rows, 3)
    assert list(map(str, sizes.summary())) == ["rows == given or given == 1"]
    with pytest.raises(Error, match="cannot be broadcast to"):
        sizes.broadcast_to((5,), (1,), "the bias")
