"""Reading what a model computes from positions alone: the band of an attention mask, and the angles of a rotary table.

Exporters build both from `arange`, through many changes of shape. No pattern lists all the ways, and trying a few
lengths would prove nothing of the others. So each reader walks from a tensor back to its sources, following two axes
as it goes (queries and keys, or positions and features), and gives the tensor as a formula in the indices along them.
It raises `Declined` at any node that it cannot read, or where the tensor varies along another axis.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from ffcli.ir.dim import Dim, Expr, substitute, symbol
from ffcli.ir.dtype import is_float
from ffcli.ir.tensor import axis_index, integer_shape
from ffcli.lazy import Array, np
from ffcli.ops.movement import Transpose
from ffcli.ops.reshaping import Reshaping
from ffcli.rewrite.formula import Value
from ffcli.rewrite.rule import Declined

#: Where the two axes lie in a tensor, counted from its end. None is an axis along which it is only repeated.
Axes: TypeAlias = tuple[int | None, int | None]

#: The deepest that a walk goes. A node may be reached by two ways, so this also bounds the work.
MAX_DEPTH = 16

#: How far a constant table may be from its formula, having been worked out in single precision.
_ROUNDING = 1e-5

_WIDE = ("int32", "int64", "float32", "float64")


class Affine(NamedTuple):
    """`first * i + second * j + offset`, at the indices i and j."""

    first: int = 0
    second: int = 0
    offset: Dim = 0

    def plus(self, other: Affine, sign: int = 1) -> Affine:
        """The sum of two formulas, or with a sign of -1 their difference."""
        return Affine(
            self.first + sign * other.first, self.second + sign * other.second, self.offset + sign * other.offset
        )


class Band(NamedTuple):
    """True where `low <= i - j <= high`."""

    low: float = -math.inf
    high: float = math.inf

    def __and__(self, other: Band) -> Band:
        return Band(max(self.low, other.low), min(self.high, other.high))


class Sinusoids(NamedTuple):
    """`magnitude * function(position * frequency)`, with a frequency for each feature."""

    frequencies: tuple[float, ...]
    #: `cos` or `sin`; None for the angles themselves.
    function: str | None = None
    magnitude: float = 1.0


def operands_of(x: Value) -> list[Value]:
    """The operands of the node that makes a tensor."""
    return [x.builder.value(name) for name in x.node.operands if name]


def last_two_axes(x: Value, rows: Dim, columns: Dim) -> Axes:
    """The axes of a tensor that is broadcast to `[..., rows, columns]`."""
    return _aligned(x, (rows, columns), (-2, -1))


def read_band(x: Value, axes: Axes, negated: bool = False, depth: int = MAX_DEPTH) -> Band:
    """Where a tensor of truth values is true, or where it is false."""
    x, axes = _source(x, axes, depth, ("bool",))
    if (array := read_array(x, axes)) is not None:
        return band_of_array(array.astype(bool) != negated, axes)
    operands = [(operand, _aligned(operand, x.shape, axes)) for operand in operands_of(x)]
    if x.op == "logical_not":
        return read_band(*operands[0], not negated, depth - 1)
    if x.op == ("logical_or" if negated else "logical_and"):
        return read_band(*operands[0], negated, depth - 1) & read_band(*operands[1], negated, depth - 1)
    if x.op == "cast" and operands_of(x)[0].op in ("tril", "triu"):
        x = operands_of(x)[0]
    if x.op in ("tril", "triu") and axes == (-2, -1) and read_number(operands_of(x)[0]):
        diagonal = vars(x.node.op)["diagonal"]
        difference = Affine(1, -1, diagonal) if x.op == "tril" else Affine(-1, 1, -diagonal)
    elif x.op in ("less", "less_equal", "greater", "greater_equal", "equal"):
        left, right = (_read_affine(*operand, depth - 1) for operand in operands)
        if x.op == "equal":
            if left == right and not negated:
                return Band()
            raise _declined(x)
        difference = right.plus(left, -1) if x.op.startswith("less") else left.plus(right, -1)
        difference = difference if x.op.endswith("equal") else difference.plus(Affine(offset=-1))
    else:
        raise _declined(x)
    return _band_where_not_negative(Affine(offset=-1).plus(difference, -1) if negated else difference, x)


def read_number(x: Value) -> float | None:
    """The one value that a tensor has throughout, if it is known to."""
    while isinstance(x.node.op, Reshaping) or x.op == "broadcast":
        x = operands_of(x)[0]
    values = {vars(x.node.op)["value"]} if x.op == "full" else set(x.type.value or ())
    number = values.pop() if len(values) == 1 else None
    return number if isinstance(number, int | float) else None


def read_rotation(cos: Value, sin: Value, positions: Dim, features: Dim) -> tuple[tuple[float, ...], float]:
    """Each feature's frequency, and the magnitude, of the two tables that turn `[..., positions, features]`."""
    tables = [(table, last_two_axes(table, positions, features)) for table in (cos, sin)]
    real, imaginary = (read_array(*_source(*table, MAX_DEPTH, _WIDE)) for table in tables)
    if real is not None and imaginary is not None and len(real) > 1:  # small tables are folded to constants
        turns = real + 1j * imaginary
        frequencies, magnitude = np.angle(turns[1]), float(abs(turns[0, 0]))
        expected = magnitude * np.exp(1j * np.outer(np.arange(len(turns)), frequencies))
        if np.allclose(turns, expected, rtol=_ROUNDING, atol=0):
            return tuple(frequencies.tolist()), magnitude
    cosines, sines = (_read_sinusoids(*table) for table in tables)
    if cosines.function != "cos" or sines != cosines._replace(function="sin"):
        raise Declined("the tables are not the cosines and the sines of the same angles")
    return cosines.frequencies, cosines.magnitude


def _read_sinusoids(x: Value, axes: Axes, depth: int = MAX_DEPTH) -> Sinusoids:
    """A table of cosines or sines, or their angles. It may have been rounded to a narrower type, but no angle may."""
    rounded, _ = _source(x, axes, depth, _WIDE)
    x, axes = _source(x, axes, depth, (*_WIDE, "float16", "bfloat16"))
    waves = _sinusoids_at(x, axes, depth - 1)
    if waves.function or rounded.name == x.name:
        return waves
    raise _declined(x)


def _sinusoids_at(x: Value, axes: Axes, depth: int) -> Sinusoids:
    attrs, operands = vars(x.node.op), operands_of(x)
    features = axes[1]
    if features is None or axes[0] is None:
        raise _declined(x)
    if (array := read_array(x, axes)) is not None and len(array) > 1:
        linear = np.allclose(array, np.outer(np.arange(len(array)), array[1]), rtol=_ROUNDING, atol=0)
        if linear:
            return Sinusoids(tuple(array[1].tolist()))
        raise _declined(x)
    if x.op in ("cos", "sin") and not (angles := _read_sinusoids(operands[0], axes, depth)).function:
        return angles._replace(function=x.op)
    if x.op == "scalar_mul" and (waves := _read_sinusoids(operands[0], axes, depth)).function:
        return waves._replace(magnitude=waves.magnitude * attrs["value"])
    if x.op == "concat" and axis_index(attrs["axis"], x.rank) == x.rank + features:
        parts = {operand.name: _read_sinusoids(operand, axes, depth) for operand in dict.fromkeys(operands)}
        if len({part[1:] for part in parts.values()}) == 1:
            joined = tuple(frequency for operand in operands for frequency in parts[operand.name].frequencies)
            return parts[operands[0].name]._replace(frequencies=joined)
    if (cut := read_slice(x)) and features == -1:
        waves = _read_sinusoids(cut[0], axes, depth)
        return waves._replace(frequencies=tuple(waves.frequencies[index] for index in cut[1]))
    if isinstance(x.node.op, Reshaping) and features == -1 and operands[0].shape[:-2] == x.shape[:-1]:
        waves, times = _read_sinusoids(operands[0], (axes[0] - 1, -2), depth), operands[0].shape[-1]
        if isinstance(times, int):  # each feature is repeated in place
            return waves._replace(frequencies=tuple(each for each in waves.frequencies for _ in range(times)))
    if x.dtype in _WIDE and (
        x.op == "mul" or (x.op == "matmul" and operands[0].shape[-1] == 1 and operands[1].rank > 1)
    ):
        return _outer_product(x, axes, depth)
    raise _declined(x)


def _outer_product(x: Value, axes: Axes, depth: int) -> Sinusoids:
    """Positions times frequencies. A product of a column and a row is the same as their broadcast product."""
    left, right = ((operand, _aligned(operand, x.shape, axes)) for operand in operands_of(x))
    positions, frequencies = (left, right) if left[1][1] is None else (right, left)
    array = read_array(*_source(*frequencies, depth, _WIDE))
    if array is None or array.shape != (1, x.shape[axes[1] or 0]) or _read_affine(*positions, depth) != Affine(1):
        raise _declined(x)
    return Sinusoids(tuple(array[0].tolist()))


def read_slice(x: Value) -> tuple[Value, range] | None:
    """The tensor that `x` is some of the features of, and which they are."""
    attrs = vars(x.node.op)
    if x.op not in ("slice", "split") or not isinstance(size := operands_of(x)[0].shape[-1], int):
        return None
    if x.op == "split" and axis_index(attrs["axis"], x.rank) == x.rank - 1:
        place = [tensor.name for tensor in x.node.outputs].index(x.name)
        bounds: tuple[Any, ...] = (sum(attrs["sizes"][:place]), sum(attrs["sizes"][: place + 1]), 1)
    elif x.op == "slice" and [axis_index(axis, x.rank) for axis in attrs["axes"]] == [x.rank - 1]:
        bounds = (attrs["starts"][0], attrs["ends"][0], (attrs["steps"] or [1])[0])
    else:
        return None
    if not all(bound is None or isinstance(bound, int) for bound in bounds):
        return None
    return operands_of(x)[0], range(size)[slice(*bounds)]


def _read_affine(x: Value, axes: Axes, depth: int) -> Affine:
    x, axes = _source(x, axes, depth, _WIDE)
    attrs = vars(x.node.op)
    if x.op == "arange" and x.dtype in _WIDE and -1 in axes:
        return Affine(attrs["step"], 0, attrs["start"]) if axes[0] == -1 else Affine(0, attrs["step"], attrs["start"])
    if x.type.value and len(x.type.value) == 1 and x.dtype in ("int32", "int64") and x.type.value[0] is not None:
        return Affine(offset=x.type.value[0])  # type: ignore[arg-type]
    if (array := read_array(x, axes)) is not None:
        rows, columns = np.indices(array.shape)
        offset = int(array[0, 0])
        first, second = int(array[min(1, len(array) - 1), 0]) - offset, int(array[0, min(1, len(array.T) - 1)]) - offset
        if np.array_equal(array, first * rows + second * columns + offset):
            return Affine(first, second, offset)
    elif x.op in ("add", "sub"):
        left, right = (_read_affine(operand, _aligned(operand, x.shape, axes), depth - 1) for operand in operands_of(x))
        return left.plus(right, 1 if x.op == "add" else -1)
    elif x.op in ("scalar_add", "scalar_sub") and float(attrs["value"]).is_integer():
        shift = Affine(offset=int(attrs["value"]))
        return _read_affine(operands_of(x)[0], axes, depth - 1).plus(shift, 1 if x.op == "scalar_add" else -1)
    elif x.op in ("slice", "concat", "cumsum") and axes == (None, -1):
        return _read_row(x, depth - 1)
    elif x.op == "gather_nd":
        return _read_lookup(x, axes, depth - 1)
    raise _declined(x)


def _read_row(x: Value, depth: int) -> Affine:
    """The steps by which transformers looks for sequences that are packed into one row, and finds none.

    It takes the differences of the positions, with one more put in front, and counts those that are not 1.
    """
    attrs, operands = vars(x.node.op), operands_of(x)
    if [axis_index(axis, x.rank) for axis in attrs.get("axes") or [attrs["axis"]]] != [x.rank - 1]:
        raise _declined(x)
    if x.op == "cumsum":
        flags = operands_of(operands[0])[0] if operands[0].op == "cast" else operands[0]
        none_set = flags.dtype == "bool" and read_band(flags, (None, -1), True, depth) == Band()
        if none_set:
            return Affine()
        raise _declined(x)
    lines = [_read_affine(operand, _aligned(operand, operand.shape, (None, -1)), depth) for operand in operands]
    if x.op == "slice":
        start, step = attrs["starts"][0] or 0, (attrs["steps"] or [1])[0]
        if isinstance(start, int) and start >= 0 and step == 1:
            return lines[0].plus(Affine(offset=start * lines[0].second))
    elif len(lines) == 2 and _unless_empty(operands[0].shape[-1], operands[1].shape[-1]) == 1:
        joined = lines[1].plus(Affine(offset=-lines[1].second))
        if joined.offset == lines[0].offset:
            return joined
    raise _declined(x)


def _read_lookup(x: Value, axes: Axes, depth: int) -> Affine:
    """`table[sample, position]`, where every sample has the same row."""
    table, indices = operands_of(x)
    if table.rank != 2 or vars(x.node.op)["batch_axes"] != 1 or indices.shape != (*x.shape, 1):
        raise _declined(x)
    row = _read_affine(table, _aligned(table, table.shape, (None, -1)), depth)
    at = _read_affine(indices, _moved(axes, {axis: axis - 1 for axis in range(-x.rank, 0)}), depth)
    if not isinstance(at.offset, int) or min(at.first, at.second, at.offset) < 0:  # it would count from the end
        raise _declined(x)
    return Affine(row.second * at.first, row.second * at.second, row.second * at.offset + row.offset)


def _unless_empty(size: Dim, length: Dim) -> Dim:
    """A size with one added to `length`, if that is a symbol. So `min(seq, 1)` is 1 wherever there are elements."""
    if isinstance(length, Expr) and [symbol(name) for name in length.symbols] == [length]:
        return substitute(size, {str(length): length + 1})
    return size


def _band_where_not_negative(line: Affine, x: Value) -> Band:
    if isinstance(line.offset, int):
        if line[:2] == (1, -1):
            return Band(low=-line.offset)
        if line[:2] == (-1, 1):
            return Band(high=line.offset)
        if min(line.first, line.second, line.offset) >= 0:
            return Band()
    raise _declined(x)


def band_of_array(array: Array, axes: Axes) -> Band:
    """Where a matrix of truth values is true."""
    if array.all():
        return Band()
    rows, columns = np.indices(array.shape)
    distance = rows - columns
    if None not in axes and array.any():
        low, high = int(distance[array].min()), int(distance[array].max())
        if np.array_equal(array, (low <= distance) & (distance <= high)):
            return Band(low if low > distance.min() else -math.inf, high if high < distance.max() else math.inf)
    raise Declined("the mask is no band")


def read_array(x: Value, axes: Axes) -> Array | None:
    """A tensor whose elements are known, as a matrix along the two axes."""
    if (number := read_number(x)) is not None:
        return np.array([[number]])
    shape, values = integer_shape(x.type.shape), x.type.value
    if not shape or not values or not all(isinstance(value, int | float) for value in values):
        return None
    rows, columns = (1 if axis is None else shape[axis] for axis in axes)
    if rows * columns != len(values):
        return None
    if axes[0] is not None and axes[1] is not None and axes[0] > axes[1]:
        return np.reshape(np.array(values), (columns, rows)).T
    return np.reshape(np.array(values), (rows, columns))


def _source(x: Value, axes: Axes, depth: int, dtypes: tuple[str, ...]) -> tuple[Value, Axes]:
    """The first tensor behind `x` that is not just moved about, or cast from one of `dtypes` to another."""
    if depth < 0:
        raise _declined(x)
    while operands_of(x):
        op, source = x.node.op, operands_of(x)[0]
        keeps_values = (
            x.op == "cast" and {x.dtype, source.dtype} <= set(dtypes) and is_float(x.dtype) >= is_float(source.dtype)
        )
        if keeps_values or x.op in ("broadcast", "identity", "noop"):
            axes = _aligned(source, x.shape, axes)
        elif isinstance(op, Transpose):
            places = {axis - x.rank: was - x.rank for axis, was in enumerate(op.order(x.rank))}
            axes = _moved(axes, places)
        elif isinstance(op, Reshaping) and list(_axes_above_1(x).values()) == list(_axes_above_1(source).values()):
            axes = _moved(axes, dict(zip(_axes_above_1(x), _axes_above_1(source), strict=True)))
        else:
            break
        x = source
    return x, axes


def _axes_above_1(x: Value) -> dict[int, Dim]:
    return {axis - x.rank: size for axis, size in enumerate(x.shape) if size != 1}


def _moved(axes: Axes, places: dict[int, int]) -> Axes:
    first, second = (None if axis is None else places.get(axis) for axis in axes)
    return first, second


def _aligned(operand: Value, shape: tuple[Dim, ...], axes: Axes) -> Axes:
    """The axes in an operand that is broadcast to `shape`."""
    sizes = _axes_above_1(operand)
    for axis in axes:
        if axis in sizes and _unless_empty(sizes[axis] - shape[axis], shape[axis]) != 0:
            raise _declined(operand)  # a symbol that may be 1 or not
    return _moved(axes, {axis: axis for axis in sizes})


def _declined(x: Value) -> Declined:
    return Declined(f"{x} does not follow from positions in a way that is known")
