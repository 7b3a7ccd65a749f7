"""Running an ONNX operator on arrays, with the meaning that its own opset gives it.

No one library does that. onnxruntime is not in the base install, and lacks some types and operators. The onnx
package's reference gives old opsets the newest meaning, and ignores some attributes. So a node goes to the
first of these that takes it:

1. this module, for subgraphs and random numbers;
2. the operator of ours that means the same, now that every size and setting is known;
3. onnxruntime, if it is installed;
4. `ffcli.ops.onnx.kernels`, for the operators that the reference gets wrong;
5. the reference.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.errors import CannotRun, Error
from ffcli.ir.dtype import numpy_dtype
from ffcli.ir.piece import Piece, Region
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, UNKNOWN, TensorType
from ffcli.ir.values import is_small, to_array, to_value
from ffcli.lazy import Array, np
from ffcli.ops.onnx import onnxruntime, rules
from ffcli.ops.onnx.call import Call, Rules, dtype_of
from ffcli.ops.onnx.standard import inner_call
from ffcli.text import quote

#: A Loop that has not ended by then is taken never to.
MAX_ITERATIONS = 100_000

#: The operators whose outputs' sizes depend on the values that they select from.
_SELECTING = ("NonZero", "Compress", "Unique", "NonMaxSuppression", "StringSplit", "StringNormalizer")
#: What exporters compute sizes and constants with. Import folds these, and should not wait for onnxruntime.
_PLAIN = frozenset(
    "Cast CastLike Constant ConstantOfShape DequantizeLinear Expand GatherND Identity Max Min Mod NonZero Range "  # noqa: SIM905
    "ScatterND Size Sum Tile Xor".split()
)

_own: Rules[Callable[[Call, Piece, Sequence[Array]], Sequence[Array]]] = Rules()


def settled(n: Call, outputs: Sequence[TensorType]) -> Sequence[TensorType]:
    """The types of a node whose operands are all constants, so that no size need be left to depend on data."""
    if n.kind not in _SELECTING:
        return outputs
    try:
        arrays = run(n, [None if tensor is OMITTED else to_array(tensor) for tensor in n.operands])
    except CannotRun:
        return outputs
    found = [TensorType(array.shape, tensor.dtype) for array, tensor in zip(arrays, outputs, strict=True)]
    return [t._replace(value=to_value(a, t.dtype)) if is_small(t) else t for t, a in zip(found, arrays, strict=True)]


def run(n: Call, arrays: Sequence[Array], at: Piece | None = None) -> tuple[Array, ...]:
    """The node's outputs. Operands and results are in their own types, and a sequence is a list."""
    n = replace(n, operands=list(map(_type_of, arrays)), sizes=Sizes())
    at = at or Piece((), ())
    arrays = _for_a_piece(n, at, arrays)
    try:
        if n.kind in _own.by_kind:
            results = _own.by_kind[n.kind](n, at, arrays)
        else:
            results = _by_equivalent(n, arrays) or _by_library(n, arrays)
        return tuple(results[place] for place in n.outputs)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise CannotRun(f"{n.kind} cannot be computed: {error}") from None


def _type_of(array: Array) -> TensorType:
    if array is None:
        return OMITTED
    if not isinstance(array, np.ndarray):
        return UNKNOWN
    tensor = TensorType(array.shape, "string" if array.dtype.kind in "OUS" else array.dtype.name)
    return tensor._replace(value=to_value(array, tensor.dtype)) if is_small(tensor) else tensor


def _for_a_piece(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
    """A Resize is given the sizes of its whole output, but a task makes only a piece of that."""
    by_sizes = n.kind == "Resize" and n.has(3) and np.size(arrays[3])
    if not by_sizes or not at.outputs or at.output.size == at.output.logical:
        return arrays
    return [*arrays[:3], np.take(at.output.size, n.get("axes", range(len(at.output.size))))]


def _by_equivalent(n: Call, arrays: Sequence[Array]) -> Sequence[Array] | None:
    if n.type == "Constant" or not all(x is None or (isinstance(x, np.ndarray) and x.size) for x in arrays):
        return None
    if (op := rules.equivalent_of(n)) is None:
        return None
    from ffcli.ops.onnx.kernels import by_operator

    return by_operator(op, op.operands_among(arrays))


def _suits_onnxruntime(n: Call) -> bool:
    """It pads a dilated pool as if there were no dilation, against the specification and ONNX's own tests."""
    pads_to_fit = n.type.endswith("Pool") and n.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")
    return n.kind not in _PLAIN and not (pads_to_fit and max(n.get("dilations") or [1]) > 1)


def _by_library(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    from ffcli.ops.onnx.kernels import by_reference, kernel

    refusal = None
    if _suits_onnxruntime(n) and onnxruntime.is_installed():
        try:
            return onnxruntime.run(n, arrays)
        except CannotRun as error:
            refusal = error
    try:
        return kernel.by_kind.get(n.kind, by_reference)(n, arrays)
    except CannotRun as error:
        if not onnxruntime.is_installed():
            error.hint = "onnxruntime may run it: pip install 'ffcli[onnxruntime]'"
            raise
        if refusal is not None:
            raise refusal from None
    return onnxruntime.run(n, arrays)


def _subgraph(n: Call, attribute: str, at: Piece, arrays: Sequence[Array]) -> Callable[..., list[Array]]:
    """One of a node's subgraphs, as a function from its inputs to its outputs."""
    graph: Mapping[str, Any] = n[attribute]["graph"]
    outer = dict(zip(n.captures, arrays[len(arrays) - len(n.captures) :], strict=True))

    def call(*arguments: Array) -> list[Array]:
        known = {"": None, **outer, **dict(zip(graph["inputs"], arguments, strict=True))}
        for node in graph["nodes"]:
            operands = [known[name] for name in (*node["inputs"], *node.get("captures", ()))]
            try:
                results = run(inner_call(node, (), n), operands, Piece((), (), at.random))
            except Error as error:
                raise error.within(f"{attribute}: node {quote(node['name'])}") from None
            known.update(zip(filter(None, node["outputs"]), results, strict=True))
        return [known[name] for name in graph["outputs"]]

    return call


def _uncaptured(n: Call, arrays: Sequence[Array]) -> list[Array]:
    return list(arrays[: len(arrays) - len(n.captures)])


@_own("If")
def _branch(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
    return _subgraph(n, "then_branch" if arrays[0].item() else "else_branch", at, arrays)()


@_own("Loop")
def _loop(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
    body = _subgraph(n, "body", at, arrays)
    limit, condition, *carried = [*_uncaptured(n, arrays), None, None][: max(2, len(arrays) - len(n.captures))]
    going = np.array(True) if condition is None else condition
    scanned = []
    for count in itertools.count() if limit is None else range(limit.item()):
        if not going.item():
            break
        if count == MAX_ITERATIONS:
            raise CannotRun(f"the loop has not ended after {MAX_ITERATIONS:,} iterations")
        going, *results = body(np.array(count, np.int64), going, *carried)
        carried, rest = results[: len(carried)], results[len(carried) :]
        scanned.append(rest)
    if scanned:
        return [*carried, *map(np.stack, zip(*scanned, strict=True))]
    # With no iteration to show them, the shapes of what is stacked come from inference.
    types = rules.infer(replace(n, outputs=tuple(range(len(n["body"]["graph"]["outputs"]) - 1))))[len(carried) :]
    shapes = [[size if isinstance(size, int) else 0 for size in tensor.shape or (0,)] for tensor in types]
    return [*carried, *(np.zeros(s, numpy_dtype(t.dtype or "float32")) for s, t in zip(shapes, types, strict=True))]


@_own("Scan")
def _scan(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
    body, operands = _subgraph(n, "body", at, arrays), _uncaptured(n, arrays)
    if n.opset >= 9:
        return _scan_sample(n, body, operands)
    if operands[0] is not None and (operands[0] != operands[-1].shape[1]).any():
        raise CannotRun("a Scan of opset 8 cannot be run on sequences of several lengths")
    samples = [_scan_sample(n, body, [np.asarray(x) for x in sample]) for sample in zip(*operands[1:], strict=True)]
    return list(map(np.stack, zip(*samples, strict=True)))


def _scan_sample(n: Call, body: Callable[..., list[Array]], operands: Sequence[Array]) -> list[Array]:
    count = len(operands) - n["num_scan_inputs"]
    carried, sequences = list(operands[:count]), []
    axes, backwards = n.get("scan_input_axes"), n.get("scan_input_directions") or n.get("directions")
    for index, x in enumerate(operands[count:]):
        x = np.moveaxis(x, axes[index] if axes else 0, 0)
        sequences.append(x[::-1] if backwards and backwards[index] else x)
    steps = []
    for items in zip(*sequences, strict=True):
        results = body(*carried, *map(np.asarray, items))
        carried = results[:count]
        steps.append(results[count:])
    axes, backwards = n.get("scan_output_axes"), n.get("scan_output_directions")
    for index, items in enumerate(zip(*steps, strict=True)):
        carried.append(np.stack(items[::-1] if backwards and backwards[index] else items, axes[index] if axes else 0))
    return carried


@_own("SequenceMap")
def _sequence_map(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
    body, operands = _subgraph(n, "body", at, arrays), _uncaptured(n, arrays)
    rows = [body(*(x[i] if isinstance(x, list) else x for x in operands)) for i in range(len(operands[0]))]
    return [[row[place] for row in rows] for place in range(len(n["body"]["graph"]["outputs"]))]


@_own("Dropout")
def _dropout(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
    x, (ratio, training) = arrays[0], [*arrays[1:], None, None][:2]
    rate = 0.0 if training is None or not training.item() else 0.5 if ratio is None else float(ratio.item())
    region = at.output if at.outputs and at.output.size == x.shape else Region.whole(x.shape, "")
    mask = at.kept(rate, region)
    return [at.dropout(x, rate, region).astype(x.dtype), mask if n.opset >= 10 else mask.astype(x.dtype)]


@_own("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
def _random(n: Call, at: Piece, arrays: Sequence[Array]) -> Sequence[Array]:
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
