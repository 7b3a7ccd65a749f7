"""The ways in which an operator's attributes map to the fields of a V1 struct."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ffcli.errors import Error
from ffcli.formats.v1.initializers import read_initializer, write_initializer
from ffcli.formats.v1.values import (
    FLOAT,
    PLAIN,
    Codec,
    Json,
    each,
    integer,
    member,
    need,
    optional,
    pair,
    read_axis,
    read_shape,
    tagged,
    variant,
    word,
    words,
    write_axis,
    write_shape,
)
from ffcli.ir.tensor import TensorType, axis_index


class Site(NamedTuple):
    """An operator where it stands in a graph. V1 spells out what ffcli leaves to the operands, such as ranks."""

    op: Any
    operands: Sequence[TensorType]
    outputs: Sequence[TensorType]

    @property
    def rank(self) -> int:
        """The rank of the first operand."""
        return len(self.operands[0].dims)

    def axis(self, axis: int) -> int:
        """An axis of the first operand, counted from the front as V1 wants."""
        need(self.rank)
        return axis_index(axis, self.rank)


class Field(NamedTuple):
    """Some of our attributes, with the functions that make V1's keys from them and them from V1's keys."""

    attrs: tuple[str, ...]
    write: Callable[[Site], Json]
    read: Callable[[Json], Json] = lambda value: {}


def same(attr: str, codec: Codec = PLAIN, *, key: str = "") -> Field:
    """One attribute as one key, by default of the same name."""
    return computed(attr, key or attr, lambda site: codec.write(getattr(site.op, attr)), codec.read)


def computed(attr: str, key: str, write: Callable[[Site], Any], read: Callable[[Any], Any] = PLAIN.read) -> Field:
    """One attribute as one key, whose value may depend on the node's operands."""
    return Field((attr,), lambda site: {key: write(site)}, lambda value: {attr: member(value, key, read)})


def derived(key: str, write: Callable[[Site], Any]) -> Field:
    """A key that only repeats what the graph says."""
    return Field((), lambda site: {key: write(site)})


def only_if(test: Callable[[Site], object], *attrs: str) -> Field:
    """A condition for the struct to apply. Where it holds, `attrs` need no key."""

    def write(site: Site) -> Json:
        need(test(site))
        return {}

    return Field(attrs, write)


def axis(key: str) -> Field:
    """The attribute `axis`, under V1's key for it."""
    return computed("axis", key, lambda site: write_axis(site.axis(site.op.axis)), read_axis)


def axes(of: Callable[[Site], Sequence[int]]) -> Field:
    """The attribute `axes`, which V1 lists in order and from the front."""
    return computed("axes", "axes", lambda site: list(map(write_axis, sorted(of(site)))), each(read_axis))


def _read_one_axis(value: Any) -> int:
    listed = each(read_axis)(value)
    if len(listed) != 1:
        raise Error(f"expected one axis, found {len(listed)}")
    return listed[0]


def _write_window(site: Site) -> Json:
    need(site.rank == 4)
    fields: Json = {}
    for side, sweep in zip("hw", site.op.sweeps(site.operands[0].dims), strict=True):
        need(sweep.dilation == 1 and sweep.before == sweep.after)
        fields |= {f"kernel_{side}": sweep.kernel, f"stride_{side}": sweep.stride, f"padding_{side}": sweep.before}
    return fields


def _read_window(value: Json) -> Json:
    return {attr: [member(value, f"{attr}_{s}", integer) for s in "hw"] for attr in ("kernel", "stride", "padding")}


def _read_source(value: Json) -> Json:
    tensor = member(value, "tensor_shape", read_shape)
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def _read_weight(value: Json) -> Json:
    dtype = _read_source(value)["dtype"]
    return {"initializer": member(value, "initializer", lambda fields: read_initializer(fields, dtype))}


def _write_flat(site: Site) -> Json:
    start, end = site.axis(site.op.start_axis), site.axis(site.op.end_axis)
    return {"start_dim": write_axis(start), "end_dim": write_axis(end + 1)}


def _read_flat(value: Json) -> Json:
    start, end = member(value, "start_dim", read_axis), member(value, "end_dim", read_axis)
    return {"start_axis": start, "end_axis": end if end == start else end - 1}  # V1's end is exclusive


def inverse_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes the given one."""
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _write_permutation(site: Site) -> list[list[Json]]:
    """Each pair is an axis of the input and the axis of the result that it moves to: NumPy's order, inverted."""
    return [list(map(write_axis, move)) for move in enumerate(inverse_permutation(site.op.order(site.rank)))]


def _read_permutation(value: Any) -> tuple[int, ...]:
    moves = sorted(each(pair(read_axis, read_axis))(value))
    sources, targets = [source for source, _ in moves], [target for _, target in moves]
    if not sources == sorted(targets) == list(range(len(moves))):
        raise Error(f"expected each axis from 0 to {len(moves) - 1} once on either side of the pairs")
    return inverse_permutation(targets)


def _write_regularizer(ours: Any) -> Json:
    value = tagged(f"{ours.type.upper()}RegularizerAttrs", **{"lambda": FLOAT.write(ours.strength)})
    return variant("RegularizerAttrs", ours.type, value)


def _read_regularizer(value: Any) -> Json:
    strength = member(value, "value", lambda fields: member(fields, "lambda", FLOAT.read))
    return {"type": member(value, "type", word), "strength": strength}


def _read_relu(value: Any) -> str | None:
    if not isinstance(value, bool):
        raise Error("expected true or false")
    return "relu" if value else None


ACTIVATION = same("activation", optional(words({name: name.upper() for name in ("relu", "sigmoid", "tanh", "gelu")})))
FUSED_RELU = computed("activation", "relu", lambda site: site.op.activation == "relu", _read_relu)
REGULARIZER = same("regularizer", optional(Codec(_write_regularizer, _read_regularizer)))
WINDOW = Field(("kernel", "stride", "padding", "padding_end", "same_padding", "dilation"), _write_window, _read_window)
SOURCE = Field(("shape", "dtype"), lambda site: {"tensor_shape": write_shape(site.outputs[0])}, _read_source)
INITIALIZER = Field(("initializer",), lambda site: {"initializer": write_initializer(site.op)}, _read_weight)
FLAT = Field(("start_axis", "end_axis"), _write_flat, _read_flat)
PERMUTATION = computed("perm", "permutation", _write_permutation, _read_permutation)
ONE_AXIS = computed("axis", "axes", lambda site: [write_axis(site.axis(site.op.axis))], _read_one_axis)
