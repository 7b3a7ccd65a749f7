"""V1's initializers."""

from __future__ import annotations

from typing import Any

from ffcli.errors import Error, unknown
from ffcli.formats.v1.values import FLOAT, PLAIN, Codec, Json, as_is, member, need, tagged, variant, word, words
from ffcli.ir.initializer import Constant, Initializer, KaimingUniform, Uniform, to_initializer
from ffcli.ir.tensor import integer_shape
from ffcli.ops.source import Weight
from ffcli.text import quote

_SEED = {"seed": ("seed", PLAIN)}
_NORMAL = _SEED | {"mean": ("mean", FLOAT), "std": ("stddev", FLOAT)}
_KAIMING = _SEED | {
    "a": ("a", FLOAT),
    "mode": ("mode", words({"fan_in": "FAN_IN", "fan_out": "FAN_OUT"})),
    "nonlinearity": ("nonlinearity", words({"leaky_relu": "LEAKY_RELU", "relu": "RELU"})),
}

#: By type, which is spelt the same on both sides: V1's struct, and its key for each of our parameters.
_FORMS: dict[str, tuple[str, dict[str, tuple[str, Codec]]]] = {
    "zero": ("ZeroInitializerAttrs", {}),
    "uniform": ("UniformInitializerAttrs", _SEED | {"low": ("min_val", FLOAT), "high": ("max_val", FLOAT)}),
    "normal": ("NormInitializerAttrs", _NORMAL),
    "truncated_normal": (
        "TruncatedNormalInitializerAttrs",
        _NORMAL | {"low": ("min_cutoff", FLOAT), "high": ("max_cutoff", FLOAT)},
    ),
    "glorot_uniform": ("GlorotUniformAttrs", _SEED),
    "glorot_normal": ("GlorotNormalAttrs", _SEED),
    "kaiming_normal": ("KaimingNormalAttrs", _KAIMING),
}

_VALUE_TYPE = words(
    {"bool": "bool", "int32": "int32_t", "int64": "int64_t", "float16": "half", "float32": "float", "float64": "double"}
)


def without_kaiming_uniform(weight: Weight) -> Initializer:
    """The weight's initializer. Kaiming uniform, which V1 lacks, becomes a uniform with the same bounds."""
    initializer, shape = weight.initializer, integer_shape(weight.shape)
    if not isinstance(initializer, KaimingUniform) or shape is None:
        return initializer
    return Uniform(low=-initializer.bound(shape), high=initializer.bound(shape), seed=initializer.seed)


def write_initializer(weight: Weight) -> Json:
    """A weight's `InitializerAttrs`. Raises `NotInV1` for one that FlexFlow lacks."""
    initializer = without_kaiming_uniform(weight)
    if isinstance(initializer, Constant):
        value = tagged("ConstantInitializerAttrs", value=_write_value(initializer, weight.dtype))
        return variant("InitializerAttrs", "constant", value)
    need(initializer.type in _FORMS)
    struct_name, keys = _FORMS[initializer.type]
    parameters = {name: value for name, value in vars(initializer).items() if name != "type" and value is not None}
    need(parameters.keys() == keys.keys())
    fields = {key: codec.write(parameters[name]) for name, (key, codec) in keys.items()}
    return variant("InitializerAttrs", initializer.type, tagged(struct_name, **fields))


def read_initializer(value: Any, dtype: str | None) -> Initializer:
    """The initializer of a weight of the given type."""
    kind, fields = member(value, "type", word).lower(), member(value, "value", as_is)
    if kind == "constant":
        return member(fields, "value", lambda number: _read_value(number, dtype))
    if kind not in _FORMS:
        raise unknown("initializer", kind, [*_FORMS, "constant"])
    parameters = {name: member(fields, key, codec.read) for name, (key, codec) in _FORMS[kind][1].items()}
    return to_initializer({"type": kind, **parameters})


def _write_value(constant: Constant, weight_dtype: str) -> Json:
    dtype = constant.dtype or weight_dtype
    kind = _VALUE_TYPE.write(dtype)
    number = FLOAT.write(constant.value)
    number = bool(number) if dtype == "bool" else int(number) if dtype.startswith("int") else number
    need(number == constant.value)
    return variant("DataTypeValue", kind, number)


def _read_value(value: Any, weight_dtype: str | None) -> Initializer:
    dtype, number = member(value, "type", _VALUE_TYPE.read), member(value, "value", as_is)
    if number is None:
        raise Error(f"expected a number, found {quote(number)}")
    number = FLOAT.read(number) if dtype == "float32" else number
    return to_initializer({"type": "constant", "value": number, "dtype": None if dtype == weight_dtype else dtype})
