"""All that follows for one node from its operator and the types of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ffcli.errors import Error, LeaveOut
from ffcli.ir.graph import Mesh, TaskAxis
from ffcli.ir.op import Op, WeightSpec
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import MAX_RANK, MAX_SIZE, OMITTED, Parallel, TensorType, spell_shape
from ffcli.ir.values import fold
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.window import Windowed
from ffcli.parallel.redistribution import redistributed
from ffcli.parallel.solver import solve


class Inference(NamedTuple):
    """All that follows for a node from its operator and its operands' types."""

    outputs: Sequence[TensorType]
    mapping: tuple[TaskAxis, ...] = ()
    #: The weights that were left out: each one's place among the operands, what it is, and its type.
    missing: Sequence[tuple[int, WeightSpec, TensorType]] = ()


def infer(op: Op, given: Sequence[TensorType | None], mesh: Mesh, sizes: Sizes) -> Inference:
    """Infer a node. `given` has None for an operand that is left out, and may stop short of the weights."""
    if not given and op.family == "source" and not op.foldable:  # an input, a weight or a constant
        sources = op.infer(sizes, ())
        _check_sizes(sources[0], sizes)
        return Inference(sources)
    padded = [*given, *[None] * (len(op.operands) - len(given))]
    operands = [tensor or OMITTED for tensor in padded]
    specs = _weight_specs(op, given) if op.weight_names() else {}
    missing = []
    for index, spec in specs.items():
        if index == len(padded):
            padded.append(None)
            operands.append(OMITTED)
        if padded[index] is None:
            missing.append((index, spec))
            operands[index] = TensorType(spec.shape, spec.dtype or operands[0].dtype or "float32")

    outputs = op.infer(sizes, operands)
    for index, spec in specs.items():
        _check_weight(spec, operands[index], sizes)
    for output in outputs:
        _check_sizes(output, sizes)
    if isinstance(op, Windowed):  # a window has at least one place to be in
        for size in (outputs[0].shape or ())[2:]:
            sizes.observe(size - 1)

    mapping: tuple[TaskAxis, ...] = ()
    if isinstance(op, ParallelOp):
        outputs = [
            _in_pieces(outputs[0]._replace(value=operands[0].value), redistributed(op, operands[0], mesh, sizes))
        ]
    elif any(tensor.parallel for tensor in operands):
        fixed = [index for index, tensor in enumerate(padded) if tensor is not None]
        mapping, ins, outs = solve(op, operands, outputs, fixed, mesh, sizes)
        operands = [tensor._replace(parallel=parallel) for tensor, parallel in zip(operands, ins, strict=True)]
        outputs = list(map(_in_pieces, fold(op, operands, outputs), outs))
    else:
        outputs = fold(op, operands, outputs)
    return Inference(outputs, mapping, [(index, spec, operands[index]) for index, spec in missing])


def _in_pieces(tensor: TensorType, parallel: Parallel | None) -> TensorType:
    """A tensor keeps its values while each piece has them all, since sizes and scales are read from them."""
    whole = parallel is None or parallel.pieces == parallel.copy
    return tensor._replace(parallel=parallel, value=tensor.value if whole else None)


def check_arity(op: Op, inputs: Sequence[str]) -> None:
    """Refuse a node with too few inputs or too many, or with one left out that is needed."""
    least = len(op.operands)
    if len(inputs) == least and "" not in inputs:
        return
    names = (*op.operands, *op.optional, *op.weight_names())
    if len(inputs) < least or (len(inputs) > len(names) + op.folded_inputs and not op.variadic):
        count = f"at least {least}" if op.variadic else f"{least} to {len(names)}" if len(names) > least else least
        what = f" ({', '.join(names)})" if names and not op.variadic else ""
        raise Error(f"expected {count} input{'s' * (count != 1)}{what}, found {len(inputs)}")
    if "" in inputs[: len(inputs) if op.variadic and least else least]:
        raise Error(f"its {op.operand_name(inputs.index(''))} cannot be left out")


def _weight_specs(op: Op, given: Sequence[TensorType | None]) -> dict[int, WeightSpec]:
    names, first = op.weight_names(), len(op.operands)
    shapes = [tensor and tensor.shape for tensor in given[:first]]
    if None not in shapes:
        return dict(enumerate(op.weights(*shapes), first))
    if len(given) < first + len(names) or None in given:
        raise Error("its weights cannot be derived, since its input's shape is unknown", hint="name them")
    return {}


def _check_weight(spec: WeightSpec, weight: TensorType, sizes: Sizes) -> None:
    for size in spec.shape:
        if isinstance(size, int) and size > MAX_SIZE:
            raise Error(f"the {spec.name} would have a size that is past 64 bits")
    if weight.shape is None or weight.shape == spec.shape:
        return
    cause = f"the {spec.name} has shape {spell_shape(weight.shape)}, but must be {spell_shape(spec.shape)}"
    hint = LeaveOut(f"leave the {spec.name} out to have its shape derived")
    if len(weight.shape) != len(spec.shape):
        raise Error(cause, hint=hint)
    for found, expected in zip(weight.shape, spec.shape, strict=True):
        sizes.equal(found, expected, cause, hint)


def _check_sizes(output: TensorType, sizes: Sizes) -> None:
    if output.shape is None:
        return
    if len(output.shape) > MAX_RANK:
        raise Error(f"a tensor of {len(output.shape):,} dimensions is past the limit of {MAX_RANK}")
    for size in output.shape:
        if not isinstance(size, int):
            sizes.observe(size)
        elif not 0 <= size <= MAX_SIZE:
            raise Error(f"the output would have a size that is {'negative' if size < 0 else 'past 64 bits'}")
