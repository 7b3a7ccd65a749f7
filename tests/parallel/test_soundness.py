"""Every layout that is accepted gives the whole run's numbers, and every one that is offered is accepted."""

import json
from dataclasses import replace

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from ffcli.formats.graph_file import read_graph, to_json
from ffcli.ir.graph import MeshAxis
from ffcli.ir.op import OPERATORS
from ffcli.parallel.splits import splits_of
from ffcli.run.verify import verify
from tests import strategies

pytestmark = pytest.mark.filterwarnings("ignore::ffcli.errors.Notice")
few = settings(max_examples=max(3, settings.default.max_examples // 16))


def stripped(graph):
    document = json.loads(to_json(graph))
    for node in document["nodes"]:
        node.pop("mapping", None)
        node["outputs"] = [{"name": output["name"]} for output in node["outputs"]]
    return document


@pytest.mark.parametrize("name", strategies.COMPUTING)
@few
@given(data=st.data())
def test_an_accepted_layout_passes_verify_and_is_derived_again_when_stripped(name, data):
    graphs = data.draw(strategies.laid_out(name))
    for graph in graphs:
        verdict = verify(graph)
        verdict.check()
        assert verdict.pieces
    for graph in graphs[:2]:
        assert read_graph(stripped(graph)) == graph


@given(st.sampled_from(strategies.COMPUTING).flatmap(strategies.layers), st.randoms(use_true_random=True))
def test_any_two_splits_that_leave_slices_contiguous_are_accepted(layer, random):
    whole = layer.graph()
    node = whole.nodes[-1]
    splits = splits_of(node.op, whole.operand_types(node), [tensor.type for tensor in node.outputs])
    offered = list(splits.allowed.values())
    chosen = sorted(random.choices(offered, k=2), key=offered.index)
    degrees = {split.name: 2 ** chosen.count(split) for split in chosen}
    if splits.contiguous(degrees) and not any((split.size or 0) % degrees[split.name] for split in chosen):
        layouts = [[(s.inputs[i], 2, a) for s, a in zip(chosen, "ab", strict=True)] for i in range(len(node.operands))]
        for mesh in ((), (MeshAxis("a", 2), MeshAxis("b", 2))):
            mapping = layer.graph(mesh, layouts).nodes[-1].mapping
            assert {axis.outputs for axis in mapping} == {split.outputs for split in chosen}


BROKEN_RULES = {
    "a bias added to every partial sum": ("linear", {"bias": ()}),
    "relu declared linear": ("relu", {"linear": [[0]]}),
    "a fused activation on partial sums": ("linear", {"then": None}),
    "a product declared linear in both operands at once": ("mul", {"linear": [[0, 1]]}),
    "softmax's axis split": ("softmax", {"spec": "... -> ..."}),
}


@pytest.mark.parametrize(("name", "change"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_the_property_fails_when_a_rule_is_broken(name, change, monkeypatch):
    sound = OPERATORS[name].factors
    monkeypatch.setattr(OPERATORS[name], "factors", lambda *operands: replace(sound(*operands), **change))
    search = settings(max_examples=200, phases=[Phase.generate])
    graphs = find(strategies.laid_out(name), lambda found: not all(verify(g).ok for g in found), settings=search)
    assert {verify(graph).failure.tensor for graph in graphs if not verify(graph).ok} == {"y"}
