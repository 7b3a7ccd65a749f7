"""What elementwise operators share, and the way that a row of a table becomes one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op, same_dtype
from ffcli.ir.piece import Piece
from ffcli.ir.sizes import Sizes, broadcast
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, np


class Pointwise(Op):
    """Each element of the result depends on the same element of each operand, after broadcasting."""

    family = "elementwise"

    #: The groups of operands that it is linear in, on floating-point numbers.
    linear: ClassVar[Sequence[Sequence[int]]] = ()
    #: Whether it rounds on integers, and so is not linear in them.
    rounds: ClassVar[bool] = False
    #: Whether the result is a truth value.
    predicate: ClassVar[bool] = False
    #: What it does to one symbolic element of each operand; None from this means unknown.
    on_elements: ClassVar[Callable[..., Any] | None] = None

    def infer_shape(self, sizes: Sizes, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def infer_dtype(self, *dtypes: str) -> str:
        dtype = same_dtype(*dtypes)
        return "bool" if self.predicate else dtype

    def factors(self, *operands: TensorType) -> Factors:
        exact = is_float(operands[0].dtype) or not self.rounds
        return Factors(", ".join(["..."] * len(operands)) + " -> ...", linear=self.linear if exact else ())

    def on_sizes(self, at: Piece, *arrays: Array) -> Array:
        function = type(self).on_elements
        if function is None:
            return None

        def apply(*elements: Any) -> Any:
            known = not any(element is None for element in elements)
            mixed = any(isinstance(element, float) for element in elements)
            return function(*elements) if known and not mixed else None

        return np.asarray(np.frompyfunc(apply, len(arrays), 1)(*arrays), dtype=object)


def row(
    base: type[Op],
    name: str,
    doc: str,
    numpy: Callable[..., Array],
    pytorch: Callable[..., Array],
    **facts: Any,
) -> None:
    """Declare an operator. The two references get the operands, and then the values of `base`'s attributes."""

    def method(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda self, at, *arrays: function(*arrays, *vars(self).values())

    members = {"name": name, "numpy": method(numpy), "pytorch": method(pytorch), **facts}
    type(name.title().replace("_", ""), (base,), {"__doc__": doc, "__module__": base.__module__, **members})
