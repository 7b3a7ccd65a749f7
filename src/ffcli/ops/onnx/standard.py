"""Asking the onnx package about one node, for the operators that have no rule here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import is_float, numpy_dtype
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.tensor import OMITTED, UNKNOWN, Contents, TensorType
from ffcli.ir.values import is_symbolic, to_array
from ffcli.lazy import np
from ffcli.ops.onnx.call import CONTAINER_FIELDS, DTYPES, Call, dtype_of

_MULTIPLIES = re.compile("MatMul|Gemm|Conv(?!ert)|Attention|MoE|Linear(Class|Regr)|SVM")
#: What the exceptions of C++ become on their way into Python.
_CPP_ERRORS = (TypeError, ValueError, RuntimeError, IndexError, OverflowError)


def schema_of(domain: str, name: str, opset: int) -> Any:
    """The onnx package's schema of an operator in an opset, or None if it has none."""
    from onnx import defs

    if not (domain + name).isascii():  # no schema has such a name, and not every text can be passed to C++
        return None
    try:
        return defs.get_schema(name, min(opset, 1 << 30), domain)
    except defs.SchemaError:
        return None


def may_multiply(n: Call) -> bool:
    """Whether an operator's name says that it holds products, so that no count at all is not a count of 0."""
    return bool(_MULTIPLIES.search(n.type))


def is_graph(value: object) -> bool:
    """Whether an attribute is a subgraph."""
    return isinstance(value, FrozenMap) and "graph" in value


def infer(n: Call) -> Sequence[TensorType]:
    """All the operator's outputs, or none if nothing is known. Formulas pass through as the names of sizes."""
    import onnx

    given = {f"x{index}": tensor for index, tensor in enumerate(n.operands) if tensor is not OMITTED}
    schema = schema_of(n.domain, n.type, n.opset)
    if schema is None or any(t.dtype is None for t in given.values()) or any(map(is_graph, n.attributes.values())):
        return []
    formulas = {str(size): size for t in given.values() for size in t.shape or () if isinstance(size, Expr)}
    types = {name: type_proto(tensor) for name, tensor in given.items()}
    constant = (item for item in given.items() if item[1].value is not None and not is_symbolic(item[1].value))
    values = {name: onnx.numpy_helper.from_array(to_array(tensor)) for name, tensor in constant}
    opsets = [onnx.helper.make_opsetid(n.domain, n.opset)]
    try:
        node = node_of(n)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, AssertionError) as error:
        raise Error(f"its attributes are not those that {n.kind} takes: {error}".removesuffix(": ")) from None
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, *_CPP_ERRORS) as error:
        raise Error(re.sub(r"^\[\w+\] ", "", str(error).strip().split("\n")[0])) from None
    return [_from_proto(found[name], formulas, n) if name in found else UNKNOWN for name in node.output]


def type_proto(tensor: TensorType) -> Any:
    """The TypeProto of a tensor, or of a sequence or an optional with known contents."""
    from onnx import TypeProto, helper

    held: TensorType | Contents = tensor.contents or tensor
    if held.dtype not in DTYPES[1:]:
        return TypeProto()
    shape = None if held.shape is None else [str(size) if isinstance(size, Expr) else size for size in held.shape]
    proto = helper.make_tensor_type_proto(DTYPES.index(held.dtype), shape)
    if tensor.dtype == "optional":
        return helper.make_optional_type_proto(proto)
    return helper.make_sequence_type_proto(proto) if tensor.dtype == "sequence" else proto


def node_of(n: Call) -> Any:
    """The NodeProto, with inputs x0, x1, ... and outputs y0, y1, ..."""
    own = n.operands[: len(n.operands) - len(n.captures)]
    inputs = ["" if tensor is OMITTED else f"x{index}" for index, tensor in enumerate(own)]
    outputs = [f"y{place}" for place in range(max(n.outputs) + 1)]
    return _node_proto(n, inputs, outputs)


def _node_proto(n: Call, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    from onnx import AttributeProto, helper

    node = helper.make_node(n.type, inputs, outputs, domain=n.domain)
    declared = getattr(schema_of(n.domain, n.type, n.opset), "attributes", {})
    for name, value in n.attributes.items():
        kind = int(declared[name].type) if name in declared else None
        plain = _attribute(value, n)
        if kind == AttributeProto.FLOAT:  # JSON tools write 1.0 as 1
            plain = float(plain)
        node.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return node


def _attribute(value: Any, n: Call) -> Any:
    from onnx import helper, numpy_helper

    match value:
        case tuple():
            return [_attribute(item, n) for item in value]
        case {"float": text}:
            return float(text)
        case {"type": kind}:
            held = Contents(kind["shape"], kind["dtype"])
            return type_proto(TensorType(None, "sequence" if kind.get("sequence") else None, contents=held))
        case {"tensor": tensor}:
            if "value" not in tensor:
                raise ValueError("the values of a large constant were not kept")
            elements = np.array(thaw(tensor["value"]), float if is_float(tensor["dtype"]) else object)
            return numpy_helper.from_array(elements.astype(numpy_dtype(tensor["dtype"])).reshape(tensor["shape"]))
        case {"graph": graph}:
            nodes = [_node_proto(inner_call(node, (), n), node["inputs"], node["outputs"]) for node in graph["nodes"]]
            ins, outs = (list(map(helper.make_empty_tensor_value_info, graph[side])) for side in ("inputs", "outputs"))
            return helper.make_graph(nodes, "body", ins, outs)
    return value


def inner_call(node: Mapping[str, Any], operands: Sequence[TensorType], outer: Call) -> Call:
    """The call that a subgraph's node makes."""
    places = tuple(place for place, name in enumerate(node["outputs"]) if name)
    attributes, captures = node.get("attributes", {}), node.get("captures", ())
    return Call(
        node.get("domain", ""), node["type"], node["opset"], attributes, places, captures, operands, outer.sizes
    )


def _from_proto(proto: Any, formulas: Mapping[str, Dim], n: Call) -> TensorType:
    kind = proto.WhichOneof("value")
    if kind != "tensor_type":
        return TensorType(None, CONTAINER_FIELDS.get(kind))
    tensor = proto.tensor_type
    sizes = [d.dim_value if d.HasField("dim_value") else formulas.get(d.dim_param) for d in tensor.shape.dim]
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return TensorType(n.filled(sizes) if tensor.HasField("shape") else None, dtype)
