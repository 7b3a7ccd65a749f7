"""Running an ONNX operator on arrays, with the onnx package's reference implementation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ffcli.errors import CannotRun
from ffcli.ir.piece import Piece
from ffcli.lazy import Array, np
from ffcli.ops.onnx.call import Call
from ffcli.ops.onnx.standard import node_of


def run(n: Call, at: Piece, arrays: Sequence[Array]) -> tuple[Array, ...]:
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    own = len(arrays) - len(n.captures)
    names = [*(f"x{index}" for index in range(own)), *n.captures]
    feeds: dict[str, Any] = {name: x for name, x in zip(names, arrays, strict=True) if x is not None}
    if n.kind == "Resize" and np.size(feeds.get("x3", ())) and "keep_aspect_ratio_policy" not in n.attributes:
        feeds["x3"] = np.take(at.output.size, n.get("axes", range(len(at.output.size))))  # those of this piece
    try:
        node = node_of(n)
        inputs, outputs = (list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, node.output))
        graph = helper.make_graph([node], "node", inputs, outputs)
        results = ReferenceEvaluator(graph, opsets={n.domain: n.opset}).run(None, feeds)
    except Exception as error:  # the reference has no exception of its own
        cause = str(error).strip().split("\n")[0][:200]
        raise CannotRun(f"the onnx package cannot run {n.kind}: {cause}") from None
    return tuple(results[place] for place in n.outputs)  # type: ignore[index]
