"""Applying the rules: an equivalent of ours first, then a rule of our own, then ONNX's inference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import ValidationError

from ffcli.errors import Error, invalid
from ffcli.ir.dim import Dim, Expr, product
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op
from ffcli.ir.tensor import OMITTED, UNKNOWN, Shape, TensorType
from ffcli.ir.values import fold
from ffcli.ops.onnx import standard
from ffcli.ops.onnx.call import Call, Unknown, equivalent, factor_rule, known, mac_rule, packing_rule, shape_rule

T = TypeVar("T")


def has_rule(domain: str, name: str, opset: int) -> bool:
    """Whether anything here, or in the onnx package, infers an operator's shapes."""
    kind = f"{domain}.{name}" if domain else name
    if kind in shape_rule.by_kind or kind in equivalent.by_kind:
        return True
    schema = standard.schema_of(domain, name, opset)
    return schema is not None and (schema.has_type_and_shape_inference_function or schema.has_function)


def equivalent_of(n: Call) -> Op | None:
    """The operator of ours that means the same as this one, and takes the same inputs."""
    rule = equivalent.by_kind.get(n.kind)
    op = rule and _apply(rule, n)
    if op is None or n.outputs != tuple(range(op.output_count)):
        return None
    needed = len(op.operands) + len(op.weight_names())
    fits = op.variadic or needed <= len(n.operands) <= needed + len(op.optional) + op.folded_inputs
    return op if fits and id(OMITTED) not in map(id, n.operands[:needed]) else None


def infer(n: Call) -> Sequence[TensorType]:
    """The types of the node's outputs."""
    if op := equivalent_of(n):
        operands = op.operands_among(n.operands)
        shapes = [tensor.shape for tensor in operands[: len(op.operands)]]
        if op.weight_names() and None not in shapes:
            op.weights(*shapes)  # a shape rule counts on the checks that come with deriving its weights
        return fold(op, operands, op.infer(n.sizes, operands))
    rule = shape_rule.by_kind.get(n.kind)
    result = rule and _apply(rule, n)
    outputs = standard.infer(n) if result is None else [result] if isinstance(result, TensorType) else result
    if not all(map(_has_sizes, outputs)):
        raise _malformed(n)  # an attribute or an operand of another type has found its way into a shape
    if max(n.outputs) >= len(outputs) > 0:
        raise Error(f"{n.kind} has {len(outputs)} outputs, but the node has {max(n.outputs) + 1}")
    return [outputs[place] if outputs else UNKNOWN for place in n.outputs]


def factors(n: Call) -> Factors | None:
    """How the node may be split, or None if it can only be copied."""
    rule = factor_rule.by_kind.get(n.kind)
    if rule is None and (op := equivalent_of(n)) and not op.folded_inputs:
        return op.factors(*n.operands)
    if (found := rule and _apply(rule, n)) is None:
        return None
    before, after = found.spec.split("->")
    terms = after.split(",")
    if max(n.outputs) >= len(terms):
        return None
    return replace(found, spec=f"{before}->{','.join(terms[place] for place in n.outputs)}")


def macs(n: Call, y: Shape | None) -> Dim | None:
    """The multiply-accumulates, or None where they are not known."""
    if rule := mac_rule.by_kind.get(n.kind):
        return _apply(lambda n: rule(n, known(y)), n)
    if (op := equivalent_of(n)) and op.family in ("matrix", "attention"):
        shapes = [y, *(tensor.shape for tensor in op.operands_among(n.operands) if tensor is not OMITTED)]
        return None if None in shapes else op.macs(*shapes)
    if any(standard.is_graph(value) for value in n.attributes.values()):
        return n.inner_macs
    return 0 if op or (has_rule(n.domain, n.type, n.opset) and not standard.may_multiply(n)) else None


def packed_count(kind: str, attributes: Mapping[str, Any], stored: Shape, dtype: str) -> Dim | None:
    """How many numbers an operator's weight holds, where several are packed into each element."""
    rule = packing_rule.by_kind.get(kind)
    try:
        count = rule(attributes, stored, dtype) if rule else None
    except (ArithmeticError, LookupError, TypeError, ValueError, Error):
        return None  # inference will say what is wrong with the node
    return count if isinstance(count, int) and 0 < count != product(stored) else None


def _apply(rule: Callable[[Call], T], n: Call) -> T | None:
    """A rule's answer, or None if it needs what is not known. Rules take well-formed nodes for granted."""
    try:
        return rule(n)
    except Unknown:
        return None
    except ValidationError as error:
        raise invalid(error, "attribute", ()) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, StopIteration) as error:
        raise _malformed(n) from error


def _has_sizes(tensor: TensorType) -> bool:
    held = tensor.contents
    shapes = [tensor.shape, *([held.shape, *(item.shape for item in held.items or ())] if held else [])]
    return all(type(size) in (int, Expr, type(None)) for shape in shapes for size in shape or ())


def _malformed(n: Call) -> Error:
    return Error(f"its operands' ranks or its attributes are not those that {n.kind} takes")
