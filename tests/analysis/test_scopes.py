from ffcli import GraphBuilder
from ffcli.analysis.scopes import Scope, outline, relative, scope_tree
from ffcli.analysis.stored import in_reading_order


def stack(widths, label=str):
    b = GraphBuilder()
    x = b.input([2, 4])
    for index, width in enumerate(widths):
        with b.scope("layers", label(index)):
            x = b.linear(b.linear(x, width), 4)
    return b.build()


def runs(graph, likeness=lambda node: node.op):
    lines = outline(scope_tree(in_reading_order(graph)), likeness)
    return [(line.label, [s.label for s in line.repeats]) for line in lines if isinstance(line.member, Scope)]


def test_a_run_ends_at_a_block_that_differs():
    assert runs(stack([8, 8, 8, 9, 8, 8])) == [("layers", []), ("0", ["1", "2"]), ("3", []), ("4", ["5"])]


def test_a_run_does_not_jump_over_another_scope():
    assert runs(stack([8, 8, 8], ["norm_1", "attn", "norm_2"].__getitem__))[1] == ("norm_1", [])


def test_nothing_is_folded_without_a_likeness():
    assert runs(stack([8, 8]), None) == [("layers", []), ("0", []), ("1", [])]


def test_labels_may_differ_only_in_their_numbers():
    assert runs(stack([8, 8], lambda i: f"block_{i}"))[1:] == [("block_0", ["block_1"])]
    assert runs(stack([8, 8], ["query", "key"].__getitem__))[1:] == [("query", []), ("key", [])]


def test_a_scope_that_holds_only_another_shares_its_line():
    assert runs(stack([8])) == [("layers.0", [])]


def test_blocks_with_the_same_nodes_wired_differently_are_not_repeats():
    b = GraphBuilder()
    x = b.input([4])
    for index in range(2):
        with b.scope(index):
            y = b.relu(x)
            x = b.sub(x, y) if index else b.sub(y, x)
    assert runs(b.build()) == [("0", []), ("1", [])]


def test_weights_listed_first_and_without_scopes_do_not_hide_repeats():
    b = GraphBuilder()
    weights = [b.transpose(b.weight([4, 4])) for _ in range(3)]
    x = b.input([2, 4])
    for index, weight in enumerate(weights):
        with b.scope(index):
            x = b.matmul(x, weight)
    assert runs(b.build()) == [("0", ["1", "2"])]


def test_scopes_may_nest_deeper_than_python_recurses():
    b = GraphBuilder()
    with b.scope(*["a"] * 5000):
        b.input([1], name="x")
    assert runs(b.build()) == [(".".join(["a"] * 5000), [])]


def test_a_relative_name_drops_the_scopes_that_it_shares():
    assert relative("layers.1.mlp.up", ("layers", "1", "attn")) == "mlp.up"
    assert relative("layers.10.up", ("layers", "1")) == "10.up"
    assert relative("/encoder/layer.0/Add", ("encoder", "layer", "0")) == "Add"


def test_a_scope_that_is_interrupted_is_gathered_unless_the_order_is_to_be_kept():
    b = GraphBuilder()
    x = b.input([4])
    for name in ("shared", "other", "shared"):
        with b.scope(name):
            x = b.relu(x)
    nodes = b.build().nodes[1:]
    assert [scope.label for scope in scope_tree(nodes).members] == ["shared", "other"]
    assert [scope.label for scope in scope_tree(nodes, keep_order=True).members] == ["shared", "other", "shared"]
