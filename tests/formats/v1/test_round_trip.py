"""Whatever ffcli can hold with its sizes bound comes back from V1."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffcli
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.op import make_op
from ffcli.run.verify import verify
from tests import strategies


def outline(graph):
    """What each computing node reads and makes. V1 has no scopes, and translation renames a weight's chain."""
    return {
        node.name: (node.op.name, [t[:3] for t in graph.operand_types(node)], [t.type[:3] for t in node.outputs])
        for node in graph.nodes
        if node.op.family != "parallel"
    }


def check(written, graph):
    file = written(graph)
    back = file.read()
    assert outline(back) == outline(graph)
    assert back.mesh == graph.mesh
    return back


@pytest.mark.slow
@pytest.mark.parametrize("name", strategies.NAMES)
@settings(max_examples=3)
@given(data=st.data())
def test_every_operator_comes_back_computing_the_same(written, name, data):
    graph = data.draw(strategies.layers(name)).graph()
    back = check(written, graph)
    if back.nodes[-1].op != graph.nodes[-1].op and graph.nodes[-1].inputs:  # V1 spells it another way
        assert verify(back, graph).ok


@pytest.mark.parametrize("name", ["linear", "layer_norm", "multi_head_attention", "conv", "add", "matmul"])
@settings(max_examples=3)
@given(data=st.data())
def test_an_operator_in_pieces_comes_back_in_the_same_pieces(written, name, data):
    for graph in data.draw(strategies.laid_out(name)):
        check(written, graph)


@settings(max_examples=20)
@given(graph=strategies.graphs())
def test_a_whole_graph_comes_back(written, graph):
    check(written, graph)


def test_a_plan_keeps_its_mesh_stages_scopes_names_and_outputs(written):
    b = ffcli.GraphBuilder(mesh={"pipeline": 2, "data": 2})
    b.repartition(b.input([4, 2]), 0, 2, "data", name="sliced")
    assembler = Assembler(b.build().mesh)
    for node in b.build().nodes:
        assembler.copy(node)
    assembler.add("act", make_op("relu"), ["sliced"], [Stated("y")], scope=("block", "0"), stage=1)
    plan = assembler.finish("planned", ["y", "sliced"], FrozenMap({"choices": {"data": 2}}))
    file = written(plan)
    assert (file.read(), file.warnings) == (plan, [])


def test_an_omitted_operand_stays_in_its_place(written):
    assembler = Assembler()
    assembler.add("x", make_op("input", {"shape": [2]}))
    assembler.add("top", make_op("constant", {"value": 6.0}))
    assembler.add("y", make_op("clip", {"max": 6.0}), ["x", "", "top"])
    assert written(assembler.finish("clipped")).read() == assembler.finish("clipped")
