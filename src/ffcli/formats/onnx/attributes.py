"""Attributes and stored tensors as JSON. Only small tensors are decoded, and external data is never opened."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto, numpy_helper

from ffcli.formats.onnx.wire import corrupt
from ffcli.ir.dtype import is_float
from ffcli.ir.fields import plain
from ffcli.ir.tensor import TensorType
from ffcli.ir.values import is_small
from ffcli.ops.onnx.call import dtype_of
from ffcli.text import quote


def stored_type(tensor: TensorProto) -> TensorType:
    shape = tuple(tensor.dims[:])
    if shape and min(shape) < 0:
        raise corrupt(f"tensor {quote(tensor.name)} has a negative size")
    return TensorType(shape, dtype_of(tensor.data_type))


def array_of(tensor: TensorProto) -> Any:
    """A tensor's elements, or None if they are not in the file."""
    if tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("segment"):
        return None
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        raise corrupt(f"the data of tensor {quote(tensor.name)} does not fill its shape") from None


def tensor_fields(tensor: TensorProto) -> dict[str, Any]:
    """The attributes of a constant that stands for a tensor."""
    kind = stored_type(tensor)
    fields: dict[str, Any] = {"shape": kind.shape, "dtype": kind.dtype}
    if is_small(kind) and (array := array_of(tensor)) is not None:
        value = tuple((array.astype(float) if is_float(kind.dtype) else array).ravel().tolist())
        fields["value"] = tuple(plain(value)) if is_float(kind.dtype) and not math.isfinite(sum(value)) else value
    return fields


def constant_tensor(attribute: AttributeProto) -> TensorProto | SparseTensorProto | None:
    """What a Constant node with this attribute holds. None for text, and for an integer."""
    match attribute.type:
        case AttributeProto.TENSOR:
            return attribute.t
        case AttributeProto.SPARSE_TENSOR:
            return attribute.sparse_tensor
        case AttributeProto.FLOAT:
            return numpy_helper.from_array(np.array(attribute.f, np.float32))
        case AttributeProto.FLOATS:
            return numpy_helper.from_array(np.array(attribute.floats, np.float32))
        case AttributeProto.INTS:
            return numpy_helper.from_array(np.array(attribute.ints, np.int64))
    return None


def unread(sparse: SparseTensorProto) -> TensorProto:
    """A tensor with the shape and type of a sparse one, and no values."""
    return TensorProto(dims=sparse.dims, data_type=sparse.values.data_type, data_location=TensorProto.EXTERNAL)


def attribute_value(attribute: AttributeProto) -> Any:
    """Any attribute but a subgraph."""
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints[:])
        case AttributeProto.FLOAT:
            return _number(attribute.f)
        case AttributeProto.FLOATS:
            return list(map(_number, attribute.floats))
        case AttributeProto.STRING:
            return _text(attribute.s)
        case AttributeProto.STRINGS:
            return list(map(_text, attribute.strings))
        case AttributeProto.TENSOR:
            return {"tensor": tensor_fields(attribute.t)}
        case AttributeProto.TENSORS:
            return [{"tensor": tensor_fields(tensor)} for tensor in attribute.tensors]
        case AttributeProto.SPARSE_TENSOR:
            sparse = attribute.sparse_tensor
            return {"tensor": {"shape": tuple(sparse.dims), "dtype": dtype_of(sparse.values.data_type)}}
        case AttributeProto.TYPE_PROTO:
            return {"type": _type_fields(attribute.tp)}
        case AttributeProto.SPARSE_TENSORS | AttributeProto.TYPE_PROTOS:
            return None  # no operator has such an attribute
    raise corrupt(f"attribute {quote(attribute.name)} has no type")


def _number(x: float) -> Any:
    """The shortest decimal that is the same number in single precision."""
    return float(str(np.float32(x))) if math.isfinite(x) else {"float": str(x)}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def _type_fields(proto: TypeProto) -> dict[str, Any]:
    in_sequence = proto.HasField("sequence_type")
    tensor = (proto.sequence_type.elem_type if in_sequence else proto).tensor_type
    sizes = [size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim]
    fields = {"shape": sizes if tensor.HasField("shape") else None, "dtype": dtype_of(tensor.elem_type)}
    return fields | {"sequence": True} if in_sequence else fields
