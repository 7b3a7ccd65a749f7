"""ONNX operators in a PlanModule: onnxruntime's numbers, with a gradient."""

import json

import numpy as np
import pytest
from onnx import helper, numpy_helper, save

import ffcli
from ffcli.errors import CannotRun

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

from ffcli.run.pytorch.interpreter.module import PlanModule  # noqa: E402

RANDOM = np.random.default_rng(0)
NONE = np.zeros(0, np.float32)


def reals(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def resize(mode, grid, **more):
    attributes = {"mode": mode, "coordinate_transformation_mode": grid, **more}
    return "Resize", [reals(2, 3, 4, 5), NONE, NONE, np.array([2, 3, 7, 9])], attributes


CASES = [
    ("Einsum", [reals(2, 3, 4), reals(4, 5)], {"equation": "bij,jk->bki"}),
    ("GatherND", [reals(3, 4, 5), RANDOM.integers(-3, 3, (6, 2))], {}),
    ("GatherND", [reals(3, 4, 5), RANDOM.integers(0, 4, (3, 2, 1))], {"batch_dims": 1}),
    ("LRN", [reals(2, 6, 3, 3)], {"size": 3, "alpha": 0.5, "beta": 0.6, "bias": 2.0}),
    resize("nearest", "asymmetric", nearest_mode="floor"),
    resize("linear", "align_corners"),
    resize("linear", "pytorch_half_pixel"),
    resize("cubic", "half_pixel"),
    ("Resize", [reals(2, 3, 4, 10), NONE, np.array([1, 1, 1.3, 0.7], np.float32)], {}),
    (
        "Resize",
        [reals(1, 1, 4, 5), np.array([0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2], np.float32), NONE, np.array([1, 1, 3, 6])],
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0},
    ),
    ("RotaryEmbedding", [reals(2, 3, 5, 8), reals(2, 5, 4), reals(2, 5, 4)], {}),
    (
        "RotaryEmbedding",
        [reals(2, 5, 24), reals(9, 2), reals(9, 2), RANDOM.integers(0, 9, (2, 5))],
        {"num_heads": 3, "interleaved": 1, "rotary_embedding_dim": 4},
    ),
    ("Tile", [reals(2, 3), np.array([2, 3])], {}),
]


def run(path, kind, arrays, attributes, opset=23):
    """What the module and onnxruntime make of one operator, whose first operand needs a gradient."""
    names = [f"x{index}" if array.size else "" for index, array in enumerate(arrays)]
    held = {name: array for name, array in zip(names[1:], arrays[1:], strict=True) if name}
    graph = helper.make_graph(
        [helper.make_node(kind, names, ["y"], **attributes)],
        kind,
        [helper.make_tensor_value_info("x0", 1, arrays[0].shape)],
        [helper.make_tensor_value_info("y", 1, None)],
        [numpy_helper.from_array(array, name) for name, array in held.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11), path)
    model = ffcli.load(path)
    module = PlanModule(model, values={node.name: held[node.name] for node in model.nodes if node.op.name == "weight"})
    found = module(torch.tensor(arrays[0], requires_grad=True))
    return found, onnxruntime.InferenceSession(path).run(None, {"x0": arrays[0]})[0]


@pytest.mark.parametrize(("kind", "arrays", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_a_kernel_agrees_with_onnxruntime_and_has_a_gradient(tmp_path, kind, arrays, attributes):
    found, expected = run(tmp_path / "m.onnx", kind, arrays, attributes)
    assert found.requires_grad
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-4, atol=1e-5)


def scaled(*scales):
    return [reals(2, 3, 4, 6), np.array([1, 1, *scales], np.float32)]


OLD_CASES = [
    ("Softmax", [reals(2, 3, 4)], {}, 11),
    ("LogSoftmax", [reals(2, 3, 4, 2)], {"axis": 2}, 9),
    ("Hardmax", [reals(2, 3, 4)], {}, 11),
    ("Hardmax", [reals(2, 3, 4)], {}, 13),
    ("Upsample", [reals(2, 3, 4, 6)], {"scales": [1.0, 1.0, 2.0, 1.5]}, 7),
    ("Upsample", scaled(2, 2.5), {"mode": "linear"}, 9),
    ("Resize", scaled(0.6, 1.7), {}, 10),
    ("Resize", scaled(0.6, 1.7), {"mode": "linear"}, 10),
]


@pytest.mark.parametrize(("kind", "arrays", "attributes", "opset"), OLD_CASES, ids=[case[0] for case in OLD_CASES])
def test_an_operator_has_the_meaning_of_its_opset(tmp_path, kind, arrays, attributes, opset):
    found, expected = run(tmp_path / "m.onnx", kind, arrays, attributes, opset)
    assert found.requires_grad
    np.testing.assert_allclose(found.detach(), expected, rtol=1e-4, atol=1e-5)


def test_an_onnx_node_that_an_older_release_saved_runs_as_the_operator_of_ours(tmp_path):
    einsum = {"type": "Einsum", "opset": 17, "attributes": {"equation": "ij,kj->ik"}}
    nodes = [
        {"name": "x", "op": "input", "attrs": {"shape": [2, 3]}},
        {"name": "y", "op": "onnx", "inputs": ["x", "x"], "attrs": einsum},
    ]
    (path := tmp_path / "graph.json").write_text(json.dumps({"nodes": nodes}))
    x = torch.randn(2, 3, requires_grad=True)
    found = PlanModule(ffcli.load(path))(x)
    assert found.requires_grad
    torch.testing.assert_close(found, x @ x.T)


def test_an_operator_with_no_gradient_is_refused(tmp_path):
    with pytest.raises(CannotRun, match="Det has no gradient"):
        run(tmp_path / "m.onnx", "Det", [reals(2, 3, 3)], {})
