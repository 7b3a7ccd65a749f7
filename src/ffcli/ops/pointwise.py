"""What elementwise operators share, and the way that a row of a table becomes one."""

# Annotations are not postponed here: pydantic would evaluate those of a base again for each subclass.
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op, same_dtype
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Element, Shape, TensorType
from ffcli.ir.values import fold, is_small, is_symbolic, to_array, typed
from ffcli.lazy import Array, np
from ffcli.ops.on_sizes import Rule


class Pointwise(Op):
    """Each element of the result depends on the same element of each operand, after broadcasting."""

    family = "elementwise"

    #: The groups of operands that it is linear in, on floating-point numbers.
    linear: ClassVar[Sequence[Sequence[int]]] = ()
    #: Whether it rounds on integers, and so is not linear in them.
    rounds: ClassVar[bool] = False
    #: Whether the result is a truth value.
    predicate: ClassVar[bool] = False
    #: What it does to one element of each operand, where those are formulas: of integers or truth values,
    #: and of floats. See `ffcli.ops.on_sizes`.
    on_integers: ClassVar[Rule | None] = None
    on_floats: ClassVar[Rule | None] = None

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        outputs = super().infer(sizes, operands)
        values = [tensor.value for tensor in operands if tensor.value is not None]
        if len(values) < len(operands) or not self.foldable or not any(map(is_symbolic, values)):
            return outputs
        if not is_small(outputs[0]):
            return outputs
        rows = np.broadcast(*(to_array(tensor, symbolic=True) for tensor in operands))
        elements = [self.element(sizes, operands, outputs[0], row) for row in rows]
        return [outputs[0]._replace(value=typed(elements, outputs[0].dtype))]

    def element(self, sizes: Sizes, operands: Sequence[TensorType], output: TensorType, row: Sequence[Any]) -> Element:
        """One element of the result, from one of each operand."""
        if not is_symbolic(row):
            scalars = [TensorType((), tensor.dtype, value=(x,)) for tensor, x in zip(operands, row, strict=True)]
            return (fold(self, scalars, [TensorType((), output.dtype)])[0].value or (None,))[0]
        rule = type(self).on_floats if is_float(operands[0].dtype) else type(self).on_integers
        return None if rule is None or None in row else rule(sizes, *row)

    def infer_shape(self, sizes: Sizes, *shapes: Shape) -> Shape:
        return sizes.broadcast(*shapes)

    def infer_dtype(self, *dtypes: str) -> str:
        dtype = same_dtype(*dtypes)
        return "bool" if self.predicate else dtype

    def factors(self, *operands: TensorType) -> Factors:
        exact = is_float(operands[0].dtype) or not self.rounds
        return Factors(", ".join(["..."] * len(operands)) + " -> ...", linear=self.linear if exact else ())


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
