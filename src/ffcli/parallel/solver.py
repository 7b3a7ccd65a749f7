"""Finding the one grid of tasks that an operator's operands fit, or saying why there is none.

Each axis of the grid is one of the operator's splits. The operands' degrees fix most of them, and
what is left over goes to the splits that only missing weights take part in, and then to copies.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ffcli.errors import Error
from ffcli.ir.graph import Mesh, TaskAxis
from ffcli.ir.op import Op
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Parallel, Role, TensorType
from ffcli.parallel.redistribution import spread
from ffcli.parallel.refusals import mismatch, refusal, scattering
from ffcli.parallel.splits import COPY, Split, Splits, Term, splits_of


class Share(NamedTuple):
    """How many ways a split is taken, and over which mesh axes."""

    degree: int
    axes: tuple[str, ...] = ()


Grid = dict[str, Share]


class Solution(NamedTuple):
    mapping: tuple[TaskAxis, ...]
    operands: list[Parallel | None]
    outputs: list[Parallel | None]


def solve(
    op: Op,
    operands: Sequence[TensorType],
    outputs: Sequence[TensorType],
    given: Sequence[int],
    mesh: Mesh,
    sizes: Sizes,
) -> Solution:
    """The mapping and every parallel shape. Only the operands at `given` are fixed; the rest are derived."""
    splits = splits_of(op, operands, outputs)
    fixed = {index: operands[index].degrees for index in given}
    grid: Grid = {}
    for index, parallel in fixed.items():
        for name, share in _Reader(op, splits, index, parallel, mesh).shares():
            grid.setdefault(name, share)
    grid = _completed(splits, _without_clashes(grid), fixed, mesh)
    if not splits.contiguous({name: share.degree for name, share in grid.items()}):
        raise scattering(op, splits, fixed, {name: share.degree for name, share in grid.items()})

    solution = arrange(splits, grid, mesh)
    if misfits := _misfits(solution, fixed):
        # Advice is of use only if it leaves one operand as it is, so let the one in most pieces lead.
        leader = max(fixed, key=lambda index: fixed[index].pieces)
        if leader in misfits and len(fixed) > 1:
            misfits = _misfits(solve(op, operands, outputs, [leader], mesh, Sizes()), fixed) or misfits
        index, want = next(iter(misfits.items()))
        raise mismatch(op, splits, fixed, index, want, mesh)
    for name, share in grid.items():
        if (size := splits.allowed[name].size) is not None:
            sizes.divide(size, share.degree, f"{share.degree} slices do not divide {size}")
    return solution


def arrange(splits: Splits, grid: Grid, mesh: Mesh) -> Solution:
    """The mapping and parallel shapes that a grid of tasks stands for."""
    mapping = tuple(
        TaskAxis(grid[name].degree, split.inputs, split.outputs, grid[name].axes)
        for name, split in splits.allowed.items()
        if name in grid and grid[name].degree > 1
    )

    def spread_by(term: Term, roles: Sequence[Role]) -> Parallel | None:
        return spread(len(term), [(r, a.degree, a.mesh_axes) for r, a in zip(roles, mapping, strict=True)], mesh)

    operands = [spread_by(term, [axis.inputs[i] for axis in mapping]) for i, term in enumerate(splits.operands)]
    outputs = [spread_by(term, [axis.outputs[i] for axis in mapping]) for i, term in enumerate(splits.outputs)]
    return Solution(mapping, operands, outputs)


def _misfits(solution: Solution, fixed: dict[int, Parallel]) -> dict[int, Parallel]:
    """The operands that are not as a solution has them, and what each would have to be."""
    wanted = {index: solution.operands[index] or Parallel((1,) * len(have.shard)) for index, have in fixed.items()}
    return {index: want for index, want in wanted.items() if want != fixed[index]}


class _Reader:
    """Reads, from one operand's parallel shape, which splits the operator must be taking."""

    def __init__(self, op: Op, splits: Splits, index: int, parallel: Parallel, mesh: Mesh) -> None:
        self.op, self.splits, self.index, self.parallel, self.mesh = op, splits, index, parallel, mesh

    def shares(self) -> Iterator[tuple[str, Share]]:
        for axis, degree in enumerate(self.parallel.shard):
            if degree > 1:
                yield from self._slices(axis)
        if self.parallel.sum > 1:
            yield from self._sums()

    def refusal(self, role: Role, why: str) -> Error:
        return refusal(self.op, self.index, self.parallel, role, why)

    def _slices(self, axis: int) -> Iterator[tuple[str, Share]]:
        """Deal a dimension's degree out to its factors, filling the outer ones first."""
        left, axes, size_of = self.parallel.shard[axis], self.parallel.axes(axis), dict(self.mesh)
        factors = self.splits.operands[self.index][axis]
        for name in factors:
            if name in self.splits.barred:
                raise self._barred(axis)
            if name not in self.splits.allowed:
                if name == factors[0]:
                    raise self.refusal(axis, f"needs all of axis {axis} on one device")
                break
            size = self.splits.allowed[name].size
            if not isinstance(size, int) or size % left == 0:
                yield name, Share(left, axes)
                return
            products = list(itertools.accumulate((size_of[a] for a in axes), lambda a, b: a * b))
            if left % size or (self.mesh and size not in products):
                break
            count = products.index(size) + 1 if self.mesh else 0
            yield name, Share(size, axes[:count])
            left, axes = left // size, axes[count:]
        raise self.refusal(axis, f"divides axis {axis} into groups that the slices would cut across")

    def _sums(self) -> Iterator[tuple[str, Share]]:
        def summing(splits: Sequence[Split]) -> list[Split]:
            return [split for split in splits if split.inputs[self.index] == "sum"]

        options = summing(list(self.splits.allowed.values()))
        if not options and summing(list(self.splits.barred.values())):
            raise self._barred("sum")
        if not options:
            linear = any(split.size is None and split.name != COPY for split in self.splits.allowed.values())
            raise self.refusal("sum", "is not linear in that operand" if linear else "is not linear")
        # A bias is summed along with whatever else is, so it decides nothing.
        if len(options) == 1 and options[0].size is None:
            yield options[0].name, Share(self.parallel.sum, self.parallel.axes("sum"))

    def _barred(self, role: Role) -> Error:
        if self.splits.barrier == "bool":
            return self.refusal(role, "cannot give truth values as partial sums")
        error = self.refusal(role, f"would apply {self.splits.barrier}, which is not linear, to partial sums")
        error.hint = f"{error.hint}, or take the activation out and apply it after a reduction"
        return error


def _without_clashes(grid: Grid) -> Grid:
    """The grid less each split whose mesh axes an earlier one has. Its operand is then the one reported."""
    kept: Grid = {}
    for name, share in grid.items():
        if not any(axis in other.axes for other in kept.values() for axis in share.axes):
            kept[name] = share
    return kept


def _completed(splits: Splits, grid: Grid, fixed: dict[int, Parallel], mesh: Mesh) -> Grid:
    """Give the remaining devices to the splits that repeat least work, and then make fewest partial sums."""
    if mesh:
        taken = {axis for share in grid.values() for axis in share.axes}
        used = (axis for axis in mesh if any(parallel.role_on(axis.name) is not None for parallel in fixed.values()))
        spare = [Share(size, (name,)) for name, size in used if name not in taken]
    else:
        pieces, taken_count = (
            max(p.pieces for p in fixed.values()),
            math.prod(s.degree for s in grid.values()),
        )
        spare = [Share(pieces // taken_count)] if pieces % taken_count == 0 else []
    free = [
        split
        for split in splits.allowed.values()
        if split.size is not None and not any(isinstance(split.inputs[index], int) for index in fixed)
    ]

    def merit(candidate: Grid) -> tuple[bool, int, int]:
        shapes = arrange(splits, candidate, mesh).operands
        fits = all((shapes[index] or have).sum == have.sum for index, have in fixed.items())
        sums = math.prod(share.degree for name, share in candidate.items() if "sum" in splits.allowed[name].outputs)
        return fits, -candidate.get(COPY, Share(1)).degree, -sums

    candidates = [grid]
    for share in spare:
        candidates = [wider for candidate in candidates for wider in _placings(candidate, share, free)]
    sound = [c for c in candidates if splits.contiguous({name: share.degree for name, share in c.items()})]
    return max(sound or candidates[-1:], key=merit)


def _placings(grid: Grid, spare: Share, free: Sequence[Split]) -> Iterator[Grid]:
    """Every way to share spare devices among free splits and copies. A mesh axis goes to one, whole."""

    def widened(name: str, degree: int) -> Grid:
        old = grid.get(name, Share(1))
        return grid | {name: Share(old.degree * degree, old.axes + spare.axes)}

    if not free or spare.degree == 1:
        yield widened(COPY, spare.degree)
        return
    split, *others = free
    taken = grid.get(split.name, Share(1)).degree
    room = math.gcd(split.size // taken, spare.degree) if isinstance(split.size, int) else spare.degree
    if spare.axes and room == spare.degree:
        yield widened(split.name, room)
    elif not spare.axes and room > 1:
        yield from _placings(widened(split.name, room), Share(spare.degree // room), others)
    yield from _placings(grid, spare, others)
