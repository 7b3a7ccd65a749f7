"""Finding a model's bytes, and telling what they are."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ffcli
from ffcli.cli.options import parse_count


def scaling(count):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", count]) for name in "xy")
    gain = numpy_helper.from_array(np.arange(count, dtype=np.float32), "gain")
    return helper.make_model(helper.make_graph([helper.make_node("Mul", ["x", "gain"], ["y"])], "g", [x], [y], [gain]))


def test_a_model_proto_and_bytes_are_read_as_the_file_is(tmp_path):
    model = scaling(2000)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    graph = ffcli.load(tmp_path / "m.onnx", dims={"batch": 2})
    assert ffcli.load(model, dims={"batch": 2}) == ffcli.load(model.SerializeToString(), dims={"batch": 2}) == graph
    assert ffcli.load(model).values["gain"][-1] == 1999
    assert ffcli.load(ffcli.to_json(graph).encode()) == graph


def test_the_values_of_a_large_file_that_has_been_written_again_are_refused(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(scaling(1 << 19).SerializeToString())
    graph = ffcli.load(path)
    assert graph.values["gain"][-1] == (1 << 19) - 1
    os.truncate(path, 100)
    with pytest.raises(ffcli.Error, match="has changed since it was read"):
        graph.values["gain"]


@pytest.mark.parametrize(
    "text",
    [
        "module @jit_f attributes {mhlo.num_partitions = 1 : i32} {\n}",
        "// RUN: mlir-opt %s\nfunc.func @main(%x: tensor<4xf32>) {}",
        "#map = affine_map<(d0) -> (d0)>\nmodule {\n}",
        '"builtin.module"() ({\n}) : () -> ()',
        "ML\xefR\r",
    ],
)
def test_mlir_is_named_with_what_to_do(text):
    with pytest.raises(ffcli.Error, match=r"(?s)this is MLIR.*an ONNX file, or a \.pt2 archive"):
        ffcli.load(text.encode("latin-1"))


@pytest.mark.parametrize(("text", "count"), [("8k", 8192), ("0.5M", 524288), (" 2 K", 2048), ("4*256", 1024)])
def test_a_count_may_have_a_binary_suffix(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["0.3k", "-1k", "k", "8g", "9" * 20 + "m"])
def test_other_counts_are_refused(text):
    with pytest.raises(ffcli.Error):
        parse_count(text)
