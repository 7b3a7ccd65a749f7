import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ffcli
from ffcli.errors import Error, Notice
from ffcli.formats.weights import read_weights, with_weights
from ffcli.ir.arrays import Values

W = np.arange(2400, dtype=np.float32).reshape(40, 60)


def product(initializers=(), nodes=(), **more):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 40])
    nodes = [*nodes, helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "m", [x], [helper.make_empty_tensor_value_info("y")], initializers, **more)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def written(path, model):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def external(location, **fields):
    tensor = TensorProto(name="w", dims=W.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    return product([tensor])


def test_values_are_found_only_when_asked_for_and_never_compared():
    graph = ffcli.load("split_test")
    assert replace(graph, values=Values(lambda: 1 / 0)) == graph
    assert not graph.values


def test_values_are_read_only_and_survive_a_pickle():
    values = pickle.loads(pickle.dumps(Values(lambda: {"w": W.copy})))
    np.testing.assert_array_equal(values["w"], W)
    with pytest.raises(ValueError, match="read-only"):
        values["w"][0] = 1


def test_every_way_to_store_a_tensor_gives_its_value(tmp_path):
    elements, indices = numpy_helper.from_array(W.ravel()[1:], "w"), numpy_helper.from_array(np.arange(1, W.size))
    models = [
        product([numpy_helper.from_array(W, "w")]),
        product(nodes=[helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(W))]),
        product(sparse_initializer=[helper.make_sparse_tensor(elements, indices, W.shape)]),
    ]
    for model in models:
        np.testing.assert_array_equal(read_weights(written(tmp_path / "m.onnx", model))["w"], W)
    onnx.save(models[0], tmp_path / "e.onnx", save_as_external_data=True, location="e.data")
    np.testing.assert_array_equal(read_weights(tmp_path / "e.onnx")["w"], W)


def test_a_weight_made_by_constant_of_shape_has_that_value(tmp_path):
    fill = helper.make_node("ConstantOfShape", ["s"], ["w"], value=numpy_helper.from_array(np.float32([0.5])))
    model = product([numpy_helper.from_array(np.array(W.shape), "s")], [fill])
    np.testing.assert_array_equal(read_weights(written(tmp_path / "m.onnx", model))["w"], np.full(W.shape, 0.5))


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [(np.float16(W.shape), {}), (np.array(3), {}), (np.array([-1, 3]), {}), (np.array(W.shape), {"value": [1, 2]})],
)
def test_a_constant_of_shape_needs_sizes_and_a_number(tmp_path, shape, attributes):
    fill = helper.make_node("ConstantOfShape", ["s"], ["w"], **attributes)
    model = product([numpy_helper.from_array(shape, "s")], [fill])
    with pytest.raises(Error, match="needs a list of sizes, and a tensor of one number"):
        read_weights(written(tmp_path / "m.onnx", model))["w"]


def test_a_sparse_tensor_needs_a_list_of_indices(tmp_path):
    elements, index = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.array(0))
    model = product(sparse_initializer=[helper.make_sparse_tensor(elements, index, W.shape)])
    with pytest.raises(Error, match="do not suit its shape"):
        read_weights(written(tmp_path / "m.onnx", model))["w"]


@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "..\\w.bin", "ABSOLUTE", "C:/w.bin", ""])
def test_external_data_may_not_lie_outside_the_folder(tmp_path, location):
    W.tofile(tmp_path / "w.bin")
    path = written(tmp_path / "model" / "m.onnx", external(location.replace("ABSOLUTE", str(tmp_path / "w.bin"))))
    with pytest.raises(Error, match="not a file in the model's folder"):
        read_weights(path)["w"]


def test_a_link_in_the_folder_is_followed(tmp_path):
    (tmp_path / "blob").write_bytes(b"head" + W.tobytes())
    path = written(tmp_path / "model" / "m.onnx", external("w.bin", offset=4, length=W.nbytes))
    (tmp_path / "model" / "w.bin").symlink_to(tmp_path / "blob")
    np.testing.assert_array_equal(read_weights(path)["w"], W)


def test_data_that_is_absent_or_short_is_named(tmp_path):
    path = written(tmp_path / "m.onnx", external("w.bin", length=W.nbytes))
    with pytest.warns(Notice, match='1 tensor are in "w.bin"'):
        assert "w" not in read_weights(path)
    (tmp_path / "w.bin").write_bytes(b"short")
    with pytest.raises(Error, match="9,600 bytes from byte 0, but the file has 5"):
        read_weights(path)["w"]


def test_safetensors_supply_values_by_name(tmp_path):
    save_file = pytest.importorskip("safetensors.numpy").save_file
    graph = ffcli.load(written(tmp_path / "m.onnx", product([numpy_helper.from_array(W, "w")])))
    file = tmp_path / "w.safetensors"
    save_file({"w": (-W).astype(ml_dtypes.bfloat16)}, file)
    np.testing.assert_array_equal(with_weights(graph, file).value_of("w"), (-W).astype(ml_dtypes.bfloat16))
    save_file({"w": W.T.copy()}, file)
    with pytest.raises(Error, match=r"is \[40, 60\], but its stored value is \[60, 40\]"):
        with_weights(graph, file).value_of("w")
    save_file({"other": W}, file)
    with pytest.raises(Error, match="none of the model's weights"):
        with_weights(graph, file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(Error, match="truncated or corrupt"):
        read_weights(file)


def test_a_graph_file_holds_no_weights(tmp_path):
    (tmp_path / "m.json").write_text('{"nodes": []}')
    with pytest.raises(Error, match="holds no weights"):
        read_weights(tmp_path / "m.json")
