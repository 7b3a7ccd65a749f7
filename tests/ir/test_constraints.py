"""Constraints, however they are simplified, let in the sizes that brute force does."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.constraints import Constraint
from ffcli.ir.dim_syntax import to_constraint, to_dim
from ffcli.ir.sizes import Sizes
from ffcli.ir.solutions import describe, solve

N = dim.symbol("n")


def formulas(*leaves):
    def wider(inner):
        return st.one_of(
            st.builds(lambda a, k: a + k, inner, st.integers(0, 5)),
            st.builds(lambda a, k: a * k, inner, st.integers(2, 3)),
            st.builds(lambda a, k: a // k, inner, st.integers(2, 4)),
            st.builds(dim.minimum, inner, inner | st.integers(1, 20)),
            st.builds(dim.maximum, inner, inner | st.integers(1, 20)),
        )

    return st.recursive(st.sampled_from(leaves), wider, max_leaves=3)


def allowed(constraints, **values):
    return all(constraint.substitute(values).holds for constraint in constraints)


def listed(*pairs):
    sizes = Sizes()
    for a, b in pairs:
        sizes.broadcast((to_dim(a),), (to_dim(b),))
    return list(map(str, sizes.summary()))


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("a", "b")], ["a == b or a == 1 or b == 1"]),
        ([("b", "a"), ("max(a, b)", "a")], ["a == b or a == 1 or b == 1"]),
        ([("n", 8)], ["n == 8 or n == 1"]),
        ([("n", "min(n, 512)")], ["512 >= n"]),
        ([("n + past", "min(n + past, 100000)")], ["100000 >= n + past"]),
        ([("n", "max(min(n + past, 16) - min(past, 16), 0)")], ["16 >= n + past or past == 15"]),
        ([("n", "2*((n + 1)//2)")], ["n % 2 == 0 or n == 1"]),
        ([("n + 2", "2*(n//2) + 2")], ["n % 2 == 0"]),
        ([("n//4 + 2", "2*(n//8) + 2"), ("n//2 + 2", "2*(n//4) + 2"), ("n + 2", "2*(n//2) + 2")], ["n % 8 == 0"]),
        ([("n", "min(n, 512)"), ("n", "min(n, 77)")], ["77 >= n"]),
        ([("n", "min(n, 1)"), ("n", 1), ("n", "n")], []),
    ],
)
def test_broadcasting_records_what_must_hold_in_its_simplest_form(pairs, expected):
    assert listed(*pairs) == expected


def test_sizes_that_broadcast_for_no_value_are_refused():
    with pytest.raises(Error, match="cannot be broadcast"):
        listed(("n + 3", "2*(n//2) + 6"))


@given(st.lists(st.tuples(formulas(N), formulas(N) | st.integers(1, 9)), min_size=1, max_size=3))
def test_the_constraints_on_one_symbol_allow_just_the_sizes_that_broadcast(pairs):
    def works(n):
        values = [[dim.substitute(size, {"n": n}) for size in pair] for pair in pairs]
        return all(a == b or 1 in (a, b) for a, b in values)

    nonempty = [n for n in range(90) if all(dim.substitute(size, {"n": n}) for pair in pairs for size in pair)]
    try:
        constraints = list(map(to_constraint, listed(*pairs)))
    except Error:
        assert not any(map(works, nonempty))
    else:
        assert [n for n in nonempty if allowed(constraints, n=n)] == list(filter(works, nonempty))


@given(formulas(N, dim.symbol("m")), formulas(N, dim.symbol("m")))
def test_an_equation_keeps_its_solutions(a, b):
    sizes = Sizes()
    try:
        sizes.equal(a, b, "they differ")
    except Error:
        sizes.assume(Constraint(0, "==", 1))
    for n, m in itertools.product(range(1, 14), repeat=2):
        left, right = (dim.substitute(size, {"n": n, "m": m}) for size in (a, b))
        if left or right:  # a factor that both share is taken not to be 0
            assert allowed(sizes.constraints, n=n, m=m) == (left == right)


@given(formulas(N), st.sampled_from(["==", ">="]), formulas(N))
def test_a_solution_holds_far_past_the_values_that_were_tried(a, relation, b):
    constraint = Constraint(a, relation, b)
    if constraint.symbols and (solutions := solve((constraint,))):
        described = describe(solutions, "n") or [constraint]
        for n in (*range(40), *range(1000, 1030)):
            assert solutions.has(n) == allowed([constraint], n=n) == allowed(described, n=n)


def test_a_merged_constraint_implies_its_parts():
    sizes = Sizes()
    sizes.assume(to_constraint("n % 8 == 0"))
    sizes.equal(N // 2, 2 * (N // 4), "they differ")
    sizes.divide(N, 4, "it does not divide")
    assert list(map(str, sizes.constraints)) == ["n % 8 == 0"]
