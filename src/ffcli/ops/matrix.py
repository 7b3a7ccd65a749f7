"""Matrix products."""

from __future__ import annotations

from typing import Annotated, Literal

from ffcli.errors import LeaveOut
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.fields import ANY_CASE, Activation, NonNegative, Record, Width
from ffcli.ir.initializer import bias_default, layer_default
from ffcli.ir.op import Op, WeightSpec, need_rank
from ffcli.ir.piece import Piece
from ffcli.ir.sizes import Sizes, broadcast
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, F
from ffcli.ops.unary import activate


class Regularizer(Record):
    """A penalty on a weight in training. It is carried for FlexFlow, and changes no result here."""

    type: Annotated[Literal["l1", "l2"], ANY_CASE]
    strength: NonNegative


class Linear(Op):
    """`activation(input @ weight.T + bias)`, on the last dimension."""

    name = "linear"
    aliases = ("dense", "fully_connected")
    family = "matrix"

    out_features: Width
    use_bias: bool = True
    activation: Activation | None = None
    regularizer: Regularizer | None = None

    def weight_names(self) -> tuple[str, ...]:
        return ("weight", "bias")[: 1 + self.use_bias]

    def weights(self, x: Shape) -> list[WeightSpec]:
        need_rank(x, 1)
        weight = WeightSpec("weight", (self.out_features, x[-1]), layer_default())
        return [weight, WeightSpec("bias", (self.out_features,), bias_default(x[-1]))][: 1 + self.use_bias]

    def infer_shape(self, sizes: Sizes, x: Shape, weight: Shape, bias: Shape = ()) -> Shape:
        if len(weight) == 2:
            cause = f"the input has {x[-1]} features but the weight expects {weight[1]}"
            sizes.equal(x[-1], weight[1], cause, LeaveOut("leave the weight out to have its shape derived"))
        return (*x[:-1], self.out_features)

    def factors(self, *operands: TensorType) -> Factors:
        return Factors("... i, o i, o -> ... o", linear=[[0], [1]], bias=[2], then=self.activation)

    def macs(self, y: Shape, x: Shape, *weights: Shape) -> Dim:
        return product(y) * x[-1]

    def numpy(self, at: Piece, x: Array, weight: Array, bias: Array = 0) -> Array:
        return activate(self.activation, at, x @ weight.T + bias)

    def pytorch(self, at: Piece, x: Array, weight: Array, bias: Array = None) -> Array:
        return activate(self.activation, at, F.linear(x, weight, bias), pytorch=True)


class Matmul(Op):
    """`left @ right` as in NumPy: leading dimensions broadcast, and a vector counts as a row or a column."""

    name = "matmul"
    aliases = ("batch_matmul", "bmm", "mm")
    family = "matrix"
    operands = ("left", "right")

    def infer_shape(self, sizes: Sizes, a: Shape, b: Shape) -> Shape:
        need_rank(a, 1, "the left operand")
        need_rank(b, 1, "the right operand")
        rows = b[-2:][0]
        sizes.equal(a[-1], rows, f"the left operand has {a[-1]} columns but the right has {rows} rows")
        return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])

    def factors(self, a: TensorType, b: TensorType) -> Factors:
        m, n = "m" * (len(a.dims) > 1), "n" * (len(b.dims) > 1)
        return Factors(f"... {m} k, ... k {n} -> ... {m} {n}", linear=[[0], [1]])

    def macs(self, y: Shape, a: Shape, b: Shape) -> Dim:
        return product(y) * a[-1]

    def numpy(self, at: Piece, a: Array, b: Array) -> Array:
        return a @ b

    pytorch = numpy
