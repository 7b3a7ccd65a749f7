"""The algebra of sizes, against Python's integers."""

import itertools
import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim_syntax import to_dim
from tests.ir.formulas import POINTS, formulas, value_of


@given(formulas)
def test_the_canonical_form_has_the_value_of_what_was_written(text):
    size = to_dim(text)
    for point in POINTS:
        assert dim.substitute(size, point) == value_of(text, point) == value_of(str(size), point)


@given(formulas)
def test_a_formula_reads_back_as_the_same_object(text):
    size = to_dim(text)
    assert to_dim(str(size)) == size == pickle.loads(pickle.dumps(size))


@given(formulas, formulas)
def test_a_comparison_that_is_decided_holds_at_every_point(left, right):
    a, b = to_dim(left), to_dim(right)
    pairs = [(value_of(left, point), value_of(right, point)) for point in POINTS]
    if (verdict := dim.at_most(a, b)) is not None:
        assert all((x <= y) == verdict for x, y in pairs)
    if (verdict := dim.equal(a, b)) is not None:
        assert all((x == y) == verdict for x, y in pairs)


@given(formulas, formulas)
def test_a_product_divides_exactly_by_either_factor(left, right):
    a, b = to_dim(left), to_dim(right)
    assume(b != 0)
    assert dim.exact_quotient(a * b, b) == a


@given(formulas, st.sampled_from(["b + 1", "a*b + 2", "2*a + 1"]))
def test_a_symbolic_divisor_gives_pythons_quotient_and_remainder(text, divisor):
    for whole in (f"({text}) // ({divisor})", f"({text}) % ({divisor})"):
        assert all(value_of(str(to_dim(whole)), point) == value_of(whole, point) for point in POINTS)


@pytest.mark.parametrize(
    ("written", "simplest"),
    [
        ("((h - 1)//2 + 1 - 1)//2 + 1", "(h + 3)//4"),
        ("(h + (8 - h) % 8)//8", "(h + 7)//8"),
        ("b*s*768//(b*12)", "64*s"),
        ("max(s, min(s, 512))", "s"),
        ("min(s + min(s, 1), 1)", "min(s, 1)"),
        ("min(255*min(n, k), 1)", "min(k, n, 1)"),
        ("max(h - 2*(h//2), 0)", "h % 2"),
        ("min(p + s, s)", "s"),
    ],
)
def test_formulas_are_simplified(written, simplest):
    assert str(to_dim(written)) == simplest


def test_the_order_of_terms_does_not_change_the_spelling():
    spellings = {str(to_dim(" + ".join(order))) for order in itertools.permutations(["a*b", "b//2", "3", "a"])}
    assert len(spellings) == 1


def test_a_formula_past_the_limits_is_refused():
    with pytest.raises(Error, match="past the limit"):
        dim.product(dim.symbol(f"a{index}") + 1 for index in range(12))
