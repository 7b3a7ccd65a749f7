"""If, Loop, Scan and sequences, against onnxruntime."""

import pytest

from ffcli.builder.binding import bind
from ffcli.errors import Error, Notice
from ffcli.ir.dim_syntax import to_dim
from tests.formats.onnx.oracle import exact, model, read, shape

SIZES = [{"b": 2, "n": 3}, {"b": 3, "n": 6}]


def macs(graph):
    node = next(node for node in graph.nodes if node.op.name == "onnx" and node.op.runs_subgraphs)
    return node.op.macs(None)


def branches(condition, then, otherwise):
    return f"""(float[b,n] x, bool c) => () {{ {condition}
        y = If(k)<then_branch = a() => (float p) {{ {then} }}, else_branch = e() => (float q) {{ {otherwise} }}> }}"""


def unshaped(proto):
    """The text form cannot leave a subgraph's shapes out."""
    for node in proto.graph.node:
        for attribute in node.attribute:
            for value in (*attribute.g.input, *attribute.g.output):
                if value.name not in ("i", "go", "more") and value.type.HasField("tensor_type"):
                    value.type.tensor_type.ClearField("shape")
    return proto


def test_branches_that_differ_in_one_size_give_a_fresh_symbol_there_and_join_the_inputs():
    proto = unshaped(model(branches("k = Not(c)", "p = Relu(x)", "q = Concat<axis=1>(x, x)")))
    graph = exact(proto, *SIZES, loose=["y"])
    assert shape(graph, "y") == ["b", "u0"]
    assert graph.producers["y"].inputs == ("k", "x")


def test_a_condition_on_sizes_gives_a_formula():
    condition = "s = Shape<start=1>(x)  k = Less(s, five)"
    exact(unshaped(model(branches(condition, "p = Relu(x)", "q = Concat<axis=1>(x, x)"), five=[5])), *SIZES)


def test_a_condition_that_binding_decides_picks_its_branch_even_of_another_rank():
    condition = "s = Shape<start=1>(x)  k = Equal(s, one)"
    with pytest.warns(Notice, match='the rank of "y"'):
        graph = read(model(branches(condition, "p = Squeeze(x, one)", "q = Identity(x)"), one=[1]))
    assert shape(graph, "y") is None
    assert [shape(bind(graph, {"n": n}), "y") for n in (1, 4)] == [["b"], ["b", 4]]


def loop(limit, condition):
    text = f"""(float[b,n,4] x, float[b,1,4] first) => () {{ s = Shape(x)  count = Gather(s, one)
        cache, rows = Loop({limit}, yes, first)<
          body = l(int64 i, bool go, float past) => (bool more, float all, float h) {{
            from = Unsqueeze(i, zeros)  to = Add(from, ones)  row = Slice(x, from, to, ones)
            h = MatMul(row, w)  all = Concat<axis=1>(past, row)  {condition} }}> }}"""
    return unshaped(model(text, one=1, zeros=[0], ones=[1], yes=True, w=(4, 5)))


def test_a_loop_with_a_known_count_has_formulas_for_its_growing_state_its_rows_and_its_macs():
    graph = exact(loop("count", "more = Identity(go)"), *SIZES)
    assert (shape(graph, "cache"), shape(graph, "rows")) == (["b", "n + 1", 4], ["n", "b", 1, 5])
    assert macs(graph) == to_dim("20*b*n")
    assert macs(bind(graph, SIZES[0])) == 120


def test_a_loop_that_may_stop_early_has_fresh_symbols_and_no_count_of_macs():
    graph = exact(loop("count", "more = Less(i, one)"), *SIZES, loose=["cache", "rows"])
    assert shape(graph, "rows")[1:] == ["b", 1, 5]
    with pytest.raises(Error, match="not known"):
        macs(graph)


def test_a_scan_stacks_its_rows_along_the_axis_asked_for():
    text = """(float[b,n,4] x, float[b,4] h0) => () {
        h, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            body = s(float old, float row) => (float new, float out) {
                new = Add(old, row)  out = MatMul(new, w) }>(h0, x) }"""
    graph = exact(unshaped(model(text, w=(4, 5))), *SIZES)
    assert (shape(graph, "y"), macs(graph)) == (["b", 5, "n"], to_dim("20*b*n"))


def test_what_a_sequence_holds_is_followed():
    text = """(float[b,n] x) => () { s = SplitToSequence<axis=1, keepdims=0>(x)  row = SequenceAt(s, zero)
        t = SequenceInsert(s, row)  y = ConcatFromSequence<axis=0, new_axis=1>(t) }"""
    graph = exact(model(text, zero=0), *SIZES)
    assert (shape(graph, "s"), graph.tensors["s"].dtype, shape(graph, "y")) == (None, "sequence", ["n + 1", "b"])


def test_an_error_inside_a_subgraph_names_both_nodes():
    proto = model(branches("k = Not(c)", "[inner] p = MatMul(w, w)", "q = MatMul(w, w)"), w=(2, 3))
    with pytest.raises(Error, match=r'node "If" \(If\): then_branch: node "inner" \(MatMul\): .* 3 columns'):
        read(proto)


@pytest.mark.parametrize(
    ("condition", "otherwise", "expected"),
    [
        ("yes", "Relu(x)", ["n == 8 or n == 1"]),
        ("c", "Mul(x, w)", ["n == 8 or n == 1"]),
        ("c", "Relu(x)", []),
    ],
)
def test_what_a_branch_needs_is_a_constraint_if_it_cannot_be_avoided(condition, otherwise, expected):
    text = f"""(float[n] x, bool c) => () {{ y = If({condition})<
        then_branch = t() => (float[?] a) {{ a = Add(x, w) }},
        else_branch = e() => (float[?] b) {{ b = {otherwise} }}> }}"""
    assert list(map(str, read(model(text, w=(8,), yes=True)).constraints)) == expected
