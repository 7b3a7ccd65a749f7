"""Every built-in rule, checked with numbers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffcli.parallel.splits import splits_of
from ffcli.rewrite.catalogue import Catalogue
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from ffcli.rewrite.rules.parallelizing import DIVISIBLE, FORMS
from ffcli.rewrite.substitute import apply_rules, substitute
from tests import strategies
from tests.rewrite.graphs import check_same, graph, ops
from tests.rewrite.samples import SAMPLES

CATALOGUE = Catalogue()
FEW = settings(max_examples=max(2, settings().max_examples // 50))
#: Of the parallelizing rules, those for one operator are these, narrowed.
NAMES = [entry.name for entry in CATALOGUE.entries() if entry.groups or not entry.name.startswith("partition-")]


@pytest.mark.parametrize("name", NAMES)
@FEW
@given(batch=st.sampled_from(["batch", 6, 1, 2]), seq=st.sampled_from(["seq", "2*seq + 1", 2, 5]))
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


@pytest.mark.parametrize("name", sorted(set(DIVISIBLE) & set(strategies.COMPUTING)))
@FEW
@given(data=st.data())
def test_any_operator_with_a_factor_to_halve_is_parallelized_with_the_same_numbers(name, data):
    before = data.draw(strategies.layers(name)).graph()
    node = before.nodes[-1]
    splits = splits_of(node.op, before.operand_types(node), [tensor.type for tensor in node.outputs])
    results = [apply_rules(before, CATALOGUE.select([f"{head}-{name}-{tail}"])) for head, tail in FORMS]
    divided = [result.graph for result in results if result.applied]
    assert divided or not any((s.size or 1) % 2 == 0 and not splits.outer(s.name) for s in splits.allowed.values())
    for after in divided:
        check_same(before, after)


@pytest.mark.parametrize("name", DECOMPOSITIONS)
@FEW
@given(data=st.data())
def test_any_attributes_and_layouts_decompose_to_the_same_numbers(name, data):
    in_pieces = data.draw(strategies.laid_out(name)) if name in strategies.COMPUTING else []
    for before in [data.draw(strategies.layers(name)).graph(), *in_pieces[:2]]:
        after = decompose_ops(before)
        assert name not in ops(after)
        check_same(before, after)


@given(strategies.graphs(), st.permutations([*sorted({g for e in CATALOGUE.entries() for g in e.groups})]))
@settings(max_examples=settings().max_examples // 5)
def test_groups_of_rules_in_any_order_keep_the_numbers_of_any_graph(before, groups):
    after = before
    for group in groups:
        after = substitute(after, [group])
    check_same(before, after)
