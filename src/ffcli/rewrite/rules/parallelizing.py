"""Rules that divide a node's work among devices. They are read from its factors, so every operator has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ffcli.errors import Error, unknown
from ffcli.ir.graph import MAX_DEVICES, Mesh, Node
from ffcli.ir.op import OPERATORS, Op
from ffcli.ir.tensor import OMITTED, Role
from ffcli.ops.parallel import parallel_op
from ffcli.parallel.splits import Split, splits_of
from ffcli.rewrite.draft import given_operands
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Declined, Replacement, Rule
from ffcli.text import listing, quote

#: What is done to the first operand and to the outputs, and what that divides.
FORMS = {
    ("partition", "combine"): "Slice the input, and join the outputs: data parallelism",
    ("replicate", "combine"): "Copy the input, slice the weights, and join the outputs: column parallelism",
    ("partition", "reduce"): "Slice the input along what is summed over, and add up the outputs: row parallelism",
    ("replicate", "reduce"): "Copy the input, slice the weights, and add up the outputs: by heads or by vocabulary",
}

#: The operators that have factors.
DIVISIBLE = [name for name, kind in OPERATORS.items() if kind.factors is not Op.factors]


class Division(NamedTuple):
    """How a parallelizing rule divides. What is None is the first choice that fits; with no mesh, the degree is 2."""

    degree: int | None = None
    mesh_axis: str | None = None
    #: The axis to slice, in the first operand that is sliced.
    axis: int | None = None

    def shares(self, mesh: Mesh) -> Sequence[tuple[int, tuple[str, ...]]]:
        """The degrees to try, each with its mesh axes."""
        if self.degree is not None and not 2 <= self.degree <= MAX_DEVICES:
            raise Error(f"the degree must be from 2 to {MAX_DEVICES:,}, but is {self.degree}")
        if self.mesh_axis is not None and self.mesh_axis not in dict(mesh):
            raise unknown("mesh axis", self.mesh_axis, dict(mesh), hint=None if mesh else "the graph has no mesh")
        if not mesh:
            return [(self.degree or 2, ())]
        named = [(size, (name,)) for name, size in mesh if self.mesh_axis in (None, name)]
        if found := [(size, axes) for size, axes in named if size > 1 and self.degree in (None, size)]:
            return found
        sizes = listing(f"{quote(axes[0])} has {size}" for size, axes in named)
        raise Error(
            f"a degree of {self.degree or '2 or more'} needs a mesh axis of that size, but {sizes}",
            hint="leave --degree out to take the size of --mesh-axis",
        )


FIRST_FIT = Division()


def parallelizing(head: str, tail: str, operator: str | None, division: Division) -> Rule:
    """One of the four forms, for one operator or for all."""

    def replace(b: Builder) -> Replacement:
        if any(tensor.type.value is not None for tensor in b.node.outputs):
            raise Declined("it is a constant, which sizes may be computed from")
        splits = [split for split in node_splits(b, b.node) if _form(split) == (head, tail)]
        reason = f"{b.node.op.name} has no such way to divide its work here"
        for degree, axes in division.shares(b.draft.mesh):
            for split in (split for split in splits if _slices_axis(b, split, division.axis)):
                try:
                    outputs = run_divided(b, b.node, split, degree, axes)
                    return [
                        moved(y, role, degree, axes, raises=False)
                        for y, role in zip(outputs, split.outputs, strict=True)
                    ]
                except Error as error:
                    b.draft.abandon()
                    reason = error.cause
        raise Declined(reason)

    name = "-".join(filter(None, (head, operator, tail)))
    match = f"{operator or '_'}(x, *_)"
    return Rule(
        name, f"{FORMS[head, tail]}, for {operator or 'any operator'}.", match, replace, assumes=True, once=True
    )


def node_splits(b: Builder, node: Node) -> list[Split]:
    if node.op.name not in DIVISIBLE:
        return []
    operands = [b.value(name).type if name else OMITTED for name in given_operands(node)]
    return list(splits_of(node.op, operands, [tensor.type for tensor in node.outputs]).allowed.values())


def run_divided(
    b: Builder, node: Node, split: Split, degree: int, axes: Sequence[str], ready: dict[str, Value] | None = None
) -> tuple[Value, ...]:
    """The node's operator on operands in their roles. `ready` has those that are in pieces already, by old name."""
    made: dict[tuple[str, Role], Value] = {}
    keys = list(zip(given_operands(node), split.inputs, strict=True))
    for name, role in keys:
        if name and (name, role) not in made:
            made[name, role] = (ready or {}).get(name) or moved(b.value(name), role, degree, axes, raises=True)
    return b.apply(node.op, [made.get(key) for key in keys])


def moved(x: Value, role: Role, degree: int, axes: Sequence[str], *, raises: bool) -> Value:
    return x.builder.apply(parallel_op(role, degree, axes, raises=raises), [x])[0]


def _form(split: Split) -> tuple[str, str] | None:
    if split.size is None:
        return None
    return "replicate" if split.inputs[0] == "copy" else "partition", "reduce" if "sum" in split.outputs else "combine"


def _slices_axis(b: Builder, split: Split, axis: int | None) -> bool:
    name, role = next(pair for pair in zip(b.node.operands, split.inputs, strict=False) if isinstance(pair[1], int))
    return axis is None or role == (axis if axis >= 0 else axis + b.value(name).rank)
