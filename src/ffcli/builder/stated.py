"""What a file says of an output, and how that is squared with what was inferred."""

from __future__ import annotations

from collections.abc import Collection
from random import Random
from typing import NamedTuple

from ffcli.errors import Error, LeaveOut
from ffcli.ir import dim
from ffcli.ir.dim import Dim
from ffcli.ir.tensor import Parallel, Shape, Tensor, TensorType, spell_shape
from ffcli.text import quote


class Stated(NamedTuple):
    """An output's name, and any claims about it. A claim is checked, and adopted only where no rule knows."""

    name: str
    shape: Shape | None = None
    dtype: str | None = None
    parallel: Parallel | None = None
    create_grad: bool = True
    declared: bool = False
    #: Whether a shape that inference contradicts is an error.
    binding: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> Stated:
        """The claims that rebuild a tensor as it is, in whatever pieces its operands then give it."""
        return cls(tensor.name, tensor.type.shape, tensor.type.dtype, None, tensor.create_grad, tensor.declared)


def reconcile(stated: Stated, inferred: TensorType, fresh: Collection[str]) -> Tensor:
    """The tensor that results. `fresh` are the symbols that this node's rule has just made."""
    if stated.shape is None and stated.dtype is None and stated.parallel is None and not stated.declared:
        return Tensor(stated.name, inferred, stated.create_grad)
    declared = stated.declared and inferred.shape is None
    if declared:
        copies = inferred.parallel and _with_rank(inferred.parallel, len(stated.shape or ()))
        inferred = inferred._replace(shape=stated.shape, dtype=inferred.dtype or stated.dtype, parallel=copies)
    if stated.shape is not None and inferred.shape is not None and stated.shape != inferred.shape:
        inferred = inferred._replace(shape=_agreed_shape(stated, stated.shape, inferred.shape, fresh))
    if None not in (stated.dtype, inferred.dtype) and stated.dtype != inferred.dtype:
        raise _contradiction(stated.name, stated.dtype, inferred.dtype)
    if stated.parallel is not None:
        claimed = stated.parallel._replace(shard=stated.parallel.shard or (1,) * len(inferred.shape or ()))
        if claimed[:3] != inferred.degrees[:3]:
            raise _contradiction(stated.name, claimed, inferred.degrees)
    return Tensor(stated.name, inferred, stated.create_grad, declared)


def same_size(a: Dim, b: Dim) -> bool:
    """Whether two formulas agree: provably, or failing that at a spread of values.

    One size has many spellings, and a file must go on opening when a release finds a simpler one.
    """
    if (verdict := dim.equal(a, b)) is not None:
        return verdict
    random, names = Random(0), sorted(dim.symbols((a, b)))
    samples = ({name: random.randint(2**bits, 2 ** (bits + 1)) for name in names} for bits in range(4, 20))
    return all(dim.substitute(a, values) == dim.substitute(b, values) for values in samples)


def _with_rank(copies: Parallel, rank: int) -> Parallel:
    """The copies that a node with no rule makes, now that their rank is known. No dimension is sliced."""
    return copies._replace(shard=(1,) * rank, layout=copies.layout and copies.layout._replace(shard=((),) * rank))


def _agreed_shape(claim: Stated, stated: Shape, inferred: Shape, fresh: Collection[str]) -> Shape:
    if len(stated) == len(inferred):
        pairs = list(zip(stated, inferred, strict=True))
        agreed = tuple(ours if dim.symbols([ours]).isdisjoint(fresh) else theirs for theirs, ours in pairs)
        if not claim.binding or all(map(same_size, stated, agreed)):
            return agreed
    if not claim.binding:
        return inferred
    raise _contradiction(claim.name, spell_shape(stated), spell_shape(inferred))


def _contradiction(name: str, stated: object, inferred: object) -> Error:
    return Error(
        f"output {quote(name)} is stated to be {stated}, but is {inferred}",
        hint=LeaveOut("leave it unstated to have it inferred"),
    )
