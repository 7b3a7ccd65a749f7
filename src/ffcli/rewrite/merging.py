"""Common subexpression elimination: one node for all that apply the same operator to the same operands."""

from __future__ import annotations

from collections.abc import Container, Sequence

from ffcli.ir.dim import Dim, Expr, substitute
from ffcli.ir.graph import Node
from ffcli.ir.tensor import Tensor
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input, Weight
from ffcli.rewrite.draft import Draft

_COMMUTATIVE = frozenset({"add", "mul", "equal", "logical_and", "logical_or"})
#: What stands in the name of each foreign operator that draws random numbers, or may hold one that does.
_IMPURE = ("Random", "Bernoulli", "Multinomial", "Dropout", "Sampling", "If", "Loop", "Scan", "SequenceMap")


def merge_duplicates(draft: Draft, spared: Container[str] = ()) -> bool:
    """Keep the first of each set of equal nodes, and those that make a `spared` tensor. Says whether any went.

    One pass is enough, since a node's operands have been merged by the time that it is reached.
    """
    firsts: dict[tuple[object, ...], Node] = {}
    merged = False
    for name in [node.name for node in draft.in_order()]:
        if (node := draft.nodes.get(name)) is None or not _is_pure(node):
            continue
        operands = sorted(node.operands) if node.op.name in _COMMUTATIVE else node.operands
        # By their text, attributes tell 0.0 from -0.0 and 1 from True, and one NaN is like another.
        first = firsts.setdefault((node.op.name, repr(vars(node.op)), *operands, node.stage), node)
        pairs = list(zip(node.outputs, first.outputs, strict=True))
        if first is node or any(old.name in draft.outputs or old.name in spared for old, _ in pairs):
            continue
        if first.name in draft.nodes and (found := _equated(draft, pairs)) is not None:
            draft.found.update(found)
            for old, new in pairs:
                draft.redirect(old.name, new.name)
            merged |= bool(draft.collect([node.name]))
    return merged


def _equated(draft: Draft, pairs: Sequence[tuple[Tensor, Tensor]]) -> dict[str, Dim] | None:
    """What the second node's fresh symbols are in the first's terms, or None if their types differ in more."""
    found: dict[str, Dim] = {}
    for old, new in pairs:
        if old.type[1:3] != new.type[1:3] or len(old.type.shape or ()) != len(new.type.shape or ()):
            return None
        for size, earlier in zip(old.type.shape or (), new.type.shape or (), strict=True):
            if size == earlier:
                continue
            if not isinstance(size, Expr) or size.text not in size.symbols - draft.given_symbols or old.declared:
                return None
            found[size.text] = substitute(earlier, draft.found)
    return found


def _is_pure(node: Node) -> bool:
    """Whether two such nodes give the same. Parallel operators are left, since they say how a weight is stored."""
    op = node.op
    if isinstance(op, Constant):
        return op.value is not None
    if isinstance(op, Input | Weight) or op.family == "parallel" or op.name == "dropout" or vars(op).get("dropout"):
        return False
    if op.family != "foreign":
        return True
    known = op.name == "onnx" and vars(op)["domain"] in ("", "ai.onnx.ml", "com.microsoft")
    return known and not any(word in op.title for word in _IMPURE)
