"""The values of small tensors, followed through operators because shapes may be computed from them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ffcli.errors import Error
from ffcli.ir.dim import product
from ffcli.ir.dtype import BITS, is_float, numpy_dtype
from ffcli.ir.op import Op
from ffcli.ir.ratio import Ratio
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import Element, TensorType, integer_shape
from ffcli.lazy import Array, np

#: The most elements that a tensor with known values has.
MAX_ELEMENTS = 1024
#: And the most dimensions, past which NumPy cannot iterate or broadcast.
MAX_VALUE_RANK = 32

_WITH_VALUES = {"string", *(name for name, bits in BITS.items() if bits and "complex" not in name)}
_PLAIN = frozenset([int, float, bool, str])


def is_small(tensor: TensorType) -> bool:
    """Whether a tensor is of a kind that may carry its values."""
    if tensor.dtype not in _WITH_VALUES or tensor.shape is None or len(tensor.shape) > MAX_VALUE_RANK:
        return False
    count = 1
    for size in tensor.shape:
        if not isinstance(size, int):
            return False
        count *= max(size, 1)
    return count <= MAX_ELEMENTS


def is_symbolic(value: Sequence[Element]) -> bool:
    """Whether any element is a formula, or is unknown."""
    return not _PLAIN.issuperset(map(type, value))


def is_known(tensor: TensorType) -> bool:
    """Whether every element is a number or a size's formula, so that a constant could stand for the tensor."""
    if tensor.value is None or tensor.parallel:
        return False
    return not any(x is None or isinstance(x, Ratio) for x in tensor.value)


def to_array(tensor: TensorType, *, symbolic: bool = False) -> Array:
    """A tensor's known values as an array: of its own type, or of objects."""
    dtype = object if symbolic else numpy_dtype(tensor.dtype)
    return np.array(tensor.value, dtype=dtype).reshape(integer_shape(tensor.shape) or ())


def to_value(array: Array, dtype: str | None) -> tuple[Element, ...]:
    """The inverse of `to_array`: an array's elements in row-major order, rounded to `dtype`."""
    array = np.asarray(array)
    elements = array.ravel().tolist()
    if array.dtype != object or not is_symbolic(elements):
        elements = array.astype(numpy_dtype(dtype)).ravel().tolist()
    # One object for every NaN, so that types compare equal.
    return tuple(math.nan if x != x else x for x in elements) if is_float(dtype) else tuple(elements)


def typed(elements: Iterable[Element], dtype: str | None) -> tuple[Element, ...]:
    """Elements, some of them formulas, with each whole number in the Python type that suits `dtype`."""
    kind = bool if dtype == "bool" else float if is_float(dtype) else int
    return tuple(kind(x) if isinstance(x, int) else x for x in elements)


def fold(op: Op, operands: Sequence[TensorType], outputs: Sequence[TensorType]) -> Sequence[TensorType]:
    """`outputs`, with their values where those follow from the operands'."""
    symbolic = False
    for tensor in operands:
        if tensor.value is None:
            return outputs
        symbolic = symbolic or is_symbolic(tensor.value)
    if not outputs or outputs[0].value is not None or not all(map(is_small, outputs)):
        return outputs
    if not op.foldable or op.symbols():
        return outputs
    arrays = [to_array(tensor, symbolic=symbolic) for tensor in operands]
    with np.errstate(all="ignore"):
        try:
            result = (op.on_sizes if symbolic else op.numpy)(LocalShards.whole(operands, outputs), *arrays)
            if result is None:
                return outputs
            results = result if isinstance(result, tuple) else (result,)
            pairs = list(zip(outputs, results, strict=True))
            if any(np.size(array) != product(t.dims) for t, array in pairs):
                return outputs  # another library's reference may accept operands that make no sense
            return [TensorType(t.shape, t.dtype, t.parallel, to_value(array, t.dtype)) for t, array in pairs]
        except (ArithmeticError, IndexError, TypeError, ValueError, Error):
            return outputs  # such as an index out of range, which matters only if the node is ever run
