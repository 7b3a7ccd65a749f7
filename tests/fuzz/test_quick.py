"""A short, seeded run of each fuzzing target. `campaign.py` makes the long ones."""

from functools import partial
from itertools import islice
from random import Random

import pytest

from tests.fuzz.attempts import Crash, attempt
from tests.fuzz.targets import TARGETS, Target

#: Fewer where each input is planned or priced.
COUNTS = {"plan": 10, "machine": 12, "config": 30, "v1": 60, "pt2": 40, "zip": 40}


def fuzz(target, seeds, random, run):
    """Without end, the outcome of `run` on one mutant after another. Those that are accepted are mutated further."""
    mutate, pool = target.mutator(seeds), []
    while True:
        data = mutate(random.choice(pool if pool and random.random() < 0.6 else seeds), random)
        if (outcome := run(data)) is True:
            pool.append(data)
        yield outcome


@pytest.mark.filterwarnings("ignore::ffcli.errors.Notice")
@pytest.mark.parametrize("name", TARGETS)
def test_a_mutant_gives_a_result_that_reads_back_or_an_error(name, tmp_path):
    target = TARGETS[name]
    run = partial(attempt, target, path=tmp_path / "input")
    outcomes = list(islice(fuzz(target, target.seeds(False), Random(0), run), COUNTS.get(name, 120)))
    assert [outcome for outcome in outcomes if isinstance(outcome, Crash)] == []
    assert set(outcomes) == {True, False}, "the mutants are all accepted, or all refused"


def test_any_other_exception_is_a_crash(tmp_path):
    crash = attempt(Target(list, lambda path: int(path.read_bytes())), b"x", tmp_path / "input")
    assert (crash.place.split("-")[0], crash.data) == ("ValueError", b"x")
