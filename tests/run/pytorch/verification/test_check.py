"""PyTorch's autograd as a judge of every operator's parallel rules, backward as well as forward."""

import json

import pytest
from hypothesis import Phase, given, settings

import ffcli
from ffcli.ir.dtype import is_float
from ffcli.run.pytorch.verification.launch import launch
from tests import strategies

pytest.importorskip("torch", reason="PyTorch is not installed")


def on_four_devices(name):
    """Some accepted layouts of one operator on a 2 x 2 mesh."""
    found = []

    @settings(max_examples=4, phases=[Phase.generate])
    @given(strategies.laid_out(name))
    def collect(graphs):
        found.extend(graph for graph in graphs if [axis.size for axis in graph.mesh] == [2, 2])

    collect()
    return found


def with_gradients(graph, path):
    """The graph with weights in place of its floating-point inputs."""
    document = json.loads(ffcli.to_json(graph))
    for node in document["nodes"]:
        if node["op"] == "input" and is_float(node["attrs"]["dtype"]):
            role = graph.nodes[-1].op.operand_name(int(node["name"].removeprefix("x")))
            node["op"], node["attrs"]["trainable"] = "weight", not role.startswith("running")
    path.write_text(json.dumps(document))
    return ffcli.load(path)


def failures(trained):
    from ffcli.run.pytorch.verification.check import check

    verdicts = [(name, check(graph, 0)) for name, graph in trained]
    return [(name, verdict.failure) for name, verdict in verdicts if verdict and not verdict.ok]


@pytest.mark.slow
def test_every_operator_in_pieces_has_the_outputs_and_gradients_of_the_whole(tmp_path):
    graphs = [(name, graph) for name in strategies.COMPUTING for graph in on_four_devices(name)[-1:]]
    assert len(graphs) > 0.5 * len(strategies.COMPUTING)
    trained = [(name, with_gradients(graph, tmp_path / "graph.json")) for name, graph in graphs]
    assert launch(4, f"{__name__}:failures", (trained,), 600)[0] == []
