"""How each PyTorch function runs on shards, for `ShardingMode`.

A rule says how its operands must be sliced, calls the function on the local shards, and says how the result is
sliced. The products are Megatron-LM's: a weight that is sliced by output features is column-parallel, and one that
is sliced by input features is row-parallel.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ffcli.errors import Notice
from ffcli.run.pytorch.sharded.attention import attention
from ffcli.run.pytorch.sharded.mode import TENSOR, WHOLE, Rule, ShardingMode, Slicing, writes_first_operand
from ffcli.run.pytorch.sharded.vocabulary import sliced_cross_entropy

#: Gathering a tensor with fewer elements than this is not worth a warning.
_LARGE = 1 << 20


def find_rule(name: str, any_sharded: bool) -> Rule | None:
    """The rule for a function, or None where it can be called as it is."""
    if not any_sharded:
        return _SLICING_RULES.get(name)
    if name in _LOOKS_ONLY:
        return None
    return _RULES.get(name) or _RULES.get(name.strip("_")) or _gather


def _gather(mode: ShardingMode, func: Any, *args: Any, **kwargs: Any) -> Any:
    if any(mode.is_sharded(x) and x.numel() >= _LARGE for x in tree_leaves((args, kwargs))):
        cause = f"{func.__name__} does not run on shards, so its operands are gathered, which the plan does not price"
        warnings.warn(cause, Notice, 1)
    return NotImplemented


def _linear(mode: ShardingMode, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2:
        return NotImplemented
    last = input.ndim - 1
    tokens = mode.slicing(input).without(last)
    context = mode.by_sequence(input.shape).context if tokens.context is None else tokens.context
    sliced = mode.slicing(weight).tensor
    if sliced == 0:
        x = mode.shared_input(input, Slicing(context))
        y = func(x, *(mode.to_local(w, Slicing(tensor=0)) for w in (weight, bias)))
        return mode.from_local(y, Slicing(context, last), {last: len(weight)})
    if sliced == 1 or mode.slicing(input).tensor == last:
        term = func(mode.to_local(input, Slicing(context, last)), mode.to_local(weight, Slicing(tensor=1)))
        y = mode.from_partial_sums(term, context)
        return y if bias is None else _pointwise(mode, lambda y, bias: y + bias.to(y.dtype), y, bias)
    tokens = tokens._replace(context=context)
    weights = (mode.to_local(w, partial_gradient=tokens.tensor is not None) for w in (weight, bias))
    return mode.from_local(func(mode.to_local(input, tokens), *weights), tokens, dict(enumerate(input.shape[:-1])))


def _embedding(
    mode: ShardingMode, func: Any, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if options.get("max_norm") or options.get("scale_grad_by_freq") or options.get("sparse"):
        return NotImplemented
    result = mode.by_sequence((*input.shape, weight.shape[1]))
    ids, sliced = mode.to_local(input, Slicing(result.context)), mode.slicing(weight).tensor
    table = mode.to_local(weight, Slicing(tensor=sliced))
    if sliced != 0:
        have = Slicing(result.context, None if sliced is None else ids.ndim)
        return mode.resliced(mode.from_local(func(ids, table, padding_idx), have, {ids.ndim: weight.shape[1]}), result)
    # Each device looks up the ids in its own rows, and gives zeros for the others.
    torch._assert_async(((ids >= 0) & (ids < len(weight))).all(), "an index is out of the embedding's range")
    start = _shard_start(mode, len(weight))
    own = (ids >= start) & (ids < start + len(table))
    padding = None if padding_idx is None else padding_idx % len(weight) - start
    rows = func((ids - start) * own, table, padding if padding in range(len(table)) else None)
    return mode.from_partial_sums(rows * own.unsqueeze(-1), result.context)


def _convolution(
    mode: ShardingMode, func: Any, x: Tensor, weight: Tensor, bias: Any = None, *rest: Any, **named: Any
) -> Any:
    groups = rest[3] if len(rest) > 3 else named.get("groups", 1)
    sliced = mode.slicing(weight).tensor
    if groups != 1 or x.ndim != weight.ndim or sliced not in (0, 1):
        return NotImplemented
    shard = mode.to_local(weight, Slicing(tensor=sliced))
    if sliced == 0:
        y = func(mode.shared_input(x, WHOLE), shard, mode.to_local(bias, Slicing(tensor=0)), *rest, **named)
        return mode.from_local(y, Slicing(tensor=1), {1: len(weight)})
    y = mode.from_partial_sums(func(mode.to_local(x, Slicing(tensor=1)), shard, None, *rest, **named), None)
    if bias is None:
        return y
    return _pointwise(mode, torch.add, y, mode.to_local(bias).to(y.dtype).reshape(-1, *[1] * (y.ndim - 2)))


def _matmul(mode: ShardingMode, func: Any, a: Tensor, b: Tensor) -> Any:
    """Batch dimensions and the first operand's rows stay sliced."""
    if b.ndim == 2:
        return _linear(mode, torch.nn.functional.linear, a, b.t())
    if a.ndim != b.ndim or a.ndim < 2:
        return NotImplemented
    result = mode.slicing(a).without(a.ndim - 1)
    result = result.without(*(dim for dim in range(a.ndim - 2) if a.shape[dim] == 1))
    shared = result.without(a.ndim - 2, *(dim for dim, size in enumerate(b.shape) if size == 1))
    y = func(mode.to_local(a, result), mode.to_local(b, shared, partial_gradient=result.tensor is not None))
    return mode.from_local(y, result, {dim: a.shape[dim] for dim in result if dim is not None})


def _cross_entropy(mode: ShardingMode, func: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    unusual = options.get("weight") is not None or options.get("label_smoothing") or target.is_floating_point()
    if unusual or options.get("size_average") is not None or options.get("reduce") is not None:
        return NotImplemented
    if mode.slicing(input) != Slicing(tensor=1):
        return NotImplemented
    logits, target = mode.to_local(input, Slicing(tensor=1)), mode.to_local(target)
    counts = target != options.get("ignore_index", -100)
    torch._assert_async((~counts | ((target >= 0) & (target < input.shape[1]))).all(), "a target is out of range")
    start, group = _shard_start(mode, input.shape[1]), mode.submeshes[TENSOR].get_group()
    losses = sliced_cross_entropy(logits, target, start, group).where(counts, 0)
    reduction = options.get("reduction", "mean")
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)


def _shard_start(mode: ShardingMode, size: int) -> int:
    """Where this device's slice of a dimension starts, as DTensor cuts it over the tensor axis."""
    return math.ceil(size / mode.degree(TENSOR)) * mode.rank(TENSOR)


def _pointwise(mode: ShardingMode, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Operands broadcast against each other, and the largest sharded one says how all are sliced."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    in_place = writes_first_operand(func, kwargs)
    if "out" in kwargs or (in_place and not mode.is_sharded(args[0])):
        return NotImplemented
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    leader = args[0] if in_place else max(filter(mode.is_sharded, tensors), key=Tensor.numel, default=tensors[0])
    result = _aligned(mode.slicing(leader), leader.shape, shape)

    def shard(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return mode.to_local(x, _aligned(result, shape, x.shape), partial_gradient=result.tensor is not None)

    first, *others = map(shard, args)
    draws = "dropout" in func.__name__ and kwargs.get("p") != 0 and kwargs.get("training", True)
    with mode.own_random_numbers(result, leader.device) if draws else nullcontext():
        y = func(first.clone() if in_place else first, *others, **{key: shard(x) for key, x in kwargs.items()})
    y = mode.from_local(y, result, dict(enumerate(shape)))
    return mode.assign(args[0], y) if in_place else y


def _where(mode: ShardingMode, func: Any, *args: Any, **kwargs: Any) -> Any:
    return _pointwise(mode, func, *args, **kwargs) if len(args) + len(kwargs) == 3 else NotImplemented


def _aligned(slicing: Slicing, shape: Sequence[int], other: Sequence[int]) -> Slicing:
    """The slicing of the shape `other` that matches `slicing` of `shape` when they are broadcast."""
    dims = []
    for dim in slicing:
        same = -1 if dim is None else dim + len(other) - len(shape)
        dims.append(same if dim is not None and same >= 0 and other[same] == shape[dim] else None)
    return Slicing(*dims)


def _cast(mode: ShardingMode, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only the type and device of any other operand matter."""
    args, kwargs = tree_map_only(
        DTensor, lambda like: torch.empty(0, dtype=like.dtype, device=like.device), (args, kwargs)
    )
    return func(x, *args, **kwargs)


def _reshape(mode: ShardingMode, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A sliced dimension stays sliced if a dimension of the result starts where it does, and is cut at the same places.

    So features that are sliced become sliced heads, as long as the degree divides the heads.
    """
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda y: torch.empty(y.shape, device="meta"), (args, kwargs))
    reshaped = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *meta_args, **meta_kwargs)
    if reshaped.dtype != x.dtype or not x.numel():
        return NotImplemented
    have, shape = mode.slicing(x), reshaped.shape
    moved: dict[int | None, int] = {}
    for dim in {dim for dim in have if dim is not None}:
        degree = math.prod(mode.degree(axis) for axis, sliced in have._asdict().items() if sliced == dim)
        for new, size in enumerate(shape):
            same_cuts = size == x.shape[dim] or (size % degree == 0 and x.shape[dim] % degree == 0)
            if size > 1 and same_cuts and math.prod(shape[:new]) == math.prod(x.shape[:dim]):
                moved[dim] = new
    shard = mode.to_local(x, Slicing(*(dim if dim in moved else None for dim in have)))
    local_shape = list(shape)
    for old, new in moved.items():
        local_shape[new] = shape[new] * shard.shape[old] // x.shape[old]
    return mode.from_local(shard.reshape(local_shape), Slicing(*map(moved.get, have)), dict(enumerate(shape)))


def _by_dtensor(mode: ShardingMode, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For functions of one tensor that DTensor runs itself. Its result is plain if nothing of it is sliced."""
    if not mode.is_sharded(x) or any(isinstance(y, Tensor | list) for y in _flat((*args, *kwargs.values()))):
        return NotImplemented

    def settled(y: DTensor) -> Tensor:
        return mode.resliced(y, mode.slicing(y))

    return tree_map_only(DTensor, settled, func(x, *args, **kwargs))


def _flat(operands: Sequence[Any]) -> list[Any]:
    """The operands, with the parts of an index in place of it. Lists of sizes are left out."""
    flat: list[Any] = []
    for operand in operands:
        if isinstance(operand, tuple):
            flat.extend(operand)
        elif not isinstance(operand, list) or not all(isinstance(size, int) for size in operand):
            flat.append(operand)
    return flat


def _index(mode: ShardingMode, func: Any, x: Tensor, index: Any) -> Any:
    return NotImplemented if isinstance(index, list) else _by_dtensor(mode, func, x, index)


def _along(mode: ShardingMode, func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """For softmax, a reduction that keeps its dimensions, or a concatenation: only that dimension must be whole."""
    operands = list(x) if isinstance(x, list | tuple) else [x]
    dims = args[0] if args else kwargs.get("dim", 0 if func.__name__ == "cat" else None)
    reduces = func.__name__ in ("mean", "sum", "var", "amax", "logsumexp")
    if not isinstance(dims, int | list | tuple) or isinstance(dims, bool) or (reduces and not kwargs.get("keepdim")):
        return NotImplemented
    leader = next(filter(mode.is_sharded, operands), None)
    if leader is None or any(y.ndim != leader.ndim for y in operands) or dims in ((), []):
        return NotImplemented
    result = mode.slicing(leader).without(*(dim % leader.ndim for dim in ([dims] if isinstance(dims, int) else dims)))
    shards = [mode.to_local(y, result) for y in operands]
    y = func(shards[0] if isinstance(x, Tensor) else shards, *args, **kwargs)
    return mode.from_local(y, result, {dim: leader.shape[dim] for dim in result if dim is not None})


def _normalize(
    mode: ShardingMode, func: Any, x: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Any:
    result = mode.slicing(x).without(*range(x.ndim - len(normalized_shape), x.ndim))
    args, kwargs = tree_map_only(
        Tensor, lambda weight: mode.to_local(weight, partial_gradient=result.tensor is not None), (args, kwargs)
    )
    y = func(mode.to_local(x, result), normalized_shape, *args, **kwargs)
    return mode.from_local(y, result, dict(enumerate(x.shape)))


def _pool(mode: ShardingMode, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.ndim != 4 or kwargs.get("return_indices"):
        return NotImplemented
    result = mode.slicing(x).without(2, 3)
    return mode.from_local(func(mode.to_local(x, result), *args, **kwargs), result, dict(enumerate(x.shape[:2])))


_POINTWISE = """add radd iadd sub rsub isub mul rmul imul div truediv rtruediv rdiv idiv itruediv pow rpow ipow neg abs
    exp log log1p sqrt rsqrt square reciprocal sin cos erf tanh sigmoid relu relu6 leaky_relu elu gelu silu mish
    softplus hardswish hardsigmoid hardtanh clamp clamp_min clamp_max clip maximum minimum masked_fill dropout
    nan_to_num eq ne lt le gt ge isnan isinf isfinite"""

_NAMES: dict[Rule, str] = {
    _linear: "linear",
    _embedding: "embedding",
    _convolution: "conv1d conv2d conv3d",
    _matmul: "matmul bmm",
    attention: "scaled_dot_product_attention",
    _cross_entropy: "cross_entropy",
    _pointwise: _POINTWISE,
    _where: "where",
    _cast: "to type type_as float double half bfloat16 contiguous clone detach",
    _reshape: "view reshape flatten unflatten view_as reshape_as squeeze unsqueeze",
    _by_dtensor: "transpose t permute movedim expand split chunk unbind narrow",
    _index: "getitem",
    _along: "cat softmax log_softmax mean sum var amax logsumexp",
    _normalize: "layer_norm rms_norm",
    _pool: "max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
#: These slice the sequence even of operands that are whole.
_SLICING_RULES: dict[str, Rule] = {
    "linear": _linear,
    "embedding": _embedding,
    "scaled_dot_product_attention": attention,
}
#: Functions that read or set a tensor's properties, and leave its elements alone.
_LOOKS_ONLY = frozenset(
    """__get__ __set__ __len__ __hash__ __repr__ __format__ size dim ndimension numel nelement stride element_size
    is_contiguous is_floating_point is_complex get_device storage_offset untyped_storage data_ptr _is_view
    requires_grad_ register_hook retain_grad register_post_accumulate_grad_hook""".split()  # noqa: SIM905
)
