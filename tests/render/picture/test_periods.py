from hypothesis import given
from hypothesis import strategies as st

from ffcli.render.picture.periods import Run, runs

sequences = st.lists(st.integers(0, 2), max_size=40)


@given(sequences)
def test_a_run_repeats_at_least_twice_and_cannot_be_made_longer(tokens):
    for start, stop, period in runs(tokens):
        assert stop - start >= 2 * period
        assert tokens[start : stop - period] == tokens[start + period : stop]
        assert start == 0 or tokens[start - 1] != tokens[start - 1 + period]
        assert stop == len(tokens) or tokens[stop] != tokens[stop - period]


@given(sequences, st.integers(2, 6))
def test_a_planted_repeat_is_found_whatever_repeats_inside_its_block(inner, count):
    block = [*inner, 7]
    assert Run(1, 1 + count * len(block), len(block)) in list(runs([8, *block * count, 9]))


def test_the_multiples_of_a_period_are_not_runs_of_their_own():
    assert list(runs([1, 2, 3] * 5000)) == [Run(0, 15000, 3)]
