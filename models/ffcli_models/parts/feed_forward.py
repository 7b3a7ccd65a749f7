"""The second half of a decoder's block: a gated feed-forward network, or a mixture of experts with its router."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from ffcli import Tensor
from ffcli_models.parts.hugging_face_config import WORD
from ffcli_models.parts.hugging_face_layers import Activation, Builder, activate

#: The activations that the `experts` operator has, and its names for those that it calls otherwise.
ExpertActivation = Annotated[
    Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2", "silu", "swish"], WORD
]
_IN_EXPERTS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Mlp:
    """A gated MLP, such as SwiGLU, with this many hidden features."""

    features: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class Groups:
    """Experts lie in `count` equal groups, and a token's are all in the best `chosen` of them."""

    count: int
    chosen: int
    #: A group is as good as the sum of this many of its best experts.
    best: int


@dataclass(frozen=True, kw_only=True)
class Router:
    """How each token's experts are chosen and weighed."""

    experts: int
    chosen: int
    #: `softmax_of_chosen` ranks the logits themselves, and takes the softmax of those that it keeps.
    scoring: Literal["softmax", "sigmoid", "softmax_of_chosen"] = "softmax"
    #: The chosen experts' scores add up to 1, before they are multiplied by `scale`.
    normalize: bool = False
    scale: float = 1.0
    groups: Groups | None = None
    #: A running statistic that balances the load. It sways the choice, but not the scores.
    correction_bias: bool = False
    bias: bool = False
    single_precision: bool = False
    name: str = "gate"


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, each a gated MLP with this many hidden features."""

    router: Router
    features: int
    activation: ExpertActivation
    #: A network that every token goes through besides.
    shared: Mlp | None = None
    #: More attributes of the `experts` operator.
    attributes: Mapping[str, Any] = field(default_factory=dict)


def mlp(b: Builder, x: Tensor, layer: Mlp) -> Tensor:
    """`down(activation(gate(x)) * up(x))`"""
    gate = b.linear(x, layer.features, use_bias=layer.bias, name="gate_proj")
    up = b.linear(x, layer.features, use_bias=layer.bias, name="up_proj")
    gated = b.mul(activate(b, gate, layer.activation), up, name="gated")
    return b.linear(gated, x.shape[-1], use_bias=layer.bias, name="down_proj")


def mixture(b: Builder, x: Tensor, layer: Mixture) -> Tensor:
    """Each token through the experts that the router picks for it, and through the shared ones."""
    with b.scope(layer.router.name):
        indices, scores = route(b, x, layer.router)
    y = b.experts(
        x,
        indices,
        scores,
        experts=layer.router.experts,
        hidden_features=layer.features,
        hidden_activation=_IN_EXPERTS.get(layer.activation, layer.activation),
        initializers=dict.fromkeys(("gate_proj", "up_proj", "down_proj"), b.normal()),
        name="experts",
        **layer.attributes,
    )
    if layer.shared is None:
        return y
    with b.scope("shared_experts"):
        shared = mlp(b, x, layer.shared)
    return b.add(y, shared, name="combined")


def route(b: Builder, x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """The chosen experts' indices and scores, both `[batch, positions, chosen]`."""
    if router.single_precision:
        x = _widened(b, x)
    weights = [b.weight([router.experts, x.shape[-1]], x.dtype, b.normal(), name="weight")]
    if router.bias:
        weights.append(b.weight([router.experts], x.dtype, b.normal(), name="bias"))
    logits = b.linear(x, weights, router.experts, use_bias=router.bias, name="logits")
    if router.scoring == "softmax_of_chosen":
        kept, indices = b.apply("topk", logits, router.chosen, name="chosen")
        return indices, b.softmax(kept, name="scores")

    ranked = scores = b.apply(router.scoring, _widened(b, logits), name="all_scores")[0]
    if router.correction_bias:
        bias = b.weight(
            [router.experts], scores.dtype, "zero", trainable=False, statistic=True, name="e_score_correction_bias"
        )
        ranked = b.add(scores, bias, name="corrected")
    if router.groups and router.groups.chosen < router.groups.count:
        ranked = _in_best_groups(b, ranked, router.experts, router.groups)
    kept, indices = b.apply("topk", ranked, router.chosen, name="chosen")
    if router.correction_bias:
        kept = b.gather(scores, indices, axis=-1, name="scores")
    if router.normalize:
        total = b.reduce_sum(kept, axes=[-1], keepdims=True, name="total")
        if router.scoring == "sigmoid":  # unlike a softmax's, its largest scores can all round to zero
            total = b.scalar_add(total, 1e-20, name="nonzero_total")
        kept = b.div(kept, total, name="normalized")
    return indices, kept if router.scale == 1 else b.scalar_mul(kept, router.scale, name="scaled")


def _in_best_groups(b: Builder, scores: Tensor, experts: int, groups: Groups) -> Tensor:
    """The scores, with minus infinity for each expert outside a token's best groups."""
    grouped = b.reshape(scores, [*scores.shape[:-1], groups.count, experts // groups.count], name="grouped")
    best = b.apply("topk", grouped, groups.best, name="group_best")[0]
    chosen = b.apply("topk", b.reduce_sum(best, axes=[-1], name="group_scores"), groups.chosen, name="groups")[1]
    numbers = b.constant(value=[[group] for group in range(groups.count)], dtype="int64", name="group_numbers")
    matches = b.equal(b.unsqueeze(chosen, [-2], name="group_row"), numbers, name="group_matches")
    allowed = b.reduce_max(matches, axes=[-1], keepdims=True, name="group_mask")
    barred = b.constant(value="-inf", dtype=scores.dtype, name="barred")
    return b.reshape(b.where(allowed, grouped, barred, name="masked"), scores.shape, name="candidates")


def _widened(b: Builder, x: Tensor) -> Tensor:
    return b.cast(x, "float32", name="float") if x.dtype in ("float16", "bfloat16") else x
