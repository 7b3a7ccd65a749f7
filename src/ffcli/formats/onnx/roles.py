"""Telling weights from constants, and from the defaults of inputs.

ONNX stores a layer's kernel, a Reshape's target and an attention mask alike, and each of them may be an
initializer, a Constant node or a ConstantOfShape. Only weights are parameters, so the import decides, in this order:

1. By use. Each operand of each operator has a use (`ffcli.ops.onnx.operands`), which is passed back through the nodes
   that read no data. A kernel behind a Transpose is still a kernel, and all that feeds a size is a setting.
2. By type. Truth values, text and wide integers are constants, and narrow integers are quantized weights.
3. By origin (`ffcli.formats.onnx.exporters`), where use leaves it open: for one number, for all ones or all zeros,
   and for what is only added to the data or multiplied with it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, TensorProto

from ffcli.formats.onnx.attributes import array_of, tensor_fields
from ffcli.formats.onnx.exporters import Exporter, Origin
from ffcli.formats.onnx.nodes import FileNode, Nodes
from ffcli.formats.onnx.wire import Bytes, restored
from ffcli.ir import initializer
from ffcli.ir.dim import Dim
from ffcli.ir.dtype import BITS, is_float, is_integer
from ffcli.ir.op import Op
from ffcli.ir.tensor import Shape, integer_shape
from ffcli.ir.values import MAX_ELEMENTS
from ffcli.lazy import Array
from ffcli.ops.constant import Constant
from ffcli.ops.onnx import rules
from ffcli.ops.onnx.call import dtype_of
from ffcli.ops.onnx.operands import SETTING, STATISTIC, TABLE, TERM, WEIGHT, names_of, uses_of
from ffcli.ops.source import Full, Weight

#: A tensor with more elements is not read to see whether it is a mask.
MAX_MASK_ELEMENTS = 1 << 22
#: Nor one with more than this, to see whether it is all ones or all zeros.
MAX_PLAIN_ELEMENTS = 1 << 17
#: A number that is low enough to hide a score from a softmax.
_HIDDEN = -100

#: Operators whose first operand is a weight if their result is used as one.
_CARRIERS = frozenset("Identity Cast Reshape Transpose Squeeze Unsqueeze Flatten".split())  # noqa: SIM905
_READ_ONLY_SIZES = ("Shape", "Size")


class Roles:
    """What each stored tensor is used for, and so what it is. `ordered` has every node, in topological order."""

    def __init__(self, model: ModelProto, data: Bytes, nodes: Nodes, ordered: Sequence[FileNode]) -> None:
        self._model, self._data, self._nodes = model, data, nodes
        self._stored = nodes.stored
        self.exporter = Exporter(model, self._stored)
        self._made: dict[tuple[object, ...], Op] = {}
        self._packed: dict[str, Dim | None] = {}
        #: Every tensor that follows from stored ones and sizes alone, with its uses.
        self._uses = uses = dict.fromkeys(["", *self._stored], 0)
        scales: set[str] = set()
        known, readers = uses.keys(), []
        for node in ordered:
            _, op, inputs, outputs, _ = node
            reads_data = False
            if inputs and op.type not in _READ_ONLY_SIZES:
                reads_data = not known >= set(inputs)
                if not known.isdisjoint(inputs):
                    readers.append(node)
            if not reads_data:
                for name in outputs:
                    uses[name] = 0
            elif op.type == "DynamicQuantizeLinear":
                scales.update(outputs[1:2])
        for node in reversed(readers):
            self._pass_back(node, scales)
        #: Whether the layers' weights, if there are any, are in Constant nodes, as in a frozen TorchScript module.
        self._frozen = not any(uses[name] & WEIGHT for name in self._stored) and any(
            uses.get(name, 0) & WEIGHT and not _is_plain(self._read(name, MAX_PLAIN_ELEMENTS))
            for name in nodes.constant_names
        )
        #: The names of the Constant nodes' tensors that are weights.
        self.weights_in_nodes = [
            name for name in nodes.constant_names if uses.get(name) != SETTING and self._is_weight(name)
        ]
        #: Those, and the tensors of the ConstantOfShape nodes that stand where a weight could.
        self.may_be_weights = set(self.weights_in_nodes)
        for node in readers:
            if node.op.type == "ConstantOfShape" and uses.get(node.outputs[0], 0) & (WEIGHT | TERM | TABLE):
                self.may_be_weights.add(node.outputs[0])

    def _pass_back(self, node: FileNode, scales: set[str]) -> None:
        """Give a node's operands the uses that it has for them. Those of its own outputs are complete by now."""
        uses, (_, op, inputs, outputs, _) = self._uses, node
        kind, later = op.kind, 0
        for name in outputs:
            later |= uses.get(name, 0)
        if later and kind in _CARRIERS and inputs[0] in uses:
            uses[inputs[0]] |= later
        to_mask = kind == "Cast" and op.attributes.get("to") == TensorProto.BOOL
        if later & SETTING or to_mask or (kind == "Mul" and not scales.isdisjoint(inputs)):
            for name in inputs:
                if name in uses:
                    uses[name] |= SETTING
            return
        for name, use in zip(inputs, uses_of(kind), strict=False):
            if name in uses:
                uses[name] |= use
        if op.domain:
            self._note_packing(node)

    def _note_packing(self, node: FileNode) -> None:
        """Note how many numbers a node's weight holds, if several are packed into each element."""
        name = dict(zip(names_of(node.op.kind), node.inputs, strict=False)).get("weight", "")
        if (tensor := self._nodes.tensor(name)) is not None:
            shape, dtype = tuple(tensor.dims), dtype_of(tensor.data_type)
            self._packed[name] = rules.packed_count(node.op.kind, node.op.attributes, shape, dtype)

    def defaults(self) -> dict[str, Constant]:
        """The initializers that are inputs too, unless the file only lists its layers' weights as inputs."""
        listed = {value.name: None for value in self._model.graph.input if value.name in self._stored}
        if not listed or self._model.ir_version < 4:
            return {}
        weights = [name for name in self._stored if isinstance(self.source(name), Weight)]
        if any(name in listed and self._origin(name, plain=False) is Origin.LEARNED for name in weights):
            return {}
        of_layers = [name for name in weights if self._uses[name] & (WEIGHT | TABLE)]
        if 2 * sum(name in listed for name in of_layers) > len(of_layers):
            return {}
        return {name: Constant.decoded(tensor_fields(self._stored[name])) for name in listed}

    def source(self, name: str) -> Op:
        """The weight or the constant that an initializer is."""
        tensor = self._stored[name]
        shape = tuple(tensor.dims[:])
        if self._uses[name] != SETTING and self._is_weight(name):
            return self._weight(name, shape, dtype_of(tensor.data_type))
        # Many constants are alike, and need to be decoded only once.
        data = math.prod(shape) <= MAX_ELEMENTS and (tensor.raw_data or tuple(tensor.int64_data[:]))
        key = (shape, tensor.data_type, data or name)
        if key not in self._made:
            self._made[key] = Constant.decoded(tensor_fields(tensor))
        return self._made[key]

    def weight_made_by(self, node: FileNode, op: Op) -> Op | None:
        """The weight that a node of `may_be_weights` makes, if any. `op` is what it would be otherwise."""
        name = node.outputs[0]
        if isinstance(op, Constant):
            return self._weight(name, op.shape, op.dtype)
        if not isinstance(op, Full) or (shape := integer_shape(op.shape)) is None:
            return None

        # Files with their weights' values left out make them so. Programs make their ones and zeros so too.
        uses, plain = self._uses[name], op.value in (0, 1)
        stands_for_weight = uses & WEIGHT or (uses & (TERM | TABLE) and node.inputs[0] in self._stored)
        if not (stands_for_weight and is_float(op.dtype) and math.prod(shape) and _HIDDEN < op.value < math.inf):
            return None
        if (plain or not uses & WEIGHT) and self._origin(name, plain=plain) in (Origin.FIXED, Origin.GENERATED):
            return None
        return self._weight(name, shape, op.dtype, filler=op.value)

    def _is_weight(self, name: str) -> bool:
        uses = self._uses.get(name, 0)
        if (uses & SETTING and not uses & WEIGHT) or (tensor := self._nodes.tensor(name)) is None:
            return False
        shape, dtype = tensor.dims[:], dtype_of(tensor.data_type)
        count = math.prod(shape)
        if min(shape, default=1) < 1 or dtype in ("bool", "string"):
            return False
        if uses & WEIGHT:
            return not self._stands_in_for_no_weight(name, shape)
        if is_integer(dtype):
            return count > 1 and (BITS[dtype] or 0) <= 16  # narrow ones are quantized numbers, and wide ones indices

        origin = self._origin(name, plain=False)
        if origin is Origin.FIXED:
            return False
        if count == 1:
            number = self._read(name, 1)
            return origin is Origin.LEARNED and (number is None or bool(number.astype(np.float64) > _HIDDEN))
        if origin is Origin.GENERATED and _is_plain(self._read(name, MAX_PLAIN_ELEMENTS)):
            return False
        return not (uses & TERM and len(shape) > 1 and self._is_additive_mask(name))

    def _stands_in_for_no_weight(self, name: str, shape: Sequence[int]) -> bool:
        """Whether a tensor in a weight's place is only the ones or zeros of a layer that has no such weight."""
        if self._uses[name] & STATISTIC or math.prod(shape) > MAX_PLAIN_ELEMENTS:
            return False
        if (origin := self._origin(name, plain=True)) not in (Origin.FIXED, Origin.GENERATED):
            return False
        if (array := self._read(name, MAX_PLAIN_ELEMENTS)) is None:
            return origin is Origin.FIXED and len(shape) == 1
        return _is_plain(array)

    def _is_additive_mask(self, name: str) -> bool:
        """Whether a tensor holds only 0 and one number that hides a score."""
        if (array := self._read(name, MAX_MASK_ELEMENTS)) is None:
            return name.endswith("mask")
        hidden = array[array != 0]
        return bool(hidden.size and hidden[:1].astype(np.float64) <= _HIDDEN and (hidden == hidden[0]).all())

    def _origin(self, name: str, *, plain: bool) -> Origin:
        return self.exporter.origin(name, frozen=self._frozen, plain=plain)

    def _read(self, name: str, most: int) -> Array | None:
        """A tensor's elements, if they are in the file and are no more than `most`."""
        tensor = self._nodes.tensor(name)
        if tensor is None or math.prod(tensor.dims) > most:
            return None
        return array_of(restored(tensor, self._data))

    def _weight(self, name: str, shape: Shape, dtype: str, filler: float | None = None) -> Op:
        """One operator serves all the weights that are alike, as those of repeated layers are."""
        statistic, packed = bool(self._uses[name] & STATISTIC), self._packed.get(name)
        key = (shape, dtype, filler, statistic, packed)
        if key not in self._made:
            fields = {"shape": shape, "dtype": dtype, "statistic": statistic, "packed": packed}
            fields["trainable"] = is_float(dtype) and not statistic
            if filler is not None:
                fields["initializer"] = initializer.Constant(value=filler)
            self._made[key] = Weight.parse(fields, "field")
        return self._made[key]


def _is_plain(array: Array | None) -> bool:
    """Whether an array is known to be all ones or all zeros."""
    if array is None or not array.size:
        return False
    first = array.flat[0]
    return bool(first in (0, 1) and (array == first).all())
