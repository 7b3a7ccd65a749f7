"""Operators that make tensors from attributes and sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ffcli.ir import ratio
from ffcli.ir.dim import Expr, ceil_divide, product
from ffcli.ir.dtype import is_float, numpy_dtype, to_dtype
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import TensorType
from ffcli.ir.values import MAX_ELEMENTS, is_symbolic
from ffcli.lazy import Array, np
from ffcli.ops.constant import Constant
from ffcli.ops.onnx.call import (
    Call,
    dtype_of,
    equivalent,
    known,
    runner,
    shape_rule,
)
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.source import Arange, Full

_LITERALS = {"int": "int64", "float": "float32", "string": "string"}

declare_operands("ConstantOfShape", "shape")
declare_operands("Range", "first_bound last_bound steps")
declare_operands("HannWindow HammingWindow BlackmanWindow", "size")
declare_operands("MelWeightMatrix", "count size rate lower_bound upper_bound")


@equivalent("Constant")
def _constant(n: Call) -> Op:
    ((name, value),) = n.attributes.items()
    if name in ("value", "sparse_value"):
        return Constant.parse(dict(value["tensor"].items()), "attribute")
    dtype = _LITERALS[name.removeprefix("value_").removesuffix("s")]
    items = value if isinstance(value, tuple) else (value,)
    numbers = [x["float"] if dtype == "float32" and not isinstance(x, int | float) else x for x in items]
    kept: Any = numbers if len(items) <= MAX_ELEMENTS else None
    return Constant(shape=(len(items),) * isinstance(value, tuple), dtype=dtype, value=kept)


def _filler(n: Call) -> tuple[int | float, str]:
    """The one number that a ConstantOfShape repeats, and its type."""
    if not n.get("value"):
        return 0.0, "float32"
    tensor = n["value"]["tensor"]
    (number,) = np.ravel(known(tensor.get("value"))).tolist()
    dtype = to_dtype(tensor.get("dtype", "float32"))
    return (float(number) if is_float(dtype) else number), dtype


@equivalent("ConstantOfShape")
def _full(n: Call) -> Op:
    value, dtype = _filler(n)
    return Full(shape=n.dims(0), value=value, dtype=dtype)


@shape_rule("ConstantOfShape")
def _full_shape(n: Call) -> TensorType:
    return TensorType(n.sizes_in(0), _filler(n)[1])


@shape_rule("Size")
def _size(n: Call) -> TensorType:
    return TensorType((), "int64", value=(product(n.shape()),))


@equivalent("Range")
def _arange(n: Call) -> Op | None:
    ends = [ratio.to_ratio(known(n.elements(index)[0])) for index in range(3)]
    start, end, step = (known(x if x and x.denominator == 1 else None).numerator for x in ends)
    return None if isinstance(step, Expr) else Arange(start=start, end=end, step=step, dtype=known(n.dtype()))


@shape_rule("Range")
def _range_shape(n: Call) -> TensorType:
    start, end, step = bounds = [n.elements(index)[0] for index in range(3)]
    count: Any = None
    if not is_symbolic(bounds):
        count = math.ceil((np.float64(end) - np.float64(start)) / step)
    elif start is not None and end is not None and step is not None:
        distance = ratio.add(end, ratio.negate(start))
        if is_float(n.dtype()):
            steps = distance and ratio.divide(distance, step)
            count = steps and known(ratio.to_ratio(steps)).ceil()
        elif n.sizes.at_most(0, step):
            count = ceil_divide(end - start, step)
    return n.like([n.sizes.fresh() if count is None else n.sizes.maximum(0, count)])


@shape_rule("RandomNormalLike RandomUniformLike Bernoulli EyeLike")
def _like(n: Call) -> TensorType:
    return TensorType(n.operand(0).shape, dtype_of(n["dtype"]) if n.get("dtype") else n.dtype())


@shape_rule("HannWindow HammingWindow BlackmanWindow")
def _window(n: Call) -> TensorType:
    return TensorType(n.sizes_in(0), dtype_of(n.get("output_datatype", 1)))


@runner("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
def _run_random(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    """The numbers come from the run's generator, so that two models can be given the same."""
    random = at.random() if at.random else np.random.default_rng(0)
    shape = arrays[0].shape if arrays else n["shape"]
    usual = "int32" if n.type == "Multinomial" else n.dtype() if arrays else "float32"
    if n.type == "Multinomial":  # by the Gumbel-max trick
        noise = random.gumbel(size=(shape[0], n.get("sample_size", 1), shape[1]))
        drawn = np.argmax(arrays[0][:, None] + noise, -1)
    elif n.type == "Bernoulli":
        drawn = random.random(shape) < arrays[0]
    elif "Normal" in n.type:
        drawn = n.get("mean", 0.0) + n.get("scale", 1.0) * random.standard_normal(shape)
    else:
        drawn = n.get("low", 0.0) + (n.get("high", 1.0) - n.get("low", 0.0)) * random.random(shape)
    return [np.asarray(drawn).astype(numpy_dtype(dtype_of(n["dtype"]) if n.get("dtype") else usual))]
