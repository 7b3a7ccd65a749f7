"""A short, seeded run of each fuzzing target. `campaign.py` makes the long ones."""

from functools import partial
from itertools import islice
from random import Random

import pytest

from tests.fuzz.campaign import Crash, attempt, fuzz
from tests.fuzz.targets import TARGETS, Target

#: Fewer where each input is planned or priced.
COUNTS = {"plan": 10, "machine": 12, "config": 30, "v1": 60}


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
