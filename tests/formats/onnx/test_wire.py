"""Damaged files get a message, never a traceback."""

import contextlib
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import GraphProto, ModelProto, helper

from ffcli.errors import Error
from ffcli.formats.graph_file import to_json
from ffcli.formats.onnx.reader import import_model, read_onnx
from ffcli.formats.onnx.wire import header, parse_outline, restored
from ffcli.formats.onnx.writer import with_shapes
from tests.formats.onnx.oracle import model

DATA = model(
    """(float[b,2,n,n] x, bool c) => (float[b,?] y) {
    [conv] h = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)  s = Shape<end=1>(h)  k = Constant<value = int64[1] {-1}>()
    t = Concat<axis=0>(s, k)  r = Reshape(h, t)  e = Elu<alpha=0.5>(r)  d = Det(x)
    y = If(c)<then_branch = a() => (float p) { p = Relu(e) }, else_branch = b() => (float q) { q = Neg(e) }> }""",
    w=(1, 2, 1, 1),
).SerializeToString()


@pytest.mark.parametrize("kept", [1, 2, 3, 4, 40, len(DATA) // 2, len(DATA) - 1])
def test_a_truncated_file_is_called_truncated(cli, kept):
    result = cli("infer-shapes", "-", stdin=DATA[:kept])
    assert (result.code, result.out) == (1, "")
    assert "truncated" in result.err


def test_a_file_with_garbage_inside_is_called_corrupt(cli):
    assert "corrupt" in cli("infer-shapes", "-", stdin=DATA[:12] + b"\xff" * 30 + DATA[42:]).err


def test_a_git_lfs_pointer_is_called_one(cli):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
    assert "Git LFS pointer" in cli("infer-shapes", "-", stdin=pointer).err


@settings(max_examples=max(300, settings().max_examples))
@given(st.integers(0, len(DATA) - 1), st.integers(0, 255))
def test_a_changed_byte_gives_a_graph_or_a_message(place, byte):
    data = DATA[:place] + bytes([byte]) + DATA[place + 1 :]
    with contextlib.suppress(Error), warnings.catch_warnings(action="ignore"):
        graph = read_onnx(data)
        assert to_json(graph).startswith("{")
        assert with_shapes(data, graph)


def test_a_number_in_the_place_of_a_message_is_kept_as_the_unknown_field_that_it_is():
    stray = bytes([GraphProto.VALUE_INFO_FIELD_NUMBER << 3, 0xFF, 0x01])
    data = DATA + header(ModelProto.GRAPH_FIELD_NUMBER, len(stray)) + stray
    assert stray in with_shapes(data, read_onnx(data))


def test_a_name_in_a_subgraph_that_is_not_text_is_called_corrupt():
    proto = model(
        """(float[2] x, bool c) => (float[2] y) { y = If(c)<else_branch = b() => (float[2] q) { q = Neg(x) },
        then_branch = a() => (float[2] p) <float[2] k = {1, 2}> { p = Add(k, NAME) }> }"""
    )
    with pytest.raises(Error, match="a name in it is not text"):
        read_onnx(proto.SerializeToString().replace(b"NAME", b"\xff" * 4))


def test_a_large_file_is_read_without_its_weights_and_means_the_same():
    mask = np.triu(np.full((600, 600), -np.inf, np.float32), 1)
    branch = "g() => (float p) { p = MatMul(m, inner) }"
    text = f"""(float[600,600] x, bool c) => () {{
        h = MatMul(x, w)  m = Add(h, t)  y = If(c)<then_branch={branch}, else_branch={branch}> }}"""
    proto = model(text, w=(600, 600), t=mask, inner=(600, 600))
    inner = proto.graph.initializer.pop()
    for attribute in proto.graph.node[-1].attribute:
        attribute.g.node.insert(0, helper.make_node("Constant", [], ["inner"], value=inner))
    data = proto.SerializeToString()
    outline = parse_outline(data)
    assert outline.ByteSize() < 2000
    assert [restored(tensor, data) for tensor in outline.graph.initializer] == list(proto.graph.initializer)
    assert to_json(read_onnx(data)) == to_json(import_model(proto))
    assert read_onnx(data).producers["t"].op.name == "constant"
    with pytest.raises(Error, match="truncated"):
        read_onnx(data[:-500_000])
