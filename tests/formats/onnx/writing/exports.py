"""Running what is exported in onnxruntime, and holding it to the graph's own NumPy run."""

import numpy as np
import onnx
import pytest

from ffcli.builder.binding import bind
from ffcli.formats.onnx.export import to_onnx
from ffcli.ir.dtype import numpy_dtype
from ffcli.run.inputs.drawing import SeededValues, drawn_values
from tests.run.evaluation import evaluate

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")


def session_of(model):
    """For a ModelProto, its bytes or its file, with none of the runtime's own rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def run(model, inputs):
    return session_of(model).run(None, inputs)


def kinds(model):
    return [node.op_type for node in model.graph.node]


def check_export(graph, *bindings, opset=None, tolerance=2e-4, given=None):
    """The exported model, once it has passed the full checker and given the graph's numbers at each binding."""
    model = to_onnx(graph, opset=opset, random_weights=True)
    onnx.checker.check_model(model, full_check=True)
    assert [output.name for output in model.graph.output] == list(graph.outputs)
    stored = drawn_values(graph) | graph.values
    for dims in bindings or [{}]:
        bound = bind(graph, {name: size for name, size in dims.items() if name in graph.symbols})
        drawn = SeededValues(bound)
        inputs = {x.name: drawn[x.name].astype(numpy_dtype(bound.tensors[x.name].dtype)) for x in model.graph.input}
        inputs |= given or {}
        expected = evaluate(bound, {name: stored[name] for name in drawn if name in stored} | inputs, graph.outputs)
        for name, found in zip(graph.outputs, run(model, inputs), strict=True):
            assert (found.dtype, found.shape) == (bound.tensors[name].dtype, expected[name].shape), name
            scale = np.abs(expected[name][np.isfinite(expected[name])].astype(float)).max(initial=1)
            allowed = 50 * tolerance if found.dtype == np.float16 else tolerance
            np.testing.assert_allclose(found, expected[name], rtol=allowed, atol=allowed * scale, err_msg=name)
    return model
