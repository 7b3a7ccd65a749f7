"""`sp-decompose`, as JSON and as a tree for the terminal."""

import pytest

from ffcli.cli.structure import Method
from ffcli.sp.methods import METHODS


def dag(*edges):
    names = dict.fromkeys(name for edge in edges for name in edge)
    return {"nodes": [{"id": name} for name in names], "edges": [{"source": a, "target": b} for a, b in edges]}


def nested(depth):
    """Each level runs the next beside a single node."""
    return dag(*((3 * level, 3 * level + step) for level in range(depth) for step in (1, 3)))


N = dag("ac", "ad", "bd")


def test_the_command_offers_every_method():
    assert tuple(Method) == METHODS


@pytest.mark.parametrize(
    ("side", "tree"), [("left", [{"series": ["a", "b"]}, "c"]), ("RIGHT", ["a", {"series": ["b", "c"]}])]
)
def test_binary_trees_nest_to_the_side_asked_for(cli, side, tree):
    assert cli("sp-decompose", "-", "--binary", side, stdin=dag("ab", "bc")).json["tree"] == {"series": tree}


def test_graphml_is_told_by_its_content(cli):
    text = '<graphml><graph edgedefault="directed"><node id="a"/><node id="b"/></graph></graphml>'
    assert cli("sp-decompose", "-", stdin=text).json["tree"] == {"parallel": ["a", "b"]}


def test_exact_fails_with_the_witness(cli):
    result = cli("sp-decompose", "-", "--method", "exact", stdin=N)
    assert (result.code, result.out) == (1, "")
    assert '["a", "b", "c", "d"]' in result.err


def test_a_plain_dag_takes_no_settings(cli):
    assert "plain DAG" in cli("sp-decompose", "-", "--dim", "batch=2", stdin=N).err


def test_shape_arithmetic_is_gone_from_an_onnx_models_tree(cli):
    from onnx import parser

    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        flat (float[n, 2, 3] x) => (float[n, 6] y) <int64[1] rest = {-1}> {
            rows = Shape<end = 1>(x)
            target = Concat<axis = 0>(rows, rest)
            y = Reshape(x, target)
        }""")
    assert len(cli("sp-decompose", "-", stdin=model.SerializeToString()).json["tree"]["series"]) == 2


def test_the_terminals_tree_explains_what_was_added(cli):
    out = cli("sp-decompose", "-", "--format", "table", stdin=N).out
    assert out.splitlines()[:7] == [
        "series",
        "├─ parallel",
        "│  ├─ a",
        "│  └─ b",
        "└─ parallel",
        "   ├─ c  waits for b",
        "   └─ d",
    ]
    assert 'Witness: paths lead from "a" to "c"' in out
    assert [line.split() for line in out.splitlines()[-2:]] == [
        ["critical", "path", "2", "2", "1.000"],
        ["work", "4", "4", "1.000"],
    ]


def test_the_terminals_tree_counts_repeated_nodes(cli):
    assert "a  runs 2 times" in cli("sp-decompose", "-", "--format", "table", "--method", "duplicate", stdin=N).out


def test_the_terminals_tree_lists_weights_at_their_reader(cli):
    assert cli("sp-decompose", "single_operator", "--format", "table").out.splitlines()[:3] == [
        "series",
        "├─ input  input [8, 16, 12]",
        "└─ my_example_operator  linear [8, 16, 16]  + .weight, .bias",
    ]


def test_the_terminals_tree_has_every_node_on_a_short_line_at_any_depth(cli):
    lines = cli("sp-decompose", "-", "--format", "table", stdin=nested(1500)).out.splitlines()
    leaves = [line for line in lines if line.rpartition("─ ")[2].isdigit()]
    assert len(leaves) == 3001
    assert max(map(len, leaves)) < 40


def test_a_name_cannot_steer_the_terminal(cli):
    out = cli("sp-decompose", "-", "--format", "table", stdin=dag(("\x1b[2J", "[red]b"))).out
    assert "\x1b" not in out and "[red]b" in out
