"""Running one node in onnxruntime, which is an optional dependency."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

from ffcli.errors import CannotRun
from ffcli.lazy import Array, np
from ffcli.ops.onnx.call import Call
from ffcli.ops.onnx.standard import node_of, schema_of

#: The last whose files every onnxruntime that we support opens.
_IR_VERSION = 10


class Unsupported(CannotRun):
    """An operator that cannot be run here whatever its operands are."""


def is_installed() -> bool:
    """Whether onnxruntime can be imported."""
    try:
        import_module("onnxruntime")
    except ImportError:
        return False
    return True


def run(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """The outputs by their places among the operator's, with None for those that the node leaves out."""
    from onnx import helper, numpy_helper

    # An operator means what it did when it last changed, and onnxruntime may not know the later opsets.
    schema = schema_of(n.domain, n.type, n.opset)
    opsets = {"": 17, n.domain: schema.since_version if schema and n.opset > 17 else n.opset}
    feeds, inputs, stored = {}, [], []
    try:
        for index, array in enumerate(arrays):
            name = f"x{index}"
            if isinstance(array, np.ndarray) and array.dtype.isbuiltin == 2:  # a type that Python cannot feed it
                stored.append(numpy_helper.from_array(array, name))
            elif array is not None:
                feeds[name] = array
                inputs.append(_described(name, array))
        node = node_of(n)
        node.output[:] = [name if place in n.outputs else "" for place, name in enumerate(node.output)]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, outputs, stored),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in opsets.items()],
        )
        session = (_session.__wrapped__ if stored else _session)(model.SerializeToString())
        results = dict(zip(n.outputs, session.run(None, feeds), strict=True))
        if any("float8" in output.type or "int4" in output.type for output in session.get_outputs()):
            raise TypeError("it has no NumPy type for the result")
    except Exception as error:  # its exceptions share no other base
        cause = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip()).split("\n")[0]
        cause = re.sub(r"\S+\.(cc|h):\d+ ", "", cause.rpartition("Status Message: ")[2])
        raise CannotRun(f"onnxruntime cannot run {n.kind}: {cause[:300]}") from None
    return [results.get(place) for place in range(max(n.outputs) + 1)]


def _described(name: str, array: Array) -> Any:
    from onnx import helper

    if isinstance(array, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(array[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)


@lru_cache(maxsize=256)
def _session(model: bytes) -> Any:
    """Models repeat their layers, so most nodes have a session already. One thread gives the same bits each time."""
    library = import_module("onnxruntime")
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    return library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
