"""Attention, and rotary position embeddings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self, TypeVar

from pydantic import model_validator

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors
from ffcli.ir.fields import Count, Finite, Natural, Positive, Probability
from ffcli.ir.initializer import GlorotUniform, Zero
from ffcli.ir.op import Op, WeightSpec, need_rank, same_dtype
from ffcli.ir.shards import LocalShards, Region
from ffcli.ir.sizes import Sizes, broadcast
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, F, np, torch
from ffcli.ops.norm import softmax

T = TypeVar("T")

#: The NumPy reference holds the scores of so many queries at a time.
QUERIES_AT_ONCE = 256


def _fractional(*dtypes: str) -> str:
    """The one type of some operands. Rounding the result to integers would not be linear, nor of any use."""
    if not is_float(dtype := same_dtype(*dtypes)):
        raise Error(f"it needs floating-point numbers, but is given {dtype}", hint='cast them to "float32"')
    return dtype


class Attending(Op):
    """An operator that weighs values by a softmax over scores, one for each query and key."""

    family = "attention"
    operands = ("query", "key", "value")

    def scores(self, *shapes: Shape) -> tuple[Dim, Dim]:
        """How many scores there are, and the multiply-accumulates spent on each to make it and to use it."""
        raise NotImplementedError

    def _positions(self, sizes: Sizes, query: Shape, key: Shape, value: Shape, rank: int) -> None:
        for shape, what in zip((query, key, value), self.operands, strict=True):
            need_rank(shape, rank, f"the {what}")
        sizes.equal(key[-2], value[-2], f"there are {key[-2]} keys but {value[-2]} values")


class Attention(Attending):
    """Scaled dot-product attention on `[..., heads, positions, features]`; key heads may be fewer.

    With `use_sinks`, the sinks are the fourth input and the mask is the fifth.
    """

    name = "attention"
    aliases = ("scaled_dot_product_attention", "sdpa")
    #: True where a query may look, or a number to add to the score.
    optional = ("mask",)

    #: Query i sees only the keys up to i.
    causal: bool = False
    #: By default, 1/sqrt(features).
    scale: Finite | None = None
    dropout: Probability = 0.0
    #: Query i sees no key before i - window + 1.
    window: Count | None = None
    #: Scaled scores become `softcap * tanh(score / softcap)`, before any mask.
    softcap: Positive | None = None
    #: Each head has a learned score for one more key, whose value is zero.
    use_sinks: bool = False

    def weight_names(self) -> tuple[str, ...]:
        return ("sinks",) if self.use_sinks else ()

    def weights(self, query: Shape, key: Shape, value: Shape) -> list[WeightSpec]:
        need_rank(query, 3, "the query")
        return [WeightSpec("sinks", (query[-3],), Zero())] if self.use_sinks else []

    def operand_name(self, index: int) -> str:
        names = (*self.operands, *self.weight_names(), *self.optional)
        return names[index] if index < len(names) else f"input {index}"

    def sinks_and_mask(self, rest: Sequence[T]) -> tuple[T | None, T | None]:
        """Which is which among the operands that follow the value."""
        given: list[T | None] = [*rest, None, None]
        return (given[0], given[1]) if self.use_sinks else (None, given[0])

    def infer_shape(self, sizes: Sizes, query: Shape, key: Shape, value: Shape, *rest: Shape) -> Shape:
        mask = self.sinks_and_mask(rest)[1] or ()
        self._positions(sizes, query, key, value, 3)
        sizes.equal(query[-1], key[-1], f"the query has {query[-1]} features but the key has {key[-1]}")
        sizes.equal(key[-3], value[-3], f"the key has {key[-3]} heads but the value has {value[-3]}")
        sizes.divide(query[-3], key[-3], f"{key[-3]} key heads do not divide {query[-3]} query heads")
        rows = (*sizes.broadcast(query[:-3], key[:-3], value[:-3]), *query[-3:-1])
        scores = (*rows, key[-2])
        widened = sizes.broadcast(scores, mask)
        if len(widened) > len(scores) or any(a == 1 != b for a, b in zip(scores, widened, strict=True)):
            raise Error("the mask is larger than the scores, which are [..., heads, queries, keys]")
        return (*rows, value[-1])

    def infer_dtype(self, query: str, key: str, value: str, *rest: str) -> str:
        mask = self.sinks_and_mask(rest)[1]
        return _fractional(query, key, value, *(rest[:-1] if mask == "bool" else rest))

    def factors(self, query: TensorType, key: TensorType, value: TensorType, *rest: TensorType) -> Factors:
        terms = ["... (k r) s _", "... k _ _", "... k _ v"]
        if self.use_sinks:
            terms.append("(k r)")
        if (mask := self.sinks_and_mask(rest)[1]) is not None:
            rank = len(mask.shape or ())
            terms.append("... (k r) s _" if rank > 3 else " ".join(["(k r)", "s", "_"][3 - rank :]))
        return Factors(f"{', '.join(terms)} -> ... (k r) s v", linear=[[2]], sizes={"k": key.dims[-3]})

    def scores(self, *shapes: Shape) -> tuple[Dim, Dim]:
        query, key, value = shapes[:3]
        batch = broadcast(query[:-3], key[:-3], value[:-3])
        return product((*batch, *query[-3:-1], key[-2])), query[-1] + value[-1]

    def macs(self, y: Shape, *shapes: Shape) -> Dim:
        return product(self.scores(*shapes))

    def numpy(self, at: LocalShards, query: Array, key: Array, value: Array, *rest: Array) -> Array:
        sinks, mask = self.sinks_and_mask(rest)
        queries, first = query.shape[-2], at.output.start[-2]
        # A dropout mask is drawn for all the scores at once.
        step = max(queries, 1) if self.dropout and at.random else QUERIES_AT_ONCE
        blocks = []
        for start in range(0, max(queries, 1), step):
            rows = (..., slice(start, start + step), slice(None))
            part = mask if mask is None or mask.ndim < 2 or mask.shape[-2] == 1 else mask[rows]
            weights = self._weights(np, first + start, query[rows], key, sinks, part)
            weights = at.dropout(
                np.broadcast_to(weights, (*at.output.size[:-2], *weights.shape[-2:])),
                self.dropout,
                _scored(at.output, key.shape[-2]),
            )
            blocks.append(weights @ _repeated(np, value, query.shape[-3]))
        return np.concat(blocks, axis=-2)

    def pytorch(self, at: LocalShards, query: Array, key: Array, value: Array, *rest: Array) -> Array:
        sinks, mask = self.sinks_and_mask(rest)
        rate = self.dropout if at.random else 0.0
        if self.softcap or self.use_sinks:  # PyTorch's kernel has neither
            weights = self._weights(torch, at.output.start[-2], query, key, sinks, mask)
            return F.dropout(weights, rate).to(value.dtype) @ _repeated(torch, value, query.shape[-3])
        plain = mask is None and self.window is None and at.output.start[-2] == 0
        bias = None if plain else self._bias(torch, at.output.start[-2], query, key, mask).to(query.dtype)
        query, key, value = (x.expand(*at.output.size[:-3], *x.shape[-3:]) for x in (query, key, value))
        return F.scaled_dot_product_attention(
            query, key, value, bias, rate, is_causal=self.causal and plain, scale=self.scale, enable_gqa=True
        )

    def _weights(self, library: Any, first: int, query: Array, key: Array, sinks: Array, mask: Array) -> Array:
        """The softmax of the scores, for queries that start at position `first`. One that sees no key has zeros."""
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = query @ _repeated(library, key, query.shape[-3]).swapaxes(-1, -2) * scale
        if self.softcap:
            scores = library.tanh(scores / self.softcap) * self.softcap
        scores = scores + self._bias(library, first, query, key, mask)
        if sinks is not None:
            column = library.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
            scores = library.concat([scores, column], axis=-1)
        sees_nothing = library.isneginf(scores).all(-1)[..., None]
        scores = library.where(sees_nothing, 0, scores)
        weights = softmax(scores) if library is np else scores.softmax(-1)
        return library.where(sees_nothing, 0, weights)[..., : key.shape[-2]]

    def _bias(self, library: Any, first: int, query: Array, key: Array, mask: Array) -> Array:
        """What is added to the scores. Positions count in the whole sequence."""
        distance = library.arange(first, first + query.shape[-2])[:, None] - library.arange(key.shape[-2])
        seen = (distance >= (0 if self.causal else -math.inf)) & (distance < (self.window or math.inf))
        if mask is not None and mask.dtype == library.bool:
            seen, mask = seen & mask, None
        return library.where(seen, 0.0 if mask is None else mask, -math.inf)


def _repeated(library: Any, x: Array, heads: int) -> Array:
    """Keys or values, with each head once for every query head in its group."""
    if x.shape[-3] in (heads, 1):
        return x
    return (np.repeat if library is np else torch.repeat_interleave)(x, heads // x.shape[-3], -3)


def _scored(output: Region, keys: int) -> Region:
    """Where the scores for a region of `[..., heads, queries, features]` lie among all the scores."""
    return Region((*output.logical[:-1], keys), (*output.start[:-1], 0), (*output.size[:-1], keys), output.dtype)


class MultiHeadAttention(Attending):
    """Attention on `[..., positions, features]` with its four projections, in FlexFlow's packing.

    Column h of `weight` holds head h's query, key, value and output projections, each flattened
    from `[inputs, outputs]`. Column h of `input_bias` holds the biases of the first three.
    """

    name = "multi_head_attention"
    aliases = ("mha",)

    embed_dim: Count
    num_heads: Count
    #: Features of a key, and of a value, in each head. By default, embed_dim // num_heads.
    kdim: Count | None = None
    vdim: Count | None = None
    dropout: Probability = 0.0
    use_bias: bool = True
    #: Carried for FlexFlow, which has no weights for it. It changes no result here.
    add_bias_kv: bool = False
    #: Add a key and a value that are all zeros.
    add_zero_attn: bool = False

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if None in (self.kdim, self.vdim) and self.embed_dim % self.num_heads:
            raise ValueError(f"{self.num_heads} heads do not divide embed_dim {self.embed_dim}; give kdim and vdim")
        return self

    @property
    def head_sizes(self) -> tuple[int, int, int]:
        """The features of a query, a key and a value in one head."""
        default = self.embed_dim // self.num_heads
        return self.kdim or default, self.kdim or default, self.vdim or default

    def projections(self, *inputs: Shape) -> list[tuple[Any, int]]:
        """The inputs and outputs of one head's four projections."""
        pairs: list[tuple[Any, int]] = [(x[-1], size) for x, size in zip(inputs, self.head_sizes, strict=False)]
        return [*pairs, (self.head_sizes[2], self.embed_dim)]

    def weight_names(self) -> tuple[str, ...]:
        return ("weight", "input_bias", "output_bias")[: 1 + 2 * self.use_bias]

    def weights(self, *inputs: Shape) -> list[WeightSpec]:
        for shape, what in zip(inputs, self.operands, strict=True):
            need_rank(shape, 2, f"the {what}")
        return [
            WeightSpec("weight", (sum(map(product, self.projections(*inputs))), self.num_heads), GlorotUniform()),
            WeightSpec("input_bias", (sum(self.head_sizes), self.num_heads), Zero()),
            WeightSpec("output_bias", (self.embed_dim,), Zero()),
        ][: 1 + 2 * self.use_bias]

    def infer_shape(self, sizes: Sizes, query: Shape, key: Shape, value: Shape, *weights: Shape) -> Shape:
        self._positions(sizes, query, key, value, 2)
        return (*sizes.broadcast(query[:-2], key[:-2], value[:-2]), query[-2], self.embed_dim)

    def infer_dtype(self, *dtypes: str) -> str:
        return _fractional(*dtypes)

    def factors(self, *operands: TensorType) -> Factors:
        return Factors("... s _, ... _ _, ... _ _, _ h, _ h, _ -> ... s _", bias=[5])

    def scores(self, *shapes: Shape) -> tuple[Dim, Dim]:
        query, key, value = shapes[:3]
        batch = product(broadcast(query[:-2], key[:-2], value[:-2]))
        return batch * shapes[3][1] * query[-2] * (key[-2] + self.add_zero_attn), sum(self.head_sizes[1:])

    def macs(self, y: Shape, *shapes: Shape) -> Dim:
        rows = (product(shape[:-1]) for shape in (*shapes[:3], y))
        projecting = sum(n * product(matrix) for n, matrix in zip(rows, self.projections(*shapes), strict=True))
        return shapes[3][1] * projecting + product(self.scores(*shapes))

    def numpy(self, at: LocalShards, *operands: Array) -> Array:
        def with_heads(output: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
            return (*output[:-2], weight[1], *output[-2:])

        y, w = at.output, at.operands[3]
        heads = Region(
            with_heads(y.logical, w.logical), with_heads(y.start, w.start), with_heads(y.size, w.size), y.dtype
        )

        def attend(q: Array, k: Array, v: Array) -> Array:
            scored = _scored(heads, k.shape[-2])
            weights = np.broadcast_to(softmax(q @ k.mT / math.sqrt(q.shape[-1])), scored.size)
            return at.dropout(weights, self.dropout, scored) @ v

        return self._attend(np, attend, *operands)

    def pytorch(self, at: LocalShards, *operands: Array) -> Array:
        attend = partial(F.scaled_dot_product_attention, dropout_p=self.dropout if at.random else 0.0)
        return self._attend(torch, attend, *operands)

    def _attend(self, library: Any, attend: Any, *operands: Array) -> Array:
        inputs, weight, biases = operands[:3], operands[3].T, operands[4:]
        shapes = self.projections(*(x.shape for x in inputs))
        *ins, out = (
            part.reshape(len(weight), *shape)
            for part, shape in zip(_cut(weight, list(map(math.prod, shapes))), shapes, strict=True)
        )
        shifts = _cut(biases[0].T[:, None], list(self.head_sizes)) if biases else [None] * 3
        q, k, v = (_by_head(x, w, shift) for x, w, shift in zip(inputs, ins, shifts, strict=True))
        if self.add_zero_attn:
            k, v = (library.concat([x, library.zeros_like(x[..., :1, :])], axis=-2) for x in (k, v))
        heads, out = attend(q, k, v).swapaxes(-3, -2), out.reshape(-1, self.embed_dim)
        y = heads.reshape(*heads.shape[:-2], len(out)) @ out
        return y + biases[1] if biases else y


def _by_head(x: Array, weight: Array, shift: Array) -> Array:
    """`[..., heads, positions, outputs]`, by one product with a weight that is `[heads, inputs, outputs]`."""
    heads, inputs, outputs = weight.shape
    y = x @ weight.swapaxes(0, 1).reshape(inputs, heads * outputs)
    y = y.reshape(*x.shape[:-1], heads, outputs).swapaxes(-3, -2)
    return y if shift is None else y + shift


def _cut(x: Array, sizes: list[int]) -> list[Array]:
    return [x[..., end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


class RotaryEmbedding(Op):
    """Rotates features i and i + n/2 of `[..., positions, n]` by the position times `theta ** (-2i/n)`."""

    name = "rotary_embedding"
    aliases = ("rope",)
    family = "elementwise"
    saves = "nothing"

    theta: Positive = 10000.0
    #: The n/2 angles per position, in place of those from `theta`.
    frequencies: tuple[Finite, ...] | None = None
    #: What the result is multiplied by.
    magnitude: Finite = 1.0
    #: The pairs are features 2i and 2i + 1.
    interleaved: bool = False
    #: LongRoPE: the frequencies for a sequence of more than `short_positions`.
    long_frequencies: tuple[Finite, ...] | None = None
    short_positions: Natural = 0

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        need_rank(x, 2)
        pairs = sizes.divide(x[-1], 2, f"the input has an odd number of features, {x[-1]}")
        for listed in (self.frequencies, self.long_frequencies):
            if listed is not None:
                sizes.equal(pairs, len(listed), f"there are {len(listed)} frequencies for {pairs} pairs of features")
        return x

    def infer_dtype(self, x: str) -> str:
        return _fractional(x)

    def factors(self, x: TensorType) -> Factors:
        return Factors("... s _ -> ... s _", linear=[[0]])

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return self._rotate(np, x, *self._waves(np, at))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return self._rotate(torch, x, *(wave.to(x) for wave in self._waves(torch, at)))

    def _waves(self, library: Any, at: LocalShards) -> tuple[Array, Array]:
        half, double = at.output.size[-1] // 2, library.float64
        if self.long_frequencies and at.output.logical[-2] > self.short_positions:
            frequencies = library.asarray(self.long_frequencies, dtype=double)
        elif self.frequencies:
            frequencies = library.asarray(self.frequencies, dtype=double)
        else:
            frequencies = self.theta ** -(library.arange(half, dtype=double) / max(half, 1))
        angles = library.outer(library.arange(*at.output.span(-2), dtype=double), frequencies)
        return self.magnitude * library.cos(angles), self.magnitude * library.sin(angles)

    def _rotate(self, library: Any, x: Array, cos: Array, sin: Array) -> Array:
        if self.interleaved:
            a, b = x[..., 0::2], x[..., 1::2]
            return library.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
        a, b = _cut(x, [x.shape[-1] // 2] * 2)
        return library.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)


class ApplyRotary(Op):
    """`input * cos + turned * sin`, where `turned` has (-b, a) for each pair (a, b) of features i and i + n/2.

    It is a rotary embedding whose tables are given, as they are where the positions are an input.
    """

    name = "apply_rotary"
    family = "elementwise"
    operands = ("input", "cos", "sin")

    #: The pairs are features 2i and 2i + 1.
    interleaved: bool = False

    def infer_shape(self, sizes: Sizes, x: Shape, cos: Shape, sin: Shape) -> Shape:
        need_rank(x, 1)
        sizes.divide(x[-1], 2, f"the input has an odd number of features, {x[-1]}")
        for table in (cos, sin):
            need_rank(table, 1, "a table")
            sizes.equal(x[-1], table[-1], f"the input has {x[-1]} features but a table has {table[-1]}")
        return (*sizes.broadcast(x[:-1], cos[:-1], sin[:-1]), x[-1])

    def infer_dtype(self, *dtypes: str) -> str:
        return _fractional(*dtypes)

    def factors(self, *operands: TensorType) -> Factors:
        return Factors("... _, ... _, ... _ -> ... _", linear=[[0], [1, 2]])

    def numpy(self, at: LocalShards, x: Array, cos: Array, sin: Array) -> Array:
        return x * cos + self._turned(np, x) * sin

    def pytorch(self, at: LocalShards, x: Array, cos: Array, sin: Array) -> Array:
        return x * cos + self._turned(torch, x) * sin

    def _turned(self, library: Any, x: Array) -> Array:
        if self.interleaved:
            return library.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
        a, b = _cut(x, [x.shape[-1] // 2] * 2)
        return library.concat([-b, a], axis=-1)
