"""Finding a mixture of experts in its grouped products, as transformers writes it, and the batch that it flattens.

Each token is repeated for its chosen experts, and these rows are sorted by expert. Two grouped products run each
expert on its own rows. The results are put back in order, and added up with the router's scores. That is too long
for one pattern, so each part has its own.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from ffcli.ir.tensor import Tensor, axis_index
from ffcli.ops.pointwise import Pointwise
from ffcli.ops.reshaping import Reshaping
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.matching import find
from ffcli.rewrite.pattern import parse_pattern
from ffcli.rewrite.rule import Declined, Replacement, Rule, cases
from ffcli.rewrite.rules.cleanup import RESHAPE
from ffcli.rewrite.rules.positions import operands_of, read_number, read_slice

_pattern = cache(parse_pattern)

_PRODUCT = ("grouped_matmul(rows, matrices, ends) + take(bias, ids, axis=0) | grouped_matmul(rows, matrices, ends)",)
#: Each row's token: its place before sorting, divided by the number of chosen experts.
_ROWS = ("take(tokens, (order - mod(order, number(k))) / number(k) | order / number(k) | order, axis=0)",)
#: Where each expert's rows end: the running total of a histogram that has a bin for each.
_ENDS = (
    "id = cast(cast(ids)) | cast(ids)",
    "bins = cast(clip(id * number(count) / number(last), min=0, max=last))",
    "inside = cast(logical_and(greater_equal(id, 0), less_equal(id, number(last))))",
    "counts = scatter(zeros, bins, inside, reduce='sum')",
    "cumsum(cast(cast(counts)) | cast(counts) | counts)",
)
_SCALED_COPIES = (
    "scattered = scatter(floor, indices, kept, reduce=None)",
    "squashed = sigmoid(cast(scattered) | scattered)",
    "shares = cast(squashed) | squashed",
    f"by_expert = transpose({RESHAPE}(shares) | shares)",
    f"scores = {RESHAPE}(by_expert)",
    "copies = broadcast(tokens)",
    "(copies * scores) @ matrices",
)
_ACTIVATED = (
    "held = clip(source, min=None, max=limit)",
    "plain = (silu | gelu | relu)(held | source)",
    "plain ** 2 | plain * plain | plain"
    " | held * sigmoid(held * number(alpha)) | source * sigmoid(source * number(alpha))",
)


def _read(lines: tuple[str, ...], x: Value) -> dict[str, Any]:
    """The names of the first match that ends in `x`."""
    for match in find(_pattern(lines), x.builder.draft, x.node):
        names = match.names.items()
        return {name: x.builder.value(it.name) if isinstance(it, Tensor) else it for name, it in names}
    raise Declined(f"{x} is not as a mixture of experts has it")


def _experts(b: Builder, results: Value, zeros: Value, places: Value, scores: Value, by_token: Value) -> Replacement:
    sorting = _read((f"{RESHAPE}(order)",), places)["order"].node
    down = _read(_PRODUCT, results)
    attrs, gate, up = _hidden(down["rows"])
    cut = read_slice(up) if gate else None
    first = _read(_PRODUCT, cut[0] if cut else up)
    rows, ends = _read(_ROWS, first["rows"]), _read(_ENDS, first["ends"])
    tokens, chosen, _ = by_token.shape
    count, features, _ = first["matrices"].shape

    if sorting.op.name != "sort" or vars(sorting.op).get("descending"):
        return None
    ids, order = (b.value(tensor.name) for tensor in sorting.outputs)
    agreements = [
        order.shape == (tokens * chosen,) and places.shape == (tokens * chosen, 1) and operands_of(places)[0] == order,
        (rows["order"], rows.get("k", 1), rows["tokens"].shape) == (order, chosen, (tokens, features)),
        (ends["ids"], ends["count"], ends["last"], ends["zeros"].shape) == (ids, count, count - 1, (count,)),
        read_number(zeros) == read_number(ends["zeros"]) == 0,
        down["ends"] == first["ends"] and scores.shape == (tokens, chosen, 1),
        down.get("ids") == first.get("ids") and down.get("ids", ids) == ids,
    ]
    if not all(agreements):
        return None

    halves = [read_slice(half) for half in (gate, up)] if gate else [None]
    if gate and not all(half and cut and half[0] == cut[0] for half in halves):
        return None
    weights = [*(_part(first["matrices"].swap(), half) for half in halves), down["matrices"].swap()]
    if "bias" in first:
        weights += [*(_part(first["bias"], half) for half in halves), down["bias"]]
    y = b.experts(
        rows["tokens"],
        b.value(sorting.inputs[0]).reshape(tokens, chosen),
        _uncast(scores).reshape(tokens, chosen),
        *weights,
        experts=count,
        hidden_features=up.shape[-1],
        gated=gate is not None,
        use_bias="bias" in first,
        **attrs,
    )
    return y.cast(b.node.outputs[0].dtype)


def _hidden(x: Value) -> tuple[dict[str, Any], Value | None, Value]:
    """What comes between the two products: the attributes, what goes into the gate if there is one, and the rest."""
    sides = operands_of(x) if x.op == "mul" else []
    for gated, other in zip(sides, reversed(sides), strict=True):
        try:
            attrs, gate = _activation(gated)
        except Declined:
            continue
        if other.op == "scalar_add":
            attrs["up_offset"], other = vars(other.node.op)["value"], operands_of(other)[0]
        if limit := attrs.get("limit"):
            other = _read((f"clip(up, min={-limit}, max={limit})",), other)["up"]
        if other != gated:
            return attrs, gate, other
    attrs, source = _activation(x)
    return attrs, None, source


def _activation(x: Value) -> tuple[dict[str, Any], Value]:
    found = _read(_ACTIVATED, x)
    name = found["plain"].op if "plain" in found else "silu"
    if name == "gelu" and vars(found["plain"].node.op)["approximate"] == "tanh":
        name = "gelu_tanh"
    if found.get("plain", x) != x:
        name += "2"
    return {"hidden_activation": name, "alpha": found.get("alpha", 1), "limit": found.get("limit")}, found["source"]


def _part(weight: Value, cut: tuple[Value, range] | None) -> Value:
    """The outputs of a fused weight that go into one half of an expert."""
    if cut is None:
        return weight
    part: Value = weight.builder.slice(weight, axes=[1], starts=[cut[1].start], ends=[cut[1].stop], steps=[cut[1].step])
    return part


def _uncast(x: Value) -> Value:
    return operands_of(x)[0] if x.op == "cast" and x.dtype == "float32" else x


def _dense_experts(b: Builder, hidden: Value, down: Value) -> Replacement:
    """Llama 4 runs every expert on every token, scaled by a score that is zero for all but the chosen.

    An expert with no biases gives zero for zero, so only the chosen ones need run.
    """
    attrs, gate, up = _hidden(hidden)
    halves = [read_slice(half) for half in (gate, up)] if gate else []
    if not (halves and halves[0] and halves[1] and halves[0][0] == halves[1][0]):
        return None
    found = _read(_SCALED_COPIES, halves[0][0])
    count, rows, features = found["copies"].shape
    indices, tokens = found["indices"], found["tokens"]
    *leading, chosen = indices.shape
    routing = vars(found["scattered"].node.op)
    agreements = [
        found["kept"].op == "topk" and found["kept"].node.outputs[1].name == indices.name,  # so none comes twice
        axis_index(vars(found["kept"].node.op).get("axis", 0), indices.rank) == indices.rank - 1,
        axis_index(routing["axis"], indices.rank) == indices.rank - 1 and read_number(found["floor"]) == -math.inf,
        found["scattered"].shape == (*leading, count) and tokens.shape[-2:] == (rows, features),
        all(size == 1 for size in tokens.shape[:-2]) and operands_of(found["by_expert"])[0].shape == (rows, count),
        vars(found["by_expert"].node.op)["perm"] in (None, (1, 0)),
        found["scores"].shape == (count, rows, 1) and found["matrices"].rank == down.rank == 3,
    ]
    if not all(agreements):
        return None

    scores = b.sigmoid(found["kept"].cast(found["squashed"].dtype)).cast(tokens.dtype)
    # Each choice has its own scaled copy of the token. With one choice, there is no need of an axis for them.
    apart = (*leading, chosen) if chosen != 1 else leading
    scaled = tokens.reshape(*leading, *[1] * (chosen != 1), features) * scores.reshape(*apart, 1)
    weights = [*(_part(found["matrices"].swap(), half) for half in halves), down.swap()]
    ones = b.full(shape=(*apart, 1), value=1, dtype=tokens.dtype)
    y: Value = b.experts(
        scaled, indices.reshape(*apart, 1), ones, *weights, experts=count, hidden_features=up.shape[-1], **attrs
    )
    return (y if chosen == 1 else y.reduce("sum", [-2], keepdims=False)).reshape(rows, features)


EXPERTS = cases(
    "recognize-experts",
    "Find a mixture of experts in its sort and its grouped products, or in Llama 4's batched ones.",
    {
        "match": [
            f"by_token = {RESHAPE}(scatter_nd(zeros, places, results, reduce=None))",
            "reduce_sum((cast(by_token) | by_token) * scores, axes=axes, keepdims=False)",
        ],
        "where": ["by_token.rank == 3", "from_front(axes, 3) == [1]"],
        "replace": _experts,
    },
    {
        "match": "reduce_sum(hidden @ down, axes=[0], keepdims=False)",
        "where": "hidden.rank == 3",
        "replace": _dense_experts,
    },
)

#: Operators that work on each row by itself, unless an attribute names the first axis. Pointwise ones do too.
_BY_ROW = ("linear", "experts", "softmax", "topk", "gather", "scatter", "reduce_sum", "reduce_max", "broadcast")


def _unflattened(b: Builder, x: Value, flat: Value) -> Replacement:
    """The same operator on `[batch, seq, ...]`, with the flattening after it."""
    op, output = b.node.op, b.value(b.node.outputs[0].name)
    if not (isinstance(op, Pointwise) or op.name in _BY_ROW) or flat.name not in b.node.inputs[: len(op.operands)]:
        return None
    leading, rows = x.shape[:2], flat.shape[0]
    if 1 in leading or rows != leading[0] * leading[1] or output.rank == 0 or output.shape[0] != rows:
        return None
    if flat.rank < max(output.rank, 2):
        return None
    attrs = dict(vars(op))
    if "axis" in attrs:
        attrs["axis"] = _from_the_end(attrs["axis"], flat.rank)
    if "axes" in attrs:
        attrs["axes"] = [_from_the_end(axis, flat.rank) for axis in attrs["axes"] or [0]]
    if "shape" in attrs:
        attrs["shape"] = (*leading, *output.shape[1:])

    operands = operands_of(output)
    for place, operand in enumerate(operands[: len(op.operands)]):
        if operand.rank < flat.rank or (operand.shape[0] == 1 and isinstance(op, Pointwise)):
            continue  # it is broadcast over the rows
        shape = (*leading, *operand.shape[1:])
        if operand.op == "full" and operand.shape[0] == rows:
            operands[place] = b.full(**vars(operand.node.op) | {"shape": shape})
        elif isinstance(operand.node.op, Reshaping) and operands_of(operand)[0].shape[:2] == leading:
            operands[place] = operands_of(operand)[0].reshape(*shape)
        else:
            return None
    results = b.apply(type(op).parse_attributes(attrs), operands)
    return [result.reshape(*tensor.shape) for result, tensor in zip(results, b.node.outputs, strict=True)]


def _from_the_end(axis: int, rank: int) -> int:
    if axis_index(axis, rank) == 0:
        raise Declined("it works across the rows")
    return axis_index(axis, rank) - rank


ROWS = Rule(
    "recognize-rows",
    "Move the flattening of [batch, seq] past each operator that works row by row, as those of a router do.",
    [f"flat = {RESHAPE}(x)", "_(flat, *_) | _(_, flat, *_)"],
    _unflattened,
    where="x.rank > 2",
)
