"""Running an ONNX operator on arrays, with the meaning that its own opset gives it.

No one library does that. onnxruntime is not in the base install, and lacks some types and operators. The onnx
package's reference gives old opsets the newest meaning, and ignores some attributes. So a node goes to the
first of these that takes it:

1. its `runner`, for subgraphs and random numbers;
2. the operator of ours that means the same, now that every size and setting is known;
3. onnxruntime, if it is installed;
4. its `kernel`, if it is one of those that the reference gets wrong;
5. the reference.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ffcli.errors import CannotRun
from ffcli.ir.dtype import is_float, numpy_dtype
from ffcli.ir.op import Op
from ffcli.ir.shards import LEFT_OUT, LocalShards, Region
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, UNKNOWN, TensorType
from ffcli.ir.values import is_small, to_array, to_value
from ffcli.lazy import Array, np
from ffcli.ops.onnx import onnxruntime, rules
from ffcli.ops.onnx.call import Call, kernel, runner, torch_kernel, wrong_in_onnxruntime
from ffcli.ops.onnx.onnxruntime import Unsupported
from ffcli.ops.onnx.standard import node_of, schema_of

#: The operators whose outputs' sizes depend on the values that they select from.
_SELECTING = ("NonZero", "Compress", "Unique", "NonMaxSuppression", "StringSplit", "StringNormalizer")
#: What exporters compute sizes and constants with. Import folds these, and should not wait for onnxruntime.
_PLAIN = frozenset(
    "Cast CastLike Constant ConstantOfShape DequantizeLinear Expand GatherND Identity Max Min Mod NonZero Range "  # noqa: SIM905
    "ScatterND Size Sum Tile Xor".split()
)


def constant_folded(n: Call, outputs: Sequence[TensorType]) -> Sequence[TensorType]:
    """The types of a node whose operands are all constants, so that no size need be left to depend on data."""
    if n.kind not in _SELECTING:
        return outputs
    try:
        arrays = run(n, [None if tensor is OMITTED else to_array(tensor) for tensor in n.operands])
    except CannotRun:
        return outputs
    found = [TensorType(array.shape, tensor.dtype) for array, tensor in zip(arrays, outputs, strict=True)]
    return [t._replace(value=to_value(a, t.dtype)) if is_small(t) else t for t, a in zip(found, arrays, strict=True)]


def run(n: Call, arrays: Sequence[Array], at: LocalShards | None = None) -> tuple[Array, ...]:
    """The node's outputs. Operands and results are in their own types, and a sequence is a list."""
    n = replace(n, operands=list(map(_type_of, arrays)), sizes=Sizes())
    try:
        if n.kind in runner.by_kind:
            results = runner.by_kind[n.kind](n, at or LocalShards((), ()), arrays)
        else:
            results = by_libraries(n, arrays)
        return tuple(results[place] for place in n.outputs)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise CannotRun(f"{n.kind} cannot be computed: {error}") from None


def by_libraries(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """All of an operator's outputs up to the node's last, from the first of steps 2 to 5 that takes it."""
    return _by_equivalent(n, arrays) or _by_onnxruntime_or_numpy(n, arrays)


def _type_of(array: Array) -> TensorType:
    if array is None:
        return OMITTED
    if not isinstance(array, np.ndarray):
        return UNKNOWN
    tensor = TensorType(array.shape, "string" if array.dtype.kind in "OUS" else array.dtype.name)
    return tensor._replace(value=to_value(array, tensor.dtype)) if is_small(tensor) else tensor


def _by_equivalent(n: Call, arrays: Sequence[Array]) -> Sequence[Array] | None:
    if n.type == "Constant" or not all(x is None or (isinstance(x, np.ndarray) and x.size) for x in arrays):
        return None
    if (op := rules.equivalent_of(n)) is None:
        return None
    return by_operator(op, op.operands_among(arrays))


def _by_onnxruntime_or_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    is_wrong = n.kind in wrong_in_onnxruntime.by_kind and wrong_in_onnxruntime.by_kind[n.kind](n)
    refusal = None
    if n.kind not in _PLAIN and not is_wrong and onnxruntime.is_installed():
        try:
            return onnxruntime.run(n, arrays)
        except CannotRun as error:
            refusal = error
    try:
        return kernel.by_kind.get(n.kind, by_reference)(n, arrays)
    except CannotRun as error:
        if not onnxruntime.is_installed():
            error.hint = "onnxruntime may run it: pip install 'ffcli[onnxruntime]'"
            raise
        if refusal is not None:
            raise refusal from None
    return onnxruntime.run(n, arrays)


def by_operator(op: Op, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of an operator of ours, in their own types."""
    types = [OMITTED if x is None else TensorType(x.shape, x.dtype.name.replace("object", "string")) for x in arrays]
    outputs = op.infer(Sizes(), types)
    at = LocalShards([LEFT_OUT if t is OMITTED else Region.of(t) for t in types], list(map(Region.of, outputs)))
    wide = [x.astype(float) if is_float(t.dtype) else x for x, t in zip(arrays, types, strict=True)]
    result = op.numpy(at, *wide)
    results = result if isinstance(result, tuple) else (result,)
    return [np.asarray(y).astype(numpy_dtype(t.dtype)) for y, t in zip(results, outputs, strict=True)]


def by_reference(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """All of an operator's outputs up to the node's last, from the onnx package."""
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    feeds = {f"x{index}": array for index, array in enumerate(arrays) if array is not None}
    try:
        # The reference takes a missing attribute's default from the newest opset.
        node = node_of(replace(n, attributes={**_defaults(n), **n.attributes}))
        inputs, outputs = (list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, node.output))
        graph = helper.make_graph([node], "node", inputs, outputs)
        return list(ReferenceEvaluator(graph, opsets={n.domain: n.opset}).run(None, feeds))
    except NotImplementedError:
        raise Unsupported(f"the onnx package has no reference for {n.kind} as it is used here") from None
    except Exception as error:  # the reference has no exception of its own
        cause = str(error).strip().split("\n")[0][:200]
        raise CannotRun(f"the onnx package cannot run {n.kind}: {cause}") from None


def _defaults(n: Call) -> dict[str, Any]:
    from onnx import AttributeProto, helper

    found = {}
    for name, attribute in getattr(schema_of(n.domain, n.type, n.opset), "attributes", {}).items():
        if attribute.default_value.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
            found[name] = helper.get_attribute_value(attribute.default_value)
    return found


def optional(arrays: Sequence[Array], index: int) -> Array:
    """An operand, or None if it is left out or empty."""
    return arrays[index] if index < len(arrays) and arrays[index] is not None and arrays[index].size else None


def output_shape(n: Call) -> tuple[int, ...]:
    """The shape of the first output, on the arrays that the node is being run on."""
    return Region.of(rules.infer(replace(n, outputs=(0,)))[0]).size


def differentiable(n: Call, at: LocalShards, *operands: Array) -> Array:
    """The node's first output as a PyTorch tensor, through which a gradient flows."""
    if n.kind not in torch_kernel.by_kind:
        raise CannotRun(f"the ONNX operator {n.kind} has no gradient here", hint="use --backend numpy")
    return torch_kernel.by_kind[n.kind](n, at, *operands)
