import itertools

from hypothesis import given
from hypothesis import strategies as st

import ffcli
from ffcli.search.stages import balanced
from tests.search.cases import LLAMA, plan


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.data())
def test_stages_are_as_even_as_brute_force_makes_them(weights, data):
    count = data.draw(st.integers(1, len(weights)))
    elapsed = [0, *itertools.accumulate(weights)]

    def slowest(ends):
        return max(elapsed[b] - elapsed[a] for a, b in itertools.pairwise(ends))

    ends = balanced(elapsed, count)
    cuts = itertools.combinations(range(1, len(weights)), count - 1)
    assert ends == sorted(set(ends))
    assert slowest(ends) == min(slowest([0, *cut, len(weights)]) for cut in cuts)


def test_layers_that_do_not_divide_are_dealt_out_unevenly():
    model = ffcli.load("llama", settings=LLAMA | {"num_hidden_layers": 7}, dims={"batch": 4, "seq": 8})
    found = plan(model, "a100:3", pipeline=3, interleave=1)
    stages = [node.stage for node in found.nodes if node.op.name == "attention"]
    assert sorted(map(stages.count, range(3))) == [2, 2, 3]
    assert ffcli.verify(found, model).ok
