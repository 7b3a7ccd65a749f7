"""Running an ONNX operator on arrays, with the onnx package's reference implementation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ffcli.errors import CannotRun
from ffcli.ir.tensor import OMITTED, TensorType
from ffcli.ir.values import is_small, to_array, to_value
from ffcli.lazy import Array, np
from ffcli.ops.onnx.call import Call
from ffcli.ops.onnx.standard import node_of

#: The operators whose outputs' sizes depend on the values that they select from.
_SELECTING = ("NonZero", "Compress", "Unique", "NonMaxSuppression", "StringSplit", "StringNormalizer")


def settled(n: Call, outputs: Sequence[TensorType]) -> Sequence[TensorType]:
    """The types of a node whose operands are all constants, so that no size need be left to depend on data."""
    if n.kind not in _SELECTING:
        return outputs
    try:
        arrays = run(n, [None if tensor is OMITTED else to_array(tensor) for tensor in n.operands])
    except CannotRun:
        return outputs
    found = [TensorType(array.shape, tensor.dtype) for array, tensor in zip(arrays, outputs, strict=True)]
    return [t._replace(value=to_value(a, t.dtype)) if is_small(t) else t for t, a in zip(found, arrays, strict=True)]


def _runnable(n: Call) -> Call:
    if n.kind in ("QuantizeLinear", "DequantizeLinear"):  # the reference starts at 19, which only added to these
        return replace(n, opset=max(n.opset, 19))
    if n.kind.startswith(("Random", "Bernoulli", "Multinomial")):  # so that a model agrees with itself
        return replace(n, attributes={"seed": 0.0, **n.attributes})
    return n


def run(n: Call, arrays: Sequence[Array], resized: Sequence[int] | None = None) -> tuple[Array, ...]:
    """The outputs. A Resize that is given sizes makes a piece of shape `resized` instead."""
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    own = len(arrays) - len(n.captures)
    names = [*(f"x{index}" for index in range(own)), *n.captures]
    feeds: dict[str, Any] = {name: x for name, x in zip(names, arrays, strict=True) if x is not None}
    if resized and np.size(feeds.get("x3", ())) and n.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        feeds["x3"] = np.take(resized, n.get("axes", range(len(resized))))
    try:
        node = node_of(n := _runnable(n))
        inputs, outputs = (list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, node.output))
        graph = helper.make_graph([node], "node", inputs, outputs)
        results = ReferenceEvaluator(graph, opsets={n.domain: n.opset}).run(None, feeds)
    except Exception as error:  # the reference has no exception of its own
        cause = str(error).strip().split("\n")[0][:200]
        raise CannotRun(f"the onnx package cannot run {n.kind}: {cause}") from None
    return tuple(results[place] for place in n.outputs)  # type: ignore[index]
