"""Telling weights from constants. ONNX stores both alike, so it goes by what each tensor is used for."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ffcli.formats.onnx.attributes import array_of, stored_type, tensor_fields
from ffcli.formats.onnx.nodes import FileNode
from ffcli.ir import initializer
from ffcli.ir.dtype import BITS, is_float, is_integer
from ffcli.ir.op import Op
from ffcli.ir.tensor import integer_shape
from ffcli.ops.constant import Constant
from ffcli.ops.source import Full, Weight

#: A tensor with more elements is not read to see whether it is a mask.
MAX_MASK_ELEMENTS = 1 << 22

# Uses, as bits. A setting is a size, an index, a mask, a bound, a scale or a zero point.
_SETTING, _WEIGHT, _STATISTIC, _TERM = 1, 2, 4, 8
_LETTERS = {".": 0, "s": _SETTING, "w": _WEIGHT, "r": _WEIGHT | _STATISTIC, "t": _TERM}

#: The use of each operand, in order. onnxruntime's operators go by their bare types.
_SLOTS = {
    "s": "ConstantOfShape Where Not HannWindow HammingWindow BlackmanWindow If NonZero Unique",
    "sssss": "Range And Or Xor OneHot MelWeightMatrix NonMaxSuppression",
    "ss": "Loop",
    ".ssss": "Reshape Expand Slice Split Squeeze Unsqueeze Pad Tile Trilu TopK CumSum Clip Dropout Resize Upsample "
    "GatherND GatherElements Compress CenterCropPad Col2Im AffineGrid DFT STFT SplitToSequence SequenceAt "
    "ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceSumSquare QuantizeLinear QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool "
    "QLinearGlobalAveragePool ReverseSequence",
    ".s": "Gather ScatterND ScatterElements Scatter",
    "tt": "Add Mul",
    "wss": "DequantizeLinear",
    "wsss": "GatherBlockQuantized",
    ".ww": "Conv ConvTranspose FusedConv NhwcConv Gemm FusedGemm GemmFastGelu MatMul FusedMatMul PRelu BiasGelu "
    "FastGelu LayerNormalization SimplifiedLayerNormalization RMSNormalization InstanceNormalization "
    "GroupNormalization GroupNorm",
    ".wwrr": "BatchNormalization",
    ".wwws..w": "LSTM GRU RNN",
    ".wwws..wssss": "DynamicQuantizeLSTM",
    ".wss": "MatMulInteger ConvInteger MatMulBnb4",
    ".wssw": "DynamicQuantizeMatMul",
    ".wssssw": "MatMulIntegerToFloat",
    ".wsssw": "MatMulNBits",
    ".sswssssw": "QLinearConv QLinearMatMul",
    ".ss.ssss": "QLinearAdd QLinearMul",
    ".sswsswss": "QGemm",
    ".wwsssss": "QAttention",
    "...s": "Attention",
    "ss.ss.ss.ss.ss.ss.ss.ss.ss": "QLinearConcat",
}
_USES = {kind: [_LETTERS[letter] for letter in slots] for slots, kinds in _SLOTS.items() for kind in kinds.split()}

#: Operators whose first operand is a weight if their result is used as one.
_CARRIERS = frozenset("Identity Cast Reshape Transpose Squeeze Unsqueeze Flatten".split())  # noqa: SIM905
_BOOL = 9


class Roles:
    """What each stored tensor is used for, directly or through operators that read no data."""

    def __init__(self, nodes: Sequence[FileNode], stored: Mapping[str, TensorProto]) -> None:
        self._stored = stored
        self._made: dict[tuple[object, ...], Op] = {}
        self._packed: dict[str, int] = {}
        #: Every tensor that follows from stored ones and sizes alone, with its uses.
        self._uses = uses = dict.fromkeys(["", *stored], 0)
        scales: set[str] = set()
        for node in nodes:
            if node.op.type in ("Shape", "Size") or all(name in uses for name in node.inputs):
                uses.update(dict.fromkeys(node.outputs, 0))
            elif node.op.type == "DynamicQuantizeLinear":
                scales.update(node.outputs[1:2])
        for node in reversed(nodes):
            if node.inputs and node.op.type not in ("Shape", "Size"):
                self._pass_back(node, scales)

    def _pass_back(self, node: FileNode, scales: set[str]) -> None:
        uses, op = self._uses, node.op
        later = 0
        for name in node.outputs:
            later |= uses.get(name, 0)
        if op.type in _CARRIERS and node.inputs[0] in uses:
            uses[node.inputs[0]] |= later
        if later & _SETTING or (op.type == "Cast" and op.attributes.get("to") == _BOOL):
            found = [_SETTING] * len(node.inputs)
        elif op.type == "Mul" and not scales.isdisjoint(node.inputs):
            found = [_SETTING] * 2
        else:
            found = _USES.get(op.type, [])
        for name, use in zip(node.inputs, found, strict=False):
            if name in uses:
                uses[name] |= use
        if op.domain and (packed := self._packed_count(node)):
            self._packed[node.inputs[op.type != "GatherBlockQuantized"]] = packed

    def _packed_count(self, node: FileNode) -> int | None:
        attributes = node.op.attributes
        numbers: list[Any] = [attributes.get(name) for name in ("K", "N")]
        if node.op.type in ("MatMulNBits", "MatMulBnb4") and len(node.inputs) > 1:
            return math.prod(numbers) if all(isinstance(x, int) and x > 0 for x in numbers) else None
        table = self._stored.get(node.inputs[0])
        if node.op.type == "GatherBlockQuantized" and table and table.data_type == TensorProto.UINT8:
            return math.prod(table.dims) * {2: 4, 4: 2}.get(attributes.get("bits", 4), 1)
        return None

    def source(self, name: str) -> Op:
        """The weight or the constant that an initializer is."""
        tensor = self._stored[name]
        shape, dtype = stored_type(tensor)[:2]
        if self._is_weight(name, tensor, integer_shape(shape) or (), dtype or ""):
            return self._weight(name, shape=shape, dtype=dtype)
        return self._shared(Constant, tensor_fields(tensor))

    def _shared(self, kind: type[Op], fields: dict[str, Any]) -> Op:
        """One operator for all the tensors that are alike, as those of repeated layers are."""
        key = (kind, *fields.items())
        if key not in self._made:
            self._made[key] = kind.parse(fields, "field")
        return self._made[key]

    def as_weight(self, op: Op, node: FileNode) -> Op:
        """A weight in place of a constant that stands where a weight does: some files have no weights' values."""
        uses = self._uses.get(name := node.outputs[0], 0)
        if not uses & (_WEIGHT | _TERM) or not isinstance(op, Full | Constant) or not is_float(op.dtype):
            return op
        if not integer_shape(op.shape):
            return op
        if isinstance(op, Constant):  # some exporters write every weight as a Constant node
            large = op.value is None and not self._stored and uses & _WEIGHT
            return self._weight(name, shape=op.shape, dtype=op.dtype) if large else op
        if (uses & _WEIGHT or node.inputs[0] in self._stored) and math.isfinite(op.value):
            return self._weight(name, shape=op.shape, dtype=op.dtype, initializer=initializer.Constant(value=op.value))
        return op

    def _weight(self, name: str, **fields: object) -> Op:
        statistic = bool(self._uses[name] & _STATISTIC)
        trainable = not statistic and is_float(str(fields["dtype"]))
        facts = {"statistic": statistic, "trainable": trainable, "packed": self._packed.get(name)}
        return self._shared(Weight, fields | facts)

    def _is_weight(self, name: str, tensor: TensorProto, shape: tuple[int, ...], dtype: str) -> bool:
        uses, count = self._uses[name], math.prod(shape)
        if not shape or not count or dtype in ("bool", "string"):
            return False
        if uses & (_WEIGHT | _SETTING):
            return bool(uses & _WEIGHT)
        if is_integer(dtype):
            return (BITS[dtype] or 0) <= 16  # narrow integers are quantized numbers, and wide ones indices
        if count == 1:
            return bool(re.search("weight|bias", name))
        return not (uses & _TERM and len(shape) > 1 and count <= MAX_MASK_ELEMENTS and _is_additive_mask(name, tensor))


def _is_additive_mask(name: str, tensor: TensorProto) -> bool:
    """Whether a tensor holds only 0 and one number that is low enough to hide a score from a softmax."""
    if (array := array_of(tensor)) is None:
        return name.endswith("mask")
    hidden = array[array != 0].astype(np.float64)
    return bool(hidden.size and hidden[0] <= -100 and (hidden == hidden[0]).all())
