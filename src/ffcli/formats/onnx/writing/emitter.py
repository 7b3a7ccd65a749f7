"""Making ONNX nodes for one opset.

ONNX keeps moving parameters from attributes to operands, and widening the types that an operator takes. Callers here
know none of that history: they name each parameter, and the opset's own schema says where it goes and whether the
operands must be cast on the way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper, numpy_helper

from ffcli.errors import Error
from ffcli.ir.dtype import BITS, is_float, numpy_dtype
from ffcli.ir.names import Names
from ffcli.lazy import Array
from ffcli.ops.onnx.call import DTYPES
from ffcli.ops.onnx.standard import schema_of

OLDEST_OPSET = 7
NEWEST_OPSET: int = defs.onnx_opset_version()

#: The parameters that changed their names as they became operands.
_AS_OPERAND = {"value": "constant_value"}
_WIDER = ("int32", "int64", "float32", "float64")
#: What the specification allows, but onnxruntime has no kernel for.
_NO_KERNEL = {"Where": ("bool", "int16", "uint16")}


class NeedsOpset(Error):
    """Something that can be written only at a later opset."""

    def __init__(self, what: str, opset: int) -> None:
        super().__init__(f"{what} needs opset {opset}", hint=f"give --opset {opset} or later, or leave --opset out")
        self.opset = opset


class Computed(NamedTuple):
    """A parameter that is known only as the model runs, and so is a tensor."""

    name: str


class Emitter:
    """Collects the nodes of a graph, and the small constants that they read."""

    def __init__(self, opset: int, names: Names) -> None:
        self.opset = opset
        self.names = names
        self.nodes: list[NodeProto] = []
        self.opsets = {"": opset}
        self.constants: dict[str, Array] = {}
        self.dtypes: dict[str, str | None] = {}
        #: What the names of helpers and constants start with: the name of the node being written.
        self.stem = ""
        self._known: dict[object, str] = {}

    def need(self, opset: int, what: str) -> None:
        """Refuse `what` unless the opset is at least this one."""
        if self.opset < opset:
            raise NeedsOpset(what, opset)

    def constant(self, array: Array, name: str | None = None) -> str:
        """The name of a constant with these elements. Equal ones are stored once."""
        key = (array.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes())
        if key not in self._known:
            self._known[key] = name = name or self.names.claim(f"{self.stem}.constant")
            self.constants[name] = array
            self.dtypes[name] = "string" if array.dtype == object else array.dtype.name
        return self._known[key]

    def tensor(self, value: Any) -> str:
        """A parameter as an operand. Plain integers are int64."""
        if isinstance(value, Computed):
            return value.name
        return self.constant(value if isinstance(value, np.ndarray) else np.array(value, np.int64))

    def helper(self, kind: str, *inputs: str, dtype: str | None = None, **parameters: Any) -> str:
        """The output of a node that the graph itself does not have. Asking for it again gives the same one."""
        key = (kind, inputs, repr(parameters))
        if key not in self._known:
            self._known[key] = name = self.names.claim(f"{self.stem}.{kind.lower()}")
            self.dtypes[name] = dtype or self.dtypes.get(inputs[0])
            self.node(name, kind, inputs, [name], parameters)
        return self._known[key]

    def cast(self, name: str, dtype: str) -> str:
        """A tensor in another type."""
        if self.dtypes.get(name) == dtype:
            return name
        return self.helper("Cast", name, dtype=dtype, to=type_code(dtype))

    def node(
        self, name: str, kind: str, inputs: Sequence[str], outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> NodeProto:
        """Add a node of ONNX's own domain. Parameters that are None are left out."""
        signature = _signature(kind, self.opset)
        if signature is None:
            raise NeedsOpset(kind, self._first_opset(kind))
        node, operands = NodeProto(name=name, op_type=kind), list(inputs)
        for key, value in parameters.items():
            if value is None:
                continue
            if key in signature.attributes and not isinstance(value, Computed):
                node.attribute.append(_attribute(key, value, signature.attributes[key]))
            elif (place := signature.place_of(key)) is not None:
                operands += [""] * (place + 1 - len(operands))
                operands[place] = self.tensor(value)
            else:
                raise NeedsOpset(f"this form of {kind}", self._first_opset(kind, key, isinstance(value, Computed)))
        self._add_in_allowed_types(node, signature, operands, outputs)
        return node

    def _add_in_allowed_types(
        self, node: NodeProto, signature: _Signature, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        widened: dict[str, tuple[str, str]] = {}
        for place, name in enumerate(inputs):
            variable, dtype = signature.inputs[min(place, len(signature.inputs) - 1)], self.dtypes.get(name)
            if dtype and BITS[dtype] and dtype not in signature.allowed[variable]:
                wide = _wider(dtype, signature.allowed[variable])
                if wide is None:
                    raise self._unsupported(node.op_type, place, dtype)
                widened[variable] = dtype, wide
                node.input.append(self.cast(name, wide))
            else:
                node.input.append(name)
        self.nodes.append(node)
        for place, name in enumerate(outputs):
            variable = signature.outputs[min(place, len(signature.outputs) - 1)]
            if variable not in widened:
                node.output.append(name)
                continue
            (dtype, wide), between = widened[variable], self.names.claim(f"{name}.wide")
            node.output.append(between)
            self.dtypes[between] = wide
            self.node(self.names.claim(f"{node.name}.cast"), "Cast", [between], [name], {"to": type_code(dtype)})

    def _first_opset(self, kind: str, parameter: str | None = None, computed: bool = False) -> int:
        for opset in range(self.opset + 1, NEWEST_OPSET + 1):
            signature = _signature(kind, opset)
            if signature is None:
                continue
            if parameter is None or signature.place_of(parameter) is not None:
                return opset
            if parameter in signature.attributes and not computed:
                return opset
        raise Error(f"ONNX has no such form of {kind} at opset {self.opset} or later", hint="give an earlier --opset")

    def _unsupported(self, kind: str, place: int, dtype: str) -> Error:
        for opset in range(self.opset + 1, NEWEST_OPSET + 1):
            signature = _signature(kind, opset)
            if signature and dtype in signature.allowed[signature.inputs[min(place, len(signature.inputs) - 1)]]:
                return NeedsOpset(f"{kind} of {dtype}", opset)
        return Error(f"ONNX's {kind} takes no {dtype}")


def type_code(dtype: str) -> int:
    """ONNX's number for a data type."""
    if dtype not in DTYPES:
        raise Error(f"ONNX has no tensors of type {dtype}")
    return DTYPES.index(dtype)


def scalar(value: float | None, dtype: str) -> Array:
    """A number as a parameter of the given type, or None for None."""
    if value is None:
        return None
    with np.errstate(all="ignore"):
        return np.array(value).astype(numpy_dtype(dtype))


def _wider(dtype: str, allowed: frozenset[str]) -> str | None:
    """The narrowest allowed type that holds a type's numbers. 64-bit integers are safe in float64 up to 2^53."""
    bits = BITS[dtype] or 0
    if "complex" in dtype:
        return None
    for wide in _WIDER:
        wide_bits = BITS[wide] or 0
        if wide not in allowed or (is_float(dtype) and not is_float(wide)):
            continue
        if wide_bits > bits or (wide == "float64" and not is_float(dtype)):
            return wide
    return None


def _attribute(name: str, value: Any, kind: Any) -> AttributeProto:
    if kind == AttributeProto.TENSOR:
        value = numpy_helper.from_array(value)
    elif kind in (AttributeProto.FLOAT, AttributeProto.INT):
        value = (float if kind == AttributeProto.FLOAT else int)(np.asarray(value).item())
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    return helper.make_attribute(name, value, attr_type=kind)


class _Signature(NamedTuple):
    """What an operator's schema says, in a form that is quick to consult."""

    attributes: Mapping[str, int]
    operand_names: Sequence[str]
    #: The type variable of each input and output, and the types that each variable may be.
    inputs: Sequence[str]
    outputs: Sequence[str]
    allowed: Mapping[str, frozenset[str]]

    def place_of(self, parameter: str) -> int | None:
        name = _AS_OPERAND.get(parameter, parameter)
        return self.operand_names.index(name) if name in self.operand_names else None


@lru_cache(maxsize=1 << 10)
def _signature(kind: str, opset: int) -> _Signature | None:
    schema = schema_of("", kind, opset)
    if schema is None or schema.deprecated:
        return None
    spelt = {f"tensor({TensorProto.DataType.Name(code).lower()})": DTYPES[code] for code in range(1, len(DTYPES))}
    allowed = {}
    for formal in schema.inputs:
        types = {str(spelt[name]) for name in formal.types if name in spelt}
        gaps = _NO_KERNEL.get(kind, ()) if len(types) > 1 else ()
        allowed[formal.type_str] = frozenset(types.difference(gaps))
    return _Signature(
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        [formal.name.lower() for formal in schema.inputs],
        [formal.type_str for formal in schema.inputs],
        [formal.type_str for formal in schema.outputs],
        allowed,
    )
