"""A mixture of experts: many feed-forward networks, of which each token goes through a few."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.dtype import is_float, is_integer
from ffcli.ir.factors import Factors
from ffcli.ir.fields import ANY_CASE, Count, Finite, Positive
from ffcli.ir.initializer import Zero, bias_default
from ffcli.ir.op import Op, WeightSpec, make_op, need_rank, same_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, np, torch

#: Each weight's factors: experts, hidden features, and the tokens' features, which stay whole.
_WEIGHT_FACTORS = {
    "gate_proj": "e h _",
    "up_proj": "e h _",
    "down_proj": "e _ h",
    "gate_proj_bias": "e h",
    "up_proj_bias": "e h",
    "down_proj_bias": "e _",
}


class Experts(Op):
    """For each token, the sum over its chosen experts of `score * down(activation(gate(token)) * up(token))`.

    `indices` and `scores` are `[..., chosen]`. An index that names no expert adds nothing.
    """

    name = "experts"
    aliases = ("moe", "mixture_of_experts")
    family = "matrix"
    operands = ("input", "indices", "scores")

    experts: Count
    hidden_features: Count
    hidden_activation: Annotated[Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"], ANY_CASE] = "silu"
    #: Without a gate, an expert is `down(activation(up(token)))`.
    gated: bool = True
    use_bias: bool = False
    #: The activation becomes `activation(alpha * x) / alpha`, which for silu is `x * sigmoid(alpha * x)`.
    alpha: Positive = 1.0
    #: The activation's input is held below this, and the other half of a gated expert within it on both sides.
    limit: Positive | None = None
    #: Added to that other half.
    up_offset: Finite = 0.0

    def weight_names(self) -> tuple[str, ...]:
        matrices = ("gate_proj", "up_proj", "down_proj") if self.gated else ("up_proj", "down_proj")
        return (*matrices, *(f"{name}_bias" for name in matrices)) if self.use_bias else matrices

    def weights(self, x: Shape, indices: Shape, scores: Shape) -> list[WeightSpec]:
        need_rank(x, 1)
        specs = []
        for name in self.weight_names():
            inputs, outputs = (self.hidden_features, x[-1]) if "down" in name else (x[-1], self.hidden_features)
            if name.endswith("bias"):
                specs.append(WeightSpec(name, (self.experts, outputs), Zero()))
            else:  # PyTorch's default for a linear layer, whose fan in the stacked shape would not tell
                specs.append(WeightSpec(name, (self.experts, outputs, inputs), bias_default(inputs)))
        return specs

    def infer_shape(self, sizes: Sizes, x: Shape, indices: Shape, scores: Shape, *weights: Shape) -> Shape:
        if not len(x) == len(indices) == len(scores):
            raise Error("the input is [..., features], and the indices and the scores must both be [..., chosen]")
        for axis, (tokens, routed) in enumerate(zip(x[:-1], indices, strict=False)):
            sizes.equal(tokens, routed, f"along axis {axis} there are {tokens} tokens but indices for {routed}")
        for axis, (routed, scored) in enumerate(zip(indices, scores, strict=True)):
            sizes.equal(routed, scored, f"along axis {axis} there are {routed} indices but {scored} scores")
        return x

    def infer_dtype(self, x: str, indices: str, scores: str, *weights: str) -> str:
        if not is_integer(indices):
            raise Error(f"the indices must be integers, but are {indices}", hint='give them the dtype "int64"')
        if not (is_float(x) and is_float(scores)):
            raise Error(f"the input and the scores must be floating-point numbers, but are {x} and {scores}")
        return same_dtype(x, *weights)

    def factors(self, *operands: TensorType) -> Factors:
        weights = ", ".join(_WEIGHT_FACTORS[name] for name in self.weight_names())
        added_last = [len(operands) - 1] if self.use_bias else []
        return Factors(f"... _, ... _, ... _, {weights} -> ... _", bias=added_last)

    def macs(self, y: Shape, x: Shape, indices: Shape, *rest: Shape) -> Dim:
        return product(indices) * x[-1] * self.hidden_features * (3 if self.gated else 2)

    def activation_op(self) -> Op:
        """The operator that `hidden_activation` names. For relu2 it is relu, which is then squared."""
        if self.hidden_activation == "gelu_tanh":
            return make_op("gelu", {"approximate": "tanh"})
        return make_op(self.hidden_activation.removesuffix("2"))

    def numpy(self, at: LocalShards, x: Array, indices: Array, scores: Array, *weights: Array) -> Array:
        tokens, y = _rows(x), np.zeros_like(_rows(x))
        for number, expert in enumerate(zip(*weights, strict=True), at.operands[3].start[0]):
            rows, places = np.nonzero(_rows(indices) == number)
            results = self._expert(np, at, tokens[rows], expert)
            np.add.at(y, rows, results * _rows(scores)[rows, places, None])
        return y.reshape(x.shape)

    def pytorch(self, at: LocalShards, x: Array, indices: Array, scores: Array, *weights: Array) -> Array:
        tokens, y = _rows(x), torch.zeros_like(_rows(x))
        # An expert that gets no token is run all the same, so that every device has the same gradients to reduce.
        for number, expert in enumerate(zip(*(w.unbind() for w in weights), strict=True), at.operands[3].start[0]):
            rows, places = torch.where(_rows(indices) == number)
            results = self._expert(torch, at, tokens[rows], expert)
            y.index_add_(0, rows, (results * _rows(scores)[rows, places, None]).to(y.dtype))
        return y.reshape(x.shape)

    def _expert(self, library: Any, at: LocalShards, tokens: Array, weights: tuple[Array, ...]) -> Array:
        named = dict(zip(self.weight_names(), weights, strict=True))

        def project(x: Array, name: str) -> Array:
            y = x @ named[name].T
            return y + named[f"{name}_bias"] if self.use_bias else y

        hidden = self._activate(library, at, project(tokens, "gate_proj" if self.gated else "up_proj"))
        if self.gated:
            up = project(tokens, "up_proj")
            if self.limit is not None:
                up = up.clip(-self.limit, self.limit)
            hidden = hidden * (up + self.up_offset if self.up_offset else up)
        return project(hidden, "down_proj")

    def _activate(self, library: Any, at: LocalShards, x: Array) -> Array:
        op = self.activation_op()
        reference = op.numpy if library is np else op.pytorch
        if self.limit is not None:
            x = x.clip(None, self.limit)
        y = reference(at, x) if self.alpha == 1 else reference(at, x * self.alpha) / self.alpha
        return y * y if self.hidden_activation == "relu2" else y


def _rows(x: Array) -> Array:
    """With all but the last axis merged into one."""
    return x.reshape(product(x.shape[:-1]), x.shape[-1])
