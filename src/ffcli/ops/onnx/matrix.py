"""Matrix products: plain, fused and quantized."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.tensor import Shape, TensorType
from ffcli.ops.einsum import Einsum
from ffcli.ops.matrix import Linear, Matmul
from ffcli.ops.onnx.call import Call, equivalent, factor_rule, mac_rule, packing_rule, shape_rule
from ffcli.ops.onnx.operands import declare_operands, names_of, place_of

_GEMMS = "Gemm ms.FusedGemm ms.QGemm"
_PRODUCTS = (
    "MatMulInteger QLinearMatMul ms.MatMulInteger16 ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul "
    "ms.FusedMatMul ms.TransposeMatMul ms.GemmFastGelu"
)
_PACKED = "ms.MatMulNBits ms.MatMulBnb4"
#: The scales and zero points that may have an entry for each row.
_BY_ROW = ("x_scale", "x_zero", "y_scale", "y_zero")

declare_operands("MatMul Gemm ms.FusedGemm ms.FusedMatMul ms.TransposeMatMul ms.GemmFastGelu", "x weight bias")
declare_operands("MatMulInteger ms.MatMulInteger16", "x weight x_zero weight_zero")
declare_operands("QLinearMatMul", "x+q weight+q y_scale y_zero")
declare_operands("ms.QGemm", "x+q weight+q bias y_scale y_zero")
declare_operands("ms.DynamicQuantizeMatMul", "x weight+q bias")
declare_operands("ms.MatMulIntegerToFloat", "x weight x_scale weight_scale x_zero weight_zero bias")
declare_operands("ms.MatMulNBits", "x weight+q group_indices bias")
declare_operands("ms.MatMulBnb4", "x weight weight_scale")
declare_operands("ms.MoE", "x router first_weight first_bias second_weight second_bias third_weight third_bias")
declare_operands(
    "ms.QMoE",
    "x router first_weight first_scale first_bias second_weight second_scale second_bias "
    "third_weight third_scale third_bias first_zero second_zero third_zero",
)


@equivalent("Gemm")
def _linear(n: Call) -> Op | None:
    if n.get("transA") or n.get("alpha", 1) != 1 or (n.rank(0) != 2 and n.opset < 29) or n.rank(1) != 2:
        return None
    if not n.get("transB"):
        return None if n.has(2) else Matmul()
    features = n.shape(1)[0]
    plain_bias = not n.has(2) or (n.get("beta", 1) == 1 and n.shape(2) == (features,))
    return Linear(out_features=features, use_bias=n.has(2)) if plain_bias and features != 0 else None


def _matrices(n: Call) -> list[Shape]:
    """The two operands' shapes, after the transposes that the operator does."""
    shapes = []
    for side, shape in zip("AB", (n.shape(0), n.shape(place_of(n, "weight"))), strict=True):
        if n.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        shapes.append((*shape[:-2], *shape[-2:][::-1]) if n.get(f"trans{side}") else shape)
    return shapes


@shape_rule(f"{_GEMMS} {_PRODUCTS}")
def _product_shape(n: Call) -> TensorType:
    a, b = _matrices(n)
    if n.type.endswith("Gemm") and (len(b) != 2 or (len(a) != 2 and n.opset < 29)):
        raise Error(f"Gemm multiplies two matrices, but the operands have {len(a)} and {len(b)} dimensions")
    shape = Matmul().infer_shape(n.sizes, a, b)
    if n.type == "Gemm" and n.has(2):
        n.sizes.broadcast_to(n.shape(2), shape, "the bias")
    if n.type in ("MatMulInteger", "MatMulInteger16"):
        return TensorType(shape, "int32")
    if "y_zero" in names_of(n.kind):  # without it, QGemm does not quantize its result
        return n.like(shape, zero) if n.has(zero := place_of(n, "y_zero")) else TensorType(shape, "float32")
    return n.like(shape, place_of(n, "x_scale"))


@mac_rule(f"{_GEMMS} {_PRODUCTS}")
def _product_macs(n: Call, y: Shape) -> Dim:
    return product(y) * _matrices(n)[0][-1]


@factor_rule("Gemm")
def _gemm_factors(n: Call) -> Factors:
    a = words(n.rank(0) - 1)
    left = [*a[:-1], "k", *a[-1:]] if n.get("transA") else [*a, "k"]
    right, y = ["n", "k"] if n.get("transB") else ["k", "n"], [*a, "n"]
    bias = y[len(y) - n.rank(2) :] if n.has(2) else []
    return Factors(spec([left, right, bias], [y]), linear=[[0], [1]], bias=[2])


@factor_rule(f"{_PRODUCTS.replace('ms.DynamicQuantizeMatMul', '')} {_PACKED} ms.QGemm")
def _row_factors(n: Call) -> Factors | None:
    """Rows and leading dimensions split. DynamicQuantizeMatMul's do not: it takes a scale from the whole input."""
    terms = [["_"] * len(tensor.shape or ()) for tensor in n.operands]
    by_row = [place for place, name in enumerate(names_of(n.kind)) if name in _BY_ROW and n.has(place)]
    if any(product(n.shape(place)) != 1 for place in by_row):
        return None
    if n.rank(0) < 2 or n.get("transBatchA") or n.get("transBatchB"):
        return None
    if "K" not in n.attributes:
        right = place_of(n, "weight")
        if n.rank(right) < 2 or any(len(term) > 1 for term in terms[right + 1 :]):
            return None
        terms[right] = ["...", "_", "_"]
    terms[0] = ["...", "_", "m"] if n.get("transA") else ["...", "m", "_"]
    return Factors(spec(terms, [["...", "m", "_"]]))


@shape_rule(_PACKED)
def _packed_shape(n: Call) -> TensorType:
    x = n.shape()
    n.sizes.equal(x[-1], n["K"], f"the input has {x[-1]} features but the weight expects {n['K']}")
    return n.like([*x[:-1], n["N"]])


@mac_rule(_PACKED)
def _packed_macs(n: Call, y: Shape) -> Dim:
    return product([*y, n["K"]])


@packing_rule(_PACKED)
def _packed_count(attributes: Mapping[str, Any], stored: Shape, dtype: str) -> Dim:
    return int(attributes["K"]) * int(attributes["N"])


@mac_rule("GroupedMatMul")
def _grouped_macs(n: Call, y: Shape) -> Dim:
    return product(y) * n.shape()[-1]


@mac_rule("ms.MoE")
def _expert_macs(n: Call, y: Shape) -> Dim:
    """Each token goes through `k` experts, and uses each element of their weights once."""
    return product([*y[:-1], n.get("k", 1), sum(product(n.shape(index)[1:]) for index in (2, 4, 6) if n.has(index))])


@shape_rule("ms.MoE ms.QMoE")
def _experts(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@equivalent("Einsum")
def _einsum(n: Call) -> Op:
    return Einsum(equation=n["equation"])
