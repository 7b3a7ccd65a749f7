import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffcli.search.elimination import MAX_WIDTH, Eliminator


@given(st.lists(st.sets(st.integers(0, 5), min_size=1, max_size=3), max_size=9), st.integers(0, 99))
def test_elimination_finds_the_least_sum(scopes, seed):
    random = np.random.default_rng(seed)
    terms = [(number, tuple(scope)) for number, scope in enumerate(scopes)]
    tables = [random.random((3,) * len(scope)) for scope in scopes]

    def total(values):
        return sum(tables[number][tuple(values[v] for v in scope)] for number, scope in terms)

    found = Eliminator(6, terms).minimize(tables.__getitem__)
    assert total(found) == pytest.approx(min(map(total, itertools.product(range(3), repeat=6))))


def test_elimination_holds_variables_where_it_would_be_too_wide():
    count = MAX_WIDTH + 4
    eliminator = Eliminator(count, [("differ", pair) for pair in itertools.combinations(range(count), 2)])
    assert eliminator.minimize(lambda kind: 1 - np.eye(2)) == [0] * count
