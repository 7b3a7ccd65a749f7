"""Why a layout is unsound, in words, and which operator would mend it."""

from __future__ import annotations

from collections.abc import Mapping

from ffcli.errors import Error
from ffcli.ir.graph import Mesh
from ffcli.ir.op import Op
from ffcli.ir.tensor import Parallel, Role
from ffcli.ops.parallel import parallel_op
from ffcli.parallel.redistribution import chain, spell
from ffcli.parallel.splits import Splits


def refusal(op: Op, index: int, parallel: Parallel, role: Role, why: str) -> Error:
    """One degree of one operand cannot pass. `why` follows the operator's name."""
    what = _its(op, index)
    undo = parallel_op(role, parallel.degree(role), parallel.axes(role), raises=False)
    return Error(f"{op.name} {why}, and {what} is {parallel.phrase(role)}", hint=f"insert {spell(undo)} on {what}")


def scattering(op: Op, splits: Splits, given: Mapping[int, Parallel], degrees: Mapping[str, int]) -> Error:
    """An inner factor is split, and one outside it is not split fully."""
    sliced = [(index, axis) for index, have in given.items() for axis, slices in enumerate(have.shard) if slices > 1]
    inner = splits.scattered(degrees)
    index, axis = next(((i, a) for i, a in sliced if any(name in splits.operands[i][a] for name in inner)), sliced[-1])
    why = f"nests axis {axis} inside another, so a slice of it would not be one block"
    return refusal(op, index, given[index], axis, why)


def mismatch(op: Op, splits: Splits, given: Mapping[int, Parallel], index: int, want: Parallel, mesh: Mesh) -> Error:
    """An operand is not in the pieces that the others call for."""
    have, what = given[index], _its(op, index)
    summed = [i for i, parallel in given.items() if parallel.sum > 1]
    together = any(all(split.inputs[i] == "sum" for i in summed) for split in splits.allowed.values())
    if len(summed) > 1 and not together:
        why = "is linear in one operand at a time, not in both at once"
        return refusal(op, summed[1], given[summed[1]], "sum", why)
    hint = f"insert {', then '.join(map(spell, chain(have, want, mesh)))} on {what}"
    if want.sum > have.sum:
        cause = f"{what} would be counted once for each partial sum: it is {have}, but must be {want}"
        return Error(cause, hint=hint + ", or a reduction on the operand that is partial sums" * bool(summed))
    return Error(f"its operands do not meet on the same devices: {what} is {have}, but must be {want}", hint=hint)


def _its(op: Op, index: int) -> str:
    name = op.operand_name(index)
    return f"its {name} operand" if name in ("left", "right") else f"its {name}"
