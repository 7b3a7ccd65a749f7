"""What the parallel operators do to a parallel shape, and the chain that leads from one shape to another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from ffcli.errors import Error, unknown
from ffcli.ir.graph import MAX_DEVICES, Mesh
from ffcli.ir.names import common_prefix
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Layout, Parallel, Role, TensorType
from ffcli.ops.parallel import ParallelOp, parallel_op
from ffcli.text import listing, quote


def spread(rank: int, parts: Iterable[tuple[Role, int, Sequence[str]]], mesh: Mesh) -> Parallel | None:
    """The parallel shape made of (role, degree, mesh axes) parts, outermost first. None for one piece."""
    roles: list[Role] = [*range(rank), "sum", "copy"]
    degrees = dict.fromkeys(roles, 1)
    axes: dict[Role, tuple[str, ...]] = dict.fromkeys(roles, ())
    for role, degree, names in parts:
        degrees[role] *= degree
        axes[role] += tuple(names)
    if math.prod(degrees.values()) == 1:
        return None
    # Sums and copies have no order of their own, so they take the mesh's.
    sums, copies = (tuple(name for name, _ in mesh if name in axes[role]) for role in roles[rank:])
    layout = Layout(tuple(axes[axis] for axis in range(rank)), sums, copies) if mesh else None
    return Parallel(tuple(degrees[axis] for axis in range(rank)), degrees["sum"], degrees["copy"], layout)


def redistributed(op: ParallelOp, x: TensorType, mesh: Mesh, sizes: Sizes) -> Parallel | None:
    """The parallel shape of `op`'s output."""
    have, role = x.degrees, op.role(len(x.dims))
    named = _mesh_axes(op, mesh)
    if op.raises:
        _check_raising(op, x, role, named, sizes)
        degree, axes = have.degree(role) * op.degree, have.axes(role) + named
    else:
        _check_lowering(op, have, role, named)
        degree, axes = have.degree(role) // op.degree, tuple(a for a in have.axes(role) if a not in named)
    parts = [(r, degree, axes) if r == role else (r, have.degree(r), have.axes(r)) for r in have.roles]
    return spread(len(x.dims), parts, mesh)


def parallel_of(layout: Layout, mesh: Mesh) -> Parallel:
    """The parallel shape of a tensor that has this layout."""
    sizes, rank = dict(mesh), len(layout.shard)
    parts = [(role, sizes[axis], (axis,)) for axis, role in layout.roles.items()]
    return spread(rank, parts, mesh) or Parallel((1,) * rank)


def difference(have: Layout, want: Layout, role: Role) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The mesh axes that must give up a role, and those that must take it, for one layout to become another.

    Slices nest, so the axes of a dimension are kept only as far as both layouts begin alike.
    """
    old, new = have.axes(role), want.axes(role)
    kept = common_prefix([old, new]) if isinstance(role, int) else set(old) & set(new)
    return tuple(axis for axis in old if axis not in kept), tuple(axis for axis in new if axis not in kept)


def chain(have: Parallel, want: Parallel, mesh: Mesh) -> list[ParallelOp]:
    """The parallel operators that turn one parallel shape into another: those that lower, then those that raise."""
    size, whole = dict(mesh), Layout.of(len(have.shard))
    lowering: list[ParallelOp] = []
    raising: list[ParallelOp] = []
    for role in have.roles:
        leaving, entering = difference(have.layout or whole, want.layout or whole, role)
        if mesh:
            kept = have.degree(role) // math.prod(size[axis] for axis in leaving)
        else:
            kept = math.gcd(have.degree(role), want.degree(role))
        if have.degree(role) > kept:
            lowering.append(parallel_op(role, have.degree(role) // kept, leaving, raises=False))
        if want.degree(role) > kept:
            raising.append(parallel_op(role, want.degree(role) // kept, entering, raises=True))
    return lowering[::-1] + raising


def spell(op: ParallelOp) -> str:
    """An operator as a hint names it."""
    attrs: Mapping[str, object] = op.attrs()
    return f"{op.name}({', '.join(f'{key}={quote(value)}' for key, value in attrs.items())})"


def _mesh_axes(op: ParallelOp, mesh: Mesh) -> tuple[str, ...]:
    """The axes that `op` names, less those of size 1."""
    size = dict(mesh)
    if not mesh and op.mesh_axes:
        raise Error("it names mesh_axes, but the graph has no mesh", hint='add a top-level "mesh"')
    if mesh and not op.mesh_axes and op.degree > 1:
        raise Error(f"the graph has a mesh, so it must list its mesh_axes, from {listing(map(quote, size))}")
    for name in (named := op.mesh_axes or ()):
        if name not in size:
            raise unknown("mesh axis", name, size)
    if len(set(named)) < len(named):
        raise Error(f"mesh_axes {quote(named)} name one axis twice")
    if mesh and (devices := math.prod(size[name] for name in named)) != op.degree:
        raise Error(f"the degree is {op.degree}, but mesh_axes {quote(named)} hold {devices} devices")
    return tuple(name for name in named if size[name] > 1)


def _check_raising(op: ParallelOp, x: TensorType, role: Role, named: Sequence[str], sizes: Sizes) -> None:
    have = x.degrees
    if have.pieces * op.degree > MAX_DEVICES:
        raise Error(f"{have.pieces * op.degree:,} pieces are past the limit of {MAX_DEVICES:,}")
    for name in named:
        if (taken := have.role_on(name)) is not None:
            undo = parallel_op(taken, 2, raises=False).name
            cause = f"mesh axis {quote(name)} is in use: the input is {have.phrase(taken)}"
            raise Error(cause, hint=f"free the axis first, with {undo}")
    if isinstance(role, int):
        size, slices = x.dims[role], have.degree(role) * op.degree
        cause = f"axis {role} has size {size}, which {slices} equal slices do not divide"
        sizes.divide(size, slices, cause, "choose a degree that divides it")
    elif role == "sum" and x.dtype == "bool" and op.degree > 1:
        raise Error("a bool tensor cannot be partial sums", hint="cast it to a number, or use replicate")


def _check_lowering(op: ParallelOp, have: Parallel, role: Role, named: Sequence[str]) -> None:
    if have.degree(role) % op.degree or not set(named) <= set(have.axes(role)):
        wanted = spread(len(have.shard), [(role, op.degree, ())], ())
        over = f" over {', '.join(named)}" if named else ""
        others = (other for other in have.roles if other != role and have.degree(other) > 1)
        advice = [f"{parallel_op(other, 2, raises=False).name} undoes {have.phrase(other)}" for other in others]
        raise Error(f"it undoes {wanted}{over}, but its input is {have}", hint="; ".join(advice) or None)
    if isinstance(role, int) and named and have.axes(role)[-len(named) :] != tuple(named):
        raise Error(
            f"axis {role} is sliced over {', '.join(have.axes(role))}, and only neighbouring slices can be joined",
            hint="combine the innermost mesh axes, in their order",
        )
