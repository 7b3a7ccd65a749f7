"""Matrix products, and their inverse for a triangular matrix."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from ffcli.errors import Error, LeaveOut
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.fields import ANY_CASE, Activation, NonNegative, Record, Width
from ffcli.ir.initializer import bias_default, layer_default
from ffcli.ir.op import Op, WeightSpec, need_rank, same_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, F, np, torch
from ffcli.ops.indexing import need_indices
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

    def numpy(self, at: LocalShards, x: Array, weight: Array, bias: Array = 0) -> Array:
        return activate(self.activation, at, x @ weight.T + bias)

    def pytorch(self, at: LocalShards, x: Array, weight: Array, bias: Array = None) -> Array:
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
        return (*sizes.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])

    def factors(self, a: TensorType, b: TensorType) -> Factors:
        m, n = "m" * (len(a.dims) > 1), "n" * (len(b.dims) > 1)
        return Factors(f"... {m} k, ... k {n} -> ... {m} {n}", linear=[[0], [1]])

    def macs(self, y: Shape, a: Shape, b: Shape) -> Dim:
        return product(y) * a[-1]

    def numpy(self, at: LocalShards, a: Array, b: Array) -> Array:
        return a @ b

    pytorch = numpy


class GroupedMatmul(Op):
    """Multiplies each run of rows by its own matrix: rows `ends[g - 1]` to `ends[g]` by `right[g]`.

    Rows past the last end give zeros.
    """

    name = "grouped_matmul"
    aliases = ("grouped_mm",)
    family = "matrix"
    operands = ("left", "right", "ends")

    def infer_shape(self, sizes: Sizes, left: Shape, right: Shape, ends: Shape) -> Shape:
        if (len(left), len(right), len(ends)) != (2, 3, 1):
            raise Error("expected operands of the shapes [rows, k], [groups, k, n] and [groups]")
        sizes.equal(left[1], right[1], f"the left operand has {left[1]} columns but the right has {right[1]} rows")
        sizes.equal(right[0], ends[0], f"there are {right[0]} matrices but {ends[0]} ends")
        return (left[0], right[2])

    def infer_dtype(self, left: str, right: str, ends: str) -> str:
        need_indices(ends)
        return same_dtype(left, right)

    def factors(self, *operands: TensorType) -> Factors:
        return Factors("m k, g k n, _ -> m n", linear=[[0], [1]])

    def macs(self, y: Shape, left: Shape, *others: Shape) -> Dim:
        return product(y) * left[1]

    def numpy(self, at: LocalShards, left: Array, right: Array, ends: Array) -> Array:
        return self._multiply(np, at, left, right, ends)

    def pytorch(self, at: LocalShards, left: Array, right: Array, ends: Array) -> Array:
        return self._multiply(torch, at, left, right, ends)

    @staticmethod
    def _multiply(library: Any, at: LocalShards, left: Array, right: Array, ends: Array) -> Array:
        groups = (library.arange(*at.output.span(0))[:, None] >= ends).sum(1)
        y = library.zeros(at.output.size, dtype=left.dtype)
        for group, matrix in enumerate(right, at.operands[1].start[0]):
            y[groups == group] = left[groups == group] @ matrix
        return y


class SolveTriangular(Op):
    """The `x` for which `matrix @ x` is `right`. Only one triangle of the matrix is read."""

    name = "solve_triangular"
    family = "reduction"
    operands = ("matrix", "right")

    upper: bool = False
    #: Take the diagonal to be all ones, whatever is stored there.
    unit_diagonal: bool = False

    def infer_shape(self, sizes: Sizes, matrix: Shape, right: Shape) -> Shape:
        need_rank(matrix, 2, "the matrix")
        need_rank(right, 2, "the right operand")
        sizes.equal(matrix[-2], matrix[-1], f"the matrix has {matrix[-2]} rows but {matrix[-1]} columns")
        sizes.equal(matrix[-1], right[-2], f"the matrix has {matrix[-1]} rows but the right operand has {right[-2]}")
        return (*sizes.broadcast(matrix[:-2], right[:-2]), *right[-2:])

    def factors(self, *operands: TensorType) -> Factors:
        return Factors("... _ _, ... _ n -> ... _ n", linear=[[1]])

    def numpy(self, at: LocalShards, matrix: Array, right: Array) -> Array:
        x = np.zeros(at.output.size, right.dtype)
        rows = range(matrix.shape[-1])
        for row in reversed(rows) if self.upper else rows:
            solved = slice(row + 1, None) if self.upper else slice(row)
            rest = right[..., row, :] - (matrix[..., row, solved, None] * x[..., solved, :]).sum(-2)
            x[..., row, :] = rest if self.unit_diagonal else rest / matrix[..., row, row, None]
        return x

    def pytorch(self, at: LocalShards, matrix: Array, right: Array) -> Array:
        return torch.linalg.solve_triangular(matrix, right, upper=self.upper, unitriangular=self.unit_diagonal)
