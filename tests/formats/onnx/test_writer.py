import numpy as np
import onnx
import pytest

from tests.formats.onnx.oracle import feeds, model, observed, onnxruntime


@pytest.fixture
def proto():
    text = """(float[b,n,40] x) => (float[1,1] y) <float[9] h> {
        h = MatMul(x, w)  c = Concat<axis=1>(h, h)  s = SequenceConstruct(c)  y = Relu(c) }"""
    return model(text, w=(40, 40))


def declared(data):
    graph = onnx.ModelProto.FromString(data).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}


def test_every_shape_is_filled_in_and_nothing_else_changes(cli, proto):
    data = cli("export-onnx", "-", stdin=proto.SerializeToString()).data
    wide = ["b", "2*n", 40]
    assert declared(data) == {"x": ["b", "n", 40], "h": ["b", "n", 40], "c": wide, "s": [], "y": wide}
    written = onnx.ModelProto.FromString(data)
    onnx.checker.check_model(written, full_check=True)
    for copy in (written, proto):
        copy.graph.ClearField("value_info")
        copy.graph.ClearField("output")
    assert written == proto


def test_onnxruntime_gets_the_same_numbers_from_it(cli, proto):
    data = cli("export-onnx", "-", stdin=proto.SerializeToString()).data
    inputs = feeds(proto, {"b": 2, "n": 3})
    (result,) = onnxruntime.InferenceSession(data).run(None, inputs)
    del proto.graph.value_info[:]
    np.testing.assert_allclose(result, observed(proto, inputs)["y"], rtol=1e-5)


def test_exporting_again_changes_nothing(cli, proto):
    data = cli("export-onnx", "-", stdin=proto.SerializeToString()).data
    assert cli("export-onnx", "-", stdin=data)[1:] == (data, "")


def test_dim_and_input_shape_apply(cli, proto):
    result = cli("export-onnx", "-", "--input-shape", "x=k,5,40", "--dim", "k=3", stdin=proto.SerializeToString())
    assert (declared(result.data)["x"], declared(result.data)["y"]) == ([3, 5, 40], [3, 10, 40])


def test_moving_a_model_away_from_its_external_data_is_a_warning(cli, proto, tmp_path):
    (tmp_path / "far").mkdir()
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert "m.data" not in cli("export-onnx", tmp_path / "m.onnx", "-o", tmp_path / "near.onnx").err
    assert onnxruntime.InferenceSession(tmp_path / "near.onnx").get_outputs()[0].shape == ["b", "2*n", 40]
    assert '"m.data"' in cli("export-onnx", tmp_path / "m.onnx", "-o", tmp_path / "far" / "m.onnx").err


def test_the_external_data_is_not_written_over(cli, proto, tmp_path):
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    weights = (tmp_path / "m.data").read_bytes()
    assert "where the model's weights" in cli("export-onnx", tmp_path / "m.onnx", "-o", tmp_path / "m.data").err
    assert (tmp_path / "m.data").read_bytes() == weights
