import ffcli
from ffcli.analysis.branches import branches_of, macs_range
from ffcli.builder.binding import bind
from tests.formats.onnx import oracle

CHOICE = """(float[n,4] x, bool first, bool second) => (y) {
    h = MatMul (x, w)
    y = If (first) <
        then_branch = long () => (b) {
            a = MatMul (h, w)
            b = If (second) <
                then_branch = longer () => (p) { p = MatMul (a, v) },
                else_branch = shorter () => (q) { q = Neg (a) }>
        },
        else_branch = short () => (c) { c = Relu (x) }>
}"""


def choice():
    return oracle.read(oracle.model(CHOICE, w=(4, 4), v=(4, 4)))


def test_a_branch_is_a_graph_on_the_outer_tensors_that_it_reads():
    graph = choice()
    branches = branches_of(graph, graph.nodes[-1])
    sources = {node.name: node.op.name for node in branches["then_branch"].nodes if not node.inputs}
    assert sources == {"h": "input", "second": "input", "w": "weight", "v": "weight"}
    assert [node.op.name for node in branches["else_branch"].nodes] == ["input", "relu"]
    assert oracle.shape(branches["else_branch"], branches["else_branch"].outputs[0]) == ["n", 4]


def test_undecided_branches_are_counted_as_a_range():
    assert list(map(str, macs_range(choice()))) == ["16*n", "48*n"]
    assert macs_range(bind(choice(), {"n": 2}, {"first": True})) == (64, 96)
    assert macs_range(bind(choice(), {"n": 2}, {"first": False})) == (32, 32)


def test_the_activations_and_the_peak_include_the_larger_branch():
    report = ffcli.summary(bind(choice(), {"n": 1}))
    # Each tensor has 16 bytes. The long branch makes a and then b, while h is still live.
    assert (report.activation_bytes, report.peak_activation_bytes, report.peak_activation_node) == (48, 48, "If")


def test_a_value_that_decides_an_if_leaves_a_plain_graph_without_the_other_branchs_weights():
    graph = ffcli.load(oracle.model(CHOICE, w=(4, 4), v=(4, 4)), values={"first": True, "second": False})
    assert [node.op.name for node in graph.nodes if node.inputs] == ["matmul", "matmul", "neg"]
    report = ffcli.summary(graph)
    assert (report.parameters, report.macs) == (16, "32*n")
