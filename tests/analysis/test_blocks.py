from itertools import pairwise

from ffcli import GraphBuilder
from ffcli.analysis.blocks import block_bounds, narrow_cuts


def bounds_of(graph):
    nodes = [node for node in graph.nodes if node.operands]
    cuts = narrow_cuts(nodes, {node.outputs[0].name for node in nodes})
    return nodes, cuts, block_bounds(cuts, [node.op for node in nodes], [node.op.name == "linear" for node in nodes])


def test_a_stack_is_cut_between_its_layers_and_never_inside_a_residual_block():
    b = GraphBuilder()
    x = b.tanh(b.input([2, 8]))
    for _ in range(5):
        x = b.add(x, b.linear(b.relu(b.linear(x, 16)), 8))
    _, cuts, bounds = bounds_of(b.build(x))
    assert cuts == bounds == [0, 1, 5, 9, 13, 17, 21]


def test_a_long_u_net_is_cut_where_fewest_tensors_cross():
    b = GraphBuilder()
    x, skips = b.input([2, 8]), []
    for _ in range(3):
        for _ in range(30):
            x = b.linear(x, 8)
        skips.append(x)
    for skip in reversed(skips):
        x = b.add(b.linear(x, 8), skip)
    _, cuts, _ = bounds_of(b.build(x))
    assert max(stop - start for start, stop in pairwise(cuts)) <= 48


def test_a_model_with_no_repeat_has_about_the_square_root_of_its_layers_as_blocks():
    b = GraphBuilder()
    x = b.input([2, 8])
    for width in range(1, 26):
        x = b.linear(x, width)
    assert bounds_of(b.build(x))[2] == [0, 5, 10, 15, 20, 25]
