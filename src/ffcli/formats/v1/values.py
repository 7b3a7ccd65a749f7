"""How V1 spells numbers, words, axes and tensor types, in both directions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ffcli.errors import Error, unknown
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.dtype import to_dtype
from ffcli.ir.fields import to_real
from ffcli.ir.tensor import UNKNOWN, Parallel, TensorType
from ffcli.text import quote

T = TypeVar("T")
Json = dict[str, Any]

DATA_TYPES = {
    "bool": "BOOL",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "HALF",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}
_LARGEST_FLOAT32 = 3.4028234663852886e38


class NotInV1(Exception):
    """V1 has no way to say exactly this."""


def need(condition: object) -> None:
    """Give up on V1's own form of a node, unless a condition holds."""
    if not condition:
        raise NotInV1


def tagged(struct_name: str, **fields: Any) -> Json:
    """One of FlexFlow's structs, which names its type."""
    return {"__type": struct_name, **fields}


def variant(struct_name: str, kind: str, value: Any) -> Json:
    """One of FlexFlow's variants: which kind it is, and a value of that kind."""
    return tagged(struct_name, type=kind, value=value)


def member(value: Any, key: str, read: Callable[[Any], T]) -> T:
    """One field of an object. An error names the field."""
    if not isinstance(value, dict):
        raise Error(f"expected an object with {quote(key)}, found {quote(value, 60)}")
    if key not in value:
        raise Error(f"{quote(key)} is missing")
    try:
        return read(value[key])
    except Error as error:
        raise error.within(key) from None


def as_is(value: Any) -> Any:
    """The reader and writer of a value that V1 spells as we do."""
    return value


def integer(value: Any) -> int:
    """Read an integer, which may be written as `256.0` or `"256"`."""
    if type(value) is int:
        return value
    if isinstance(value, float | str) and isinstance(number := to_dim(value), int):
        return number
    raise Error(f"expected an integer, found {quote(value, 60)}")


def word(value: Any) -> str:
    """Read a string, without stray spaces."""
    if not isinstance(value, str):
        raise Error(f"expected a string, found {quote(value, 60)}")
    return value.strip()


def each(read: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    """The reader of a list. An error names the item."""

    def read_list(value: Any) -> list[T]:
        if not isinstance(value, list):
            raise Error(f"expected a list, found {quote(value, 60)}")
        items: list[T] = []
        try:
            for item in value:
                items.append(read(item))
        except Error as error:
            raise error.within(f"item {len(items)}") from None
        return items

    return read_list


def pair(first: Callable[[Any], Any], second: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, Any]]:
    """The reader of a list of two."""

    def read_pair(value: Any) -> tuple[Any, Any]:
        if not isinstance(value, list) or len(value) != 2:
            raise Error(f"expected a list of two, found {quote(value, 60)}")
        return first(value[0]), second(value[1])

    return read_pair


class Codec(NamedTuple):
    """One value in V1's spelling and in ours. `write` may raise `NotInV1`, and `read` an `Error`."""

    write: Callable[[Any], Any] = as_is
    read: Callable[[Any], Any] = as_is


def optional(codec: Codec) -> Codec:
    """The same codec for a value that may be null."""
    return Codec(lambda v: None if v is None else codec.write(v), lambda v: None if v is None else codec.read(v))


def words(spellings: Mapping[Any, str]) -> Codec:
    """An enumeration, from our values to V1's."""
    ours = {theirs.lower(): value for value, theirs in spellings.items()}

    def write(value: Any) -> str:
        need(value in spellings)
        return spellings[value]

    def read(value: Any) -> Any:
        if word(value).lower() not in ours:
            raise unknown("value", value, spellings.values())
        return ours[word(value).lower()]

    return Codec(write, read)


def _write_float(value: float) -> float:
    """Unrounded: FlexFlow rounds as it reads, and ffcli gets its own number back."""
    need(abs(value) <= _LARGEST_FLOAT32 and float(value) == value)
    return float(value)


def _read_float(value: Any) -> float:
    """0.10000000149011612 is how float32 holds the 0.1 that someone typed."""
    number = to_real(value)
    short = float(f"{number:.6g}")
    return (
        short if abs(short) <= _LARGEST_FLOAT32 and struct.unpack("f", struct.pack("f", short))[0] == number else number
    )


def write_axis(axis: int) -> Json:
    """An axis, as FlexFlow's `ff_dim_t`."""
    return tagged("ff_dim_t", value=axis)


def read_axis(value: Any) -> int:
    """The number in an `ff_dim_t`."""
    return member(value, "value", integer)


PLAIN = Codec()
FLOAT = Codec(_write_float, _read_float)
#: A type that FlexFlow lacks is written in capitals, on the tensors of nodes that are ffcli's own anyway.
DATA_TYPE = Codec(lambda dtype: DATA_TYPES.get(dtype, dtype.upper()), to_dtype)
CREATE_GRAD = words({True: "YES", False: "NO"})


def write_dims(shape: Any) -> Json | None:
    """A shape as `TensorDims`, or null if it is unknown."""
    return None if shape is None else tagged("TensorDims", ff_ordered=list(shape))


def read_dims(value: Any) -> tuple[int, ...]:
    """The sizes in a `TensorDims`."""
    return tuple(member(value, "ff_ordered", each(integer)))


def write_shape(tensor: TensorType) -> Json:
    """A tensor's shape and type, as a `TensorShape`."""
    return tagged("TensorShape", data_type=optional(DATA_TYPE).write(tensor.dtype), dims=write_dims(tensor.shape))


def write_parallel_shape(tensor: TensorType) -> Json:
    """The same with its degrees, as a `ParallelTensorShape`."""
    degrees = tensor.degrees
    replicas = tagged(
        "ReplicaParallelDimSet",
        discard_copy_degree=tagged("DiscardCopyDegree", value=degrees.copy),
        sum_degree=tagged("SumDegree", value=degrees.sum),
    )
    sizes = zip(tensor.shape or (), degrees.shard, strict=True)
    shards = [tagged("ShardParallelDim", degree=degree, size=size) for size, degree in sizes]
    dims = None if tensor.shape is None else tagged("ParallelTensorDims", replica_dims=replicas, shard_dims=shards)
    return write_shape(tensor) | tagged("ParallelTensorShape", dims=dims)


def read_shape(value: Any) -> TensorType:
    """A `TensorShape` or a `ParallelTensorShape`."""
    dtype = member(value, "data_type", lambda name: None if name is None else to_dtype(name))
    return member(value, "dims", _read_any_dims)._replace(dtype=dtype)


def _read_any_dims(dims: Any) -> TensorType:
    if dims is None:
        return UNKNOWN
    if not isinstance(dims, dict) or "shard_dims" not in dims:
        return TensorType(read_dims(dims), None)
    shards = member(dims, "shard_dims", each(lambda dim: [member(dim, key, integer) for key in ("size", "degree")]))
    parallel = Parallel(tuple(degree for _, degree in shards), *member(dims, "replica_dims", _read_replicas))
    return TensorType(tuple(size for size, _ in shards), None, parallel)


def _read_replicas(value: Any) -> tuple[int, int]:
    sums, copies = (member(value, f"{kind}_degree", read_axis) for kind in ("sum", "discard_copy"))
    return sums, copies
