"""Rules that cancel, merge and move parallel operators. None reaches across the end of a stored run."""

from __future__ import annotations

from collections.abc import Iterator

from ffcli.ir.op import OPERATORS
from ffcli.ir.tensor import Role
from ffcli.ops.parallel import ParallelOp
from ffcli.parallel.redistribution import chain
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule
from ffcli.rewrite.rules.parallelizing import moved, node_splits, run_divided

#: How far back along a run of parallel operators a rule looks.
MAX_RUN = 64

_PARALLEL = f"({' | '.join(name for name, kind in OPERATORS.items() if kind.family == 'parallel')})"


def _source(x: Value) -> Value:
    return x.builder.value(x.node.inputs[0])


def _earlier(y: Value) -> Iterator[Value]:
    """The tensors of the run that ends in `y`, from the nearest back to the start or to the end of a stored run."""
    stored, x = y.builder.draft.is_stored, y
    for _ in range(MAX_RUN):
        if not isinstance(x.node.op, ParallelOp) or stored(x.name) != stored(y.name):
            return
        yield (x := _source(x))


def _cancelled(b: Builder, y: Value) -> Replacement:
    return next((x for x in _earlier(y) if x.type.parallel == y.type.parallel), None)


def _merged(b: Builder, y: Value) -> Replacement:
    for length, x in enumerate(_earlier(y), 1):
        steps = chain(x.type.degrees, y.type.degrees, b.draft.mesh)
        lengthens_storage = steps and steps[0].raises and b.draft.is_stored(x.name) > b.draft.is_stored(y.name)
        if 0 < len(steps) < length and not lengthens_storage:
            for step in steps:
                (x,) = b.apply(step, [x])
            return x
        if x.uses > 1:
            break
    return None


def _moved_down(b: Builder, operands: tuple[Value | None, ...]) -> Replacement:
    stored = b.draft.is_stored
    gathered = [x for x in operands if x and x.op in ("combine", "reduction") and not stored(_source(x).name)]
    if not gathered or any(x.uses > 1 for x in gathered):
        return None
    op = gathered[0].node.op
    assert isinstance(op, ParallelOp)
    ready = {x.name: _source(x) for x in gathered if _is_like(x, op)}
    if not all(x.name in ready or stored(x.name) or x.op == "constant" for x in operands if x):
        return None
    for split in node_splits(b, b.node):
        roles = [(x, role) for x, role in zip(operands, split.inputs, strict=True) if x and x.name in ready]
        if all(role == _role(x) for x, role in roles) and (split.size is None) == (op.name == "reduction"):
            axes = op.mesh_axes or ()
            outputs = run_divided(b, b.node, split, op.degree, axes, ready)
            return [
                moved(y, role, op.degree, axes, raises=False) for y, role in zip(outputs, split.outputs, strict=True)
            ]
    return None


def _is_like(x: Value, op: ParallelOp) -> bool:
    return vars(x.node.op) | {"axis": None} == vars(op) | {"axis": None} and x.op == op.name


def _role(x: Value) -> Role:
    assert isinstance(x.node.op, ParallelOp)
    return x.node.op.role(x.rank)


def _moved_up(b: Builder, h: Value, y: Value, degree: int, axes: tuple[str, ...] | None) -> Replacement:
    split = next((split for split in node_splits(b, h.node) if split.outputs == (_role(y),)), None)
    return split and run_divided(b, h.node, split, degree, axes or ())


RULES = [
    Rule(
        "cancel-parallel", "Drop a run of parallel operators that ends as it began.", f"y = {_PARALLEL}(_)", _cancelled
    ),
    Rule("merge-parallel", "Replace a run of parallel operators by a shorter one.", f"y = {_PARALLEL}(_)", _merged),
    Rule(
        "move-parallel-down",
        "Move a combine or a reduction after the operator that reads it.",
        "_(*operands)",
        _moved_down,
        assumes=True,
    ),
    Rule(
        "move-parallel-up",
        "Move a repartition before the operator that makes its input.",
        ["h = _(_, *_)", "y = repartition(h, degree=degree, mesh_axes=axes)"],
        _moved_up,
        where="h.uses == 1",
        assumes=True,
    ),
]
