"""The layers that the Hugging Face architectures share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from ffcli import GraphBuilder, Tensor
from ffcli_models.parts.hugging_face_config import WORD, TextConfig

Activation = Annotated[
    Literal[
        "gelu",
        "gelu_new",
        "gelu_fast",
        "gelu_pytorch_tanh",
        "quick_gelu",
        "relu",
        "relu2",
        "silu",
        "swish",
        "sigmoid",
        "tanh",
    ],
    WORD,
]


class Builder(GraphBuilder):
    """Starts layers as transformers does: weights are normal, with a deviation of `initializer_range`, and biases 0."""

    def __init__(self, name: str, initializer_range: float) -> None:
        super().__init__(name)
        self._initializer_range = initializer_range

    def normal(self, scale: float = 1.0) -> dict[str, Any]:
        """The initializer of a weight."""
        return {"type": "normal", "std": self._initializer_range * scale}

    def apply(
        self, op: str, /, *args: Any, initializers: Mapping[str, Any] | None = None, **attrs: Any
    ) -> tuple[Tensor, ...]:
        """Add an operator, with transformers' initializers for any weight that is not given one."""
        usual: dict[str, Any] = {}
        if op in ("linear", "conv", "embedding"):
            usual["weight"] = self.normal()
            if op != "embedding" and attrs.get("use_bias", True):
                usual["bias"] = "zero"
        return super().apply(op, *args, initializers=usual | dict(initializers or {}), **attrs)


def activate(b: GraphBuilder, x: Tensor, activation: Activation, name: str = "act") -> Tensor:
    """The activation that transformers calls by this name."""
    match activation:
        case "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh":
            return b.gelu(x, approximate="tanh", name=name)
        case "quick_gelu":
            return b.mul(x, b.sigmoid(b.scalar_mul(x, 1.702)), name=name)
        case "relu2":
            return b.scalar_pow(b.relu(x), 2, name=name)
    return b.apply(activation, x, name=name)[0]


def dropout(b: GraphBuilder, x: Tensor, rate: float, name: str = "dropout") -> Tensor:
    """Dropout, or no node at all if the rate is 0."""
    return b.dropout(x, rate, name=name) if rate else x


def heads(
    b: GraphBuilder, x: Tensor, role: str, count: int, features: int, *, use_bias: bool, projection: str | None = None
) -> Tensor:
    """Project `[batch, positions, _]` to `[batch, count, positions, features]`.

    Queries, keys and values each get a layer of their own, since a fused one cannot be sliced by heads.
    """
    x = b.linear(x, count * features, use_bias=use_bias, name=projection or f"{role}_proj")
    x = b.reshape(x, [*x.shape[:2], count, features], name=f"{role}_split")
    return b.transpose(x, [0, 2, 1, 3], name=role)


def merge_heads(b: GraphBuilder, x: Tensor) -> Tensor:
    """From `[batch, heads, positions, features]` to `[batch, positions, heads * features]`."""
    batch, count, positions, features = x.shape
    x = b.transpose(x, [0, 2, 1, 3], name="by_position")
    return b.reshape(x, [batch, positions, count * features], name="merged")


def token(b: GraphBuilder, x: Tensor, position: Literal[0, -1], name: str) -> Tensor:
    """The first or the last position of `[batch, positions, features]`."""
    x = b.slice(x, axes=[1], starts=[position], ends=[position + 1 or None], name=f"{name}_slice")
    return b.squeeze(x, [1], name=name)


def embed_tokens(b: Builder, name: str, vocabulary: int, features: int, dtype: str) -> tuple[Tensor, Tensor]:
    """The embeddings of the input `input_ids`, and their table, which a tied head reads again."""
    ids = b.input(["batch", "seq"], "int64", name="input_ids")
    table = b.weight([vocabulary, features], dtype, b.normal(), name=f"{name}.weight")
    return b.embedding(ids, table, vocabulary, features, dtype=dtype, name=name), table


def text_head(
    b: GraphBuilder, x: Tensor, table: Tensor, config: TextConfig, token_classifier: str, token_bias: bool = True
) -> Tensor:
    """What follows a language model's last layer. Families differ in what they call the token classifier."""
    match config.head:
        case "lm":
            inputs = [x, table] if config.tie_word_embeddings else [x]
            return b.linear(inputs, table.shape[0], use_bias=False, name="lm_head")
        case "sequence_classification":  # by the last position, which has seen all the others
            b.assume("seq >= 1")
            return token(b, b.linear(x, config.num_labels, use_bias=False, name="score"), -1, "logits")
        case "token_classification":
            x = dropout(b, x, config.classifier_dropout)
            return b.linear(x, config.num_labels, use_bias=token_bias, name=token_classifier)
    return x
