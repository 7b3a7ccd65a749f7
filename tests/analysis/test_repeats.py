from hypothesis import given
from hypothesis import strategies as st

from ffcli.analysis.repeats import Listing, Read, Repeat, periodic_runs

sequences = st.lists(st.integers(0, 2), max_size=40)


@given(sequences)
def test_a_run_repeats_at_least_twice_and_cannot_be_made_longer(tokens):
    for start, stop, period in periodic_runs(tokens):
        assert stop - start >= 2 * period
        assert tokens[start : stop - period] == tokens[start + period : stop]
        assert start == 0 or tokens[start - 1] != tokens[start - 1 + period]
        assert stop == len(tokens) or tokens[stop] != tokens[stop - period]


@given(sequences, st.integers(2, 6))
def test_a_planted_repeat_is_found_whatever_repeats_inside_its_block(inner, count):
    block = [*inner, 7]
    assert Repeat(1, 1 + count * len(block), len(block)) in list(periodic_runs([8, *block * count, 9]))


def test_the_multiples_of_a_period_are_not_runs_of_their_own():
    assert list(periodic_runs([1, 2, 3] * 5000)) == [Repeat(0, 15000, 3)]


def listing(kinds, *sources):
    return Listing(kinds, [[Read(source) for source in each] for each in sources])


def test_a_chain_of_like_blocks_is_one_repeat():
    assert listing("xababab", [], [0], [1, 0], [2], [3, 2], [4], [5, 4]).repeats() == [Repeat(1, 7, 2)]


def test_blocks_may_all_read_one_tensor_from_outside():
    assert listing("mxaaaa", [], [], [1, 0], [2, 0], [3, 0], [4, 0]).repeats() == [Repeat(2, 6, 1)]


def test_a_chain_ends_where_its_blocks_start_to_read_one_tensor():
    assert listing("xaaaaa", [], [0], [1], [2], [2], [2]).repeats(longest_period=1)[0] == Repeat(1, 4, 1)


def test_no_edge_skips_a_block_of_a_repeat():
    two_back = listing("xyaaaaaa", [], [], *([i + 1, i] for i in range(6)))
    assert two_back.repeats() == [Repeat(2, 8, 2)]


def test_widths_count_the_tensors_that_cross():
    assert listing("xabc", [], [0], [1], [2, 0]).widths == [0, 1, 2, 2, 0]
