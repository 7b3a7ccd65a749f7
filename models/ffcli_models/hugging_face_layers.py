"""The layers that the Hugging Face architectures share."""

from typing import Annotated, Literal

from ffcli import GraphBuilder, Tensor
from ffcli_models.hugging_face_config import WORD, TextConfig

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
    return b.dropout(x, rate, name=name) if rate else x


def heads(b: GraphBuilder, x: Tensor, role: str, count: int, features: int, *, use_bias: bool) -> Tensor:
    """Project `[batch, positions, _]` to `[batch, count, positions, features]`.

    Queries, keys and values each get a layer of their own, since a fused one cannot be sliced by heads.
    """
    x = b.linear(x, count * features, use_bias=use_bias, name=f"{role}_proj")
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


def embed_tokens(b: GraphBuilder, name: str, vocabulary: int, features: int, dtype: str) -> tuple[Tensor, Tensor]:
    """The embeddings of the input `input_ids`, and their table, which a tied head reads again."""
    ids = b.input(["batch", "seq"], "int64", name="input_ids")
    table = b.weight([vocabulary, features], dtype, "normal", name=f"{name}.weight")
    return b.embedding(ids, table, vocabulary, features, dtype=dtype, name=name), table


def text_head(b: GraphBuilder, x: Tensor, table: Tensor, config: TextConfig, token_classifier: str) -> Tensor:
    """What follows a language model's last layer. Families differ in what they call the token classifier."""
    match config.head:
        case "lm":
            inputs = [x, table] if config.tie_word_embeddings else [x]
            return b.linear(inputs, table.shape[0], use_bias=False, name="lm_head")
        case "sequence_classification":  # by the last position, which has seen all the others
            b.assume("seq >= 1")
            return token(b, b.linear(x, config.num_labels, use_bias=False, name="score"), -1, "logits")
        case "token_classification":
            return b.linear(dropout(b, x, config.classifier_dropout), config.num_labels, name=token_classifier)
    return x
