"""How a weight gets its first values."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from ffcli.errors import Error, unknown
from ffcli.ir.dim import Dim
from ffcli.ir.fields import ANY_CASE, DType, Finite, Integer, NonNegative, Record, Scalar, Width, checked
from ffcli.lazy import Array, np
from ffcli.text import quote


class Initializer(Record):
    """The base of all initializers; `type` is the name that files use."""

    type: str

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """Values for a weight of this shape."""
        raise NotImplementedError


class Zero(Initializer):
    """All zeros."""

    type: Literal["zero"] = "zero"

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.zeros(shape)


class Constant(Initializer):
    """One number in every element."""

    type: Literal["constant"] = "constant"
    value: Scalar
    #: The type that the value is given in, where that is not the weight's.
    dtype: DType | None = None

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.full(shape, self.value)


class Uniform(Initializer):
    """Uniform from `low` to `high`."""

    type: Literal["uniform"] = "uniform"
    low: Finite = 0.0
    high: Finite = 1.0
    seed: Integer = 0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        return self

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return random.uniform(self.low, self.high, shape)


class Normal(Initializer):
    """Normal, with this mean and standard deviation."""

    type: Literal["normal"] = "normal"
    mean: Finite = 0.0
    std: NonNegative = 1.0
    seed: Integer = 0

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return random.normal(self.mean, self.std, shape)


class TruncatedNormal(Initializer):
    """Normal, but only from `low` to `high`, as PyTorch's `trunc_normal_`."""

    type: Literal["truncated_normal"] = "truncated_normal"
    mean: Finite = 0.0
    std: NonNegative = 1.0
    low: Finite = -2.0
    high: Finite = 2.0
    seed: Integer = 0

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        from statistics import NormalDist

        if self.std == 0:
            return np.full(shape, self.mean)
        normal = NormalDist(self.mean, self.std)
        low, high = sorted((normal.cdf(self.low), normal.cdf(self.high)))
        quantiles = np.clip(random.uniform(low, high, shape), 1e-15, 1 - 1e-15)
        return np.clip(np.vectorize(normal.inv_cdf, otypes=[float])(quantiles), self.low, self.high)


class _Scaled(Initializer):
    """Zero mean, and a spread that follows from the weight's shape."""

    seed: Integer = 0

    def std(self, shape: tuple[int, ...]) -> float:
        return math.sqrt(2 / sum(fans(shape)))

    def bound(self, shape: tuple[int, ...]) -> float:
        """The limit of the uniform distribution with this spread."""
        return math.sqrt(3) * self.std(shape)

    def draw(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        if self.type.endswith("uniform"):
            return random.uniform(-self.bound(shape), self.bound(shape), shape)
        return random.normal(0, self.std(shape), shape)


class GlorotUniform(_Scaled):
    """PyTorch's `xavier_uniform_`."""

    type: Literal["glorot_uniform"] = "glorot_uniform"


class GlorotNormal(_Scaled):
    """PyTorch's `xavier_normal_`."""

    type: Literal["glorot_normal"] = "glorot_normal"


class _Kaiming(_Scaled):
    a: Finite = 0.0
    mode: Annotated[Literal["fan_in", "fan_out"], ANY_CASE] = "fan_in"
    nonlinearity: Annotated[Literal["leaky_relu", "relu"], ANY_CASE] = "leaky_relu"
    #: The fan, where the weight's own shape does not tell it, as for a bias.
    fan: Width | None = None

    def std(self, shape: tuple[int, ...]) -> float:
        slope = self.a if self.nonlinearity == "leaky_relu" else 0
        fan = self.fan if isinstance(self.fan, int) else fans(shape)[self.mode == "fan_out"]
        return math.sqrt(2 / (1 + slope * slope) / fan)


class KaimingUniform(_Kaiming):
    """PyTorch's `kaiming_uniform_`."""

    type: Literal["kaiming_uniform"] = "kaiming_uniform"


class KaimingNormal(_Kaiming):
    """PyTorch's `kaiming_normal_`."""

    type: Literal["kaiming_normal"] = "kaiming_normal"


_PLAIN = (Zero, Constant, Uniform, Normal, TruncatedNormal)
_SCALED = (GlorotUniform, GlorotNormal, KaimingUniform, KaimingNormal)
INITIALIZERS: dict[str, type[Initializer]] = {kind.model_fields["type"].default: kind for kind in _PLAIN + _SCALED}


def fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """Fan in and fan out of a weight laid out as PyTorch's are: outputs, inputs, then the window."""
    outputs, inputs, *window = shape if len(shape) > 1 else (math.prod(shape),) * 2
    return max(1, inputs * math.prod(window)), max(1, outputs * math.prod(window))


def layer_default() -> Initializer:
    """PyTorch's default for the weight of a linear or convolutional layer."""
    return KaimingUniform(a=math.sqrt(5))


def bias_default(fan_in: Dim) -> Initializer:
    """PyTorch's default for the bias of such a layer: uniform within 1/sqrt(fan in)."""
    if not isinstance(fan_in, int):
        return KaimingUniform(a=math.sqrt(5), fan=fan_in)
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    return Uniform(low=-bound, high=bound)


def to_initializer(value: Any) -> Initializer:
    """An initializer from its name alone, or from an object with a `type` and its parameters."""
    if isinstance(value, Initializer):
        return value
    fields = {"type": value} if isinstance(value, str) else value
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        raise Error(f'expected a name such as "zero", or an object with a "type", found {quote(value)}')
    name = fields["type"].strip().lower().replace("xavier", "glorot").replace("zeros", "zero")
    if name not in INITIALIZERS:
        raise unknown("initializer", fields["type"], INITIALIZERS)
    return INITIALIZERS[name].parse(fields | {"type": name}, "parameter")


InitializerField = Annotated[
    Initializer,
    PlainValidator(checked(to_initializer)),
    PlainSerializer(lambda initializer: initializer.model_dump(mode="json", exclude_none=True)),
    WithJsonSchema(
        {
            "anyOf": [
                {"enum": list(INITIALIZERS)},
                {
                    "type": "object",
                    "properties": {"type": {"enum": list(INITIALIZERS)}},
                    "required": ["type"],
                },
            ]
        }
    ),
]
