"""Small ONNX models from text, and onnxruntime as the judge of the shapes and numbers that they give."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ffcli.builder.binding import bind
from ffcli.formats.graph_file import read_graph, to_json
from ffcli.formats.onnx.reader import read_onnx
from ffcli.ir import dim

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")


def model(text, opset=20, functions="", **stored):
    """A model from `(inputs) => (outputs) {nodes}`. A stored tensor is an array, or a float tensor's shape."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "custom" : 1'
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {text} {functions}")
    random = np.random.default_rng(0)
    for name, value in stored.items():
        array = random.uniform(0.5, 1.5, value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def read(proto, **options):
    """The graph, which must also read back from ffcli's own file unchanged."""
    graph = read_onnx(proto.SerializeToString(), **options)
    text = to_json(graph)
    assert to_json(read_graph(json.loads(text))) == text
    return graph


def shape(graph, name):
    found = graph.tensors[name].type.shape
    return found and [size if isinstance(size, int) else str(size) for size in found]


def feeds(proto, dims):
    random, made = np.random.default_rng(1), {}
    for value in proto.graph.input:
        kind = value.type.tensor_type
        sizes = [dims[size.dim_param] if size.dim_param else size.dim_value for size in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        made[value.name] = np.asarray(
            random.normal(size=sizes) if dtype.kind == "f" else random.integers(0, 2, sizes), dtype
        )
    return made


def observed(proto, inputs):
    """Every top-level node output, as onnxruntime computes it."""
    probe = onnx.ModelProto.FromString(proto.SerializeToString())
    names = [name for node in probe.graph.node for name in node.output if name]
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    results = onnxruntime.InferenceSession(probe.SerializeToString(), options).run(None, inputs)
    return {name: array for name, array in zip(names, results, strict=True) if isinstance(array, np.ndarray)}


def exact(proto, *bindings, loose=()):
    """The graph, once each formula, and each size after binding, has been seen to be onnxruntime's."""
    graph = read(proto)
    for dims in bindings or [{}]:
        bound = bind(graph, {name: value for name, value in dims.items() if name in graph.symbols})
        for name, array in observed(proto, feeds(proto, dims)).items():
            assert graph.tensors[name].dtype == array.dtype.name, name
            for sizes in ([dim.substitute(s, dims) for s in graph.tensors[name].shape], bound.tensors[name].shape):
                for ours, real in zip(sizes, array.shape, strict=True):
                    assert ours == real or (name in loose and not isinstance(ours, int)), (name, sizes, array.shape)
    return graph
