"""Every built-in rule, checked with numbers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffcli.rewrite.catalogue import Catalogue
from ffcli.rewrite.substitute import apply_rules
from tests.rewrite.graphs import check_same, graph
from tests.rewrite.samples import SAMPLES

CATALOGUE = Catalogue()
#: Of the parallelizing rules, those for one operator are these, narrowed.
NAMES = [entry.name for entry in CATALOGUE.entries() if entry.groups or not entry.name.startswith("partition-")]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=max(4, settings().max_examples // 50))
@given(batch=st.sampled_from(["batch", 1, 2, 6]), seq=st.sampled_from(["seq", "2*seq + 1", 2, 5]))
def test_every_case_of_every_rule_applies_and_keeps_the_numbers(name, batch, seq):
    rules, applied = CATALOGUE.select([name]), set()
    for sample in SAMPLES[name]:
        body, prepare = sample if isinstance(sample, tuple) else (sample, lambda model: model)
        before = prepare(graph(body, x=[batch, seq, 8]))
        outcome = apply_rules(before, rules)
        assert not outcome.applied.isdisjoint(rules), outcome.reason
        check_same(before, outcome.graph)
        applied |= outcome.applied
    assert [rule.match for rule in rules if rule not in applied] == []
