"""ONNX's own operator tests, with their small inputs made constant."""

import copy
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from ffcli.formats.onnx.reader import import_model

SMALL = 64


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def verdict(case):
    proto, (inputs, outputs) = copy.deepcopy(case.model), case.data_sets[0]  # other tests are given the same cases
    for value, array in zip(list(proto.graph.input), map(as_array, inputs), strict=False):
        if isinstance(array, np.ndarray) and array.size <= SMALL and value.type.HasField("tensor_type"):
            proto.graph.initializer.append(numpy_helper.from_array(array, value.name))
            proto.graph.input.remove(value)  # or the initializer would be only its default
    for value in proto.graph.output:
        value.ClearField("type")
    graph, found = import_model(proto), "exact"
    for value, array in zip(proto.graph.output, map(as_array, outputs), strict=False):
        shape, dtype = graph.tensors[value.name].type[:2]
        if not isinstance(array, np.ndarray) or dtype == "optional":
            continue
        sizes = zip(shape or (), array.shape, strict=False)
        if dtype not in (None, "string" if array.dtype.kind in "OUS" else array.dtype.name):
            return "wrong"
        if shape is not None and (len(shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in sizes)):
            return "wrong"
        found = found if shape == array.shape and dtype else "unknown"
    return found


@pytest.mark.slow
def test_no_shape_is_wrong_and_99_in_100_are_exact():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        verdicts = {case.name: verdict(case) for case in collect_testcases()}
    assert [name for name, found in verdicts.items() if found == "wrong"] == []
    unknown = [name for name, found in verdicts.items() if found == "unknown"]
    assert len(unknown) <= len(verdicts) / 100, unknown
