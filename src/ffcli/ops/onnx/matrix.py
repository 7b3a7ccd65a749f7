"""Matrix products: plain, fused and quantized."""

from __future__ import annotations

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.tensor import Shape, TensorType
from ffcli.ops.einsum import Einsum
from ffcli.ops.matrix import Linear, Matmul
from ffcli.ops.onnx.call import Call, equivalent, factor_rule, mac_rule, shape_rule
from ffcli.ops.onnx.uses import DATA, QUANTIZATION, SETTING, WEIGHT, declare_uses

_GEMMS = "Gemm ms.FusedGemm ms.QGemm"
_PRODUCTS = (
    "MatMulInteger QLinearMatMul ms.MatMulInteger16 ms.MatMulIntegerToFloat ms.DynamicQuantizeMatMul "
    "ms.FusedMatMul ms.TransposeMatMul ms.GemmFastGelu"
)
_PACKED = "ms.MatMulNBits ms.MatMulBnb4"
#: The places of the scales and zero points that may have an entry for each row.
_OF_THE_LEFT = {"MatMulInteger": (2,), "QLinearMatMul": (1, 2, 6, 7), "MatMulIntegerToFloat": (2, 4)}

declare_uses("MatMul Gemm ms.FusedGemm ms.FusedMatMul ms.GemmFastGelu", DATA, WEIGHT, WEIGHT)
declare_uses("MatMulInteger ms.MatMulBnb4", DATA, WEIGHT, SETTING, SETTING)
declare_uses("QLinearMatMul", DATA, *QUANTIZATION, WEIGHT, *QUANTIZATION, *QUANTIZATION)
declare_uses("ms.QGemm", DATA, *QUANTIZATION, WEIGHT, *QUANTIZATION, WEIGHT, *QUANTIZATION)
declare_uses("ms.DynamicQuantizeMatMul", DATA, WEIGHT, *QUANTIZATION, WEIGHT)
declare_uses("ms.MatMulIntegerToFloat", DATA, WEIGHT, *[SETTING] * 4, WEIGHT)
declare_uses("ms.MatMulNBits", DATA, WEIGHT, *QUANTIZATION, SETTING, WEIGHT)
declare_uses("ms.QMoE", DATA, DATA, *[WEIGHT, SETTING, WEIGHT] * 3, *[SETTING] * 3)


@equivalent("Gemm")
def linear(n: Call) -> Op | None:
    if n.get("transA") or n.get("alpha", 1) != 1 or (n.rank(0) != 2 and n.opset < 29) or n.rank(1) != 2:
        return None
    if not n.get("transB"):
        return None if n.has(2) else Matmul()
    features = n.shape(1)[0]
    plain_bias = not n.has(2) or (n.get("beta", 1) == 1 and n.shape(2) == (features,))
    return Linear(out_features=features, use_bias=n.has(2)) if plain_bias and features != 0 else None


def _right(n: Call) -> int:
    """The place of the right-hand matrix, which in some operators follows the left one's scale and zero point."""
    return 3 if n.type in ("QLinearMatMul", "QGemm") else 1


def _matrices(n: Call) -> list[Shape]:
    """The two operands' shapes, after the transposes that the operator does."""
    shapes = []
    for side, shape in zip("AB", (n.shape(0), n.shape(_right(n))), strict=True):
        if n.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        shapes.append((*shape[:-2], *shape[-2:][::-1]) if n.get(f"trans{side}") else shape)
    return shapes


@shape_rule(f"{_GEMMS} {_PRODUCTS}")
def product_shape(n: Call) -> TensorType:
    a, b = _matrices(n)
    if n.type.endswith("Gemm") and (len(b) != 2 or (len(a) != 2 and n.opset < 29)):
        raise Error(f"Gemm multiplies two matrices, but the operands have {len(a)} and {len(b)} dimensions")
    shape = Matmul().infer_shape(n.sizes, a, b)
    if n.type == "Gemm" and n.has(2):
        n.sizes.broadcast(shape, n.shape(2))
    match n.type:
        case "MatMulInteger" | "MatMulInteger16":
            return TensorType(shape, "int32")
        case "QGemm":
            return n.like(shape, 8) if n.has(8) else TensorType(shape, "float32")
    return n.like(shape, {"QLinearMatMul": 7, "MatMulIntegerToFloat": 2}.get(n.type, 0))


@mac_rule(f"{_GEMMS} {_PRODUCTS}")
def product_macs(n: Call, y: Shape) -> Dim:
    return product(y) * _matrices(n)[0][-1]


@factor_rule("Gemm")
def gemm_factors(n: Call) -> Factors:
    a = words(n.rank(0) - 1)
    left = [*a[:-1], "k", *a[-1:]] if n.get("transA") else [*a, "k"]
    right, y = ["n", "k"] if n.get("transB") else ["k", "n"], [*a, "n"]
    bias = y[len(y) - n.rank(2) :] if n.has(2) else []
    return Factors(spec([left, right, bias], [y]), linear=[[0], [1]], bias=[2])


@factor_rule(f"{_PRODUCTS.replace('ms.DynamicQuantizeMatMul', '')} {_PACKED} ms.QGemm")
def row_factors(n: Call) -> Factors | None:
    """Rows and leading dimensions split. DynamicQuantizeMatMul's do not: it takes a scale from the whole input."""
    terms = [["_"] * len(tensor.shape or ()) for tensor in n.operands]
    per_row = any(n.has(place) and product(n.shape(place)) != 1 for place in _OF_THE_LEFT.get(n.type, ()))
    if per_row or n.rank(0) < 2 or n.get("transBatchA") or n.get("transBatchB"):
        return None
    if "K" not in n.attributes:
        if n.rank(_right(n)) < 2 or any(len(term) > 1 for term in terms[_right(n) + 1 :]):
            return None
        terms[_right(n)] = ["...", "_", "_"]
    terms[0] = ["...", "_", "m"] if n.get("transA") else ["...", "m", "_"]
    return Factors(spec(terms, [["...", "m", "_"]]))


@shape_rule(_PACKED)
def packed_shape(n: Call) -> TensorType:
    x = n.shape()
    n.sizes.equal(x[-1], n["K"], f"the input has {x[-1]} features but the weight expects {n['K']}")
    return n.like([*x[:-1], n["N"]])


@mac_rule(_PACKED)
def packed_macs(n: Call, y: Shape) -> Dim:
    return product([*y, n["K"]])


@mac_rule("GroupedMatMul")
def grouped_macs(n: Call, y: Shape) -> Dim:
    return product(y) * n.shape()[-1]


@mac_rule("ms.MoE")
def expert_macs(n: Call, y: Shape) -> Dim:
    """Each token goes through `k` experts, and uses each element of their weights once."""
    return product([*y[:-1], n.get("k", 1), sum(product(n.shape(index)[1:]) for index in (2, 4, 6) if n.has(index))])


@shape_rule("ms.MoE ms.QMoE")
def experts(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@equivalent("Einsum")
def einsum(n: Call) -> Op:
    return Einsum(equation=n["equation"])
