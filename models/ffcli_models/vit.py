"""The vision transformer; by default ViT-Base with patches of 16, classifying ImageNet."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ffcli import Graph, ModelConfig, Tensor
from ffcli_models.parts.config_types import NonNegative, Probability
from ffcli_models.parts.family import Family, WeightLayout
from ffcli_models.parts.hugging_face_config import WORD, DType, Extent, Layers, Positive, Width, check_divides
from ffcli_models.parts.hugging_face_layers import Activation, Builder, activate, dropout, heads, merge_heads, token


class Config(ModelConfig):
    image_size: Extent = (224, 224)
    patch_size: Extent = (16, 16)
    num_channels: Width = 3
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Width = 12
    #: By default, hidden_size // num_attention_heads.
    head_dim: Width | None = None
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Probability = 0.0
    attention_probs_dropout_prob: Probability = 0.0
    layer_norm_eps: Positive = 1e-12
    qkv_bias: bool = True
    head: Annotated[Literal["image_classification", "pooler"], WORD] | None = "image_classification"
    num_labels: Width = 1000
    #: By default, hidden_size.
    pooler_output_size: Width | None = None
    pooler_act: Activation = "tanh"
    dtype: DType = "float32"
    initializer_range: NonNegative = 0.02

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.head_dim is None:
            check_divides("num_attention_heads", self.num_attention_heads, "hidden_size", self.hidden_size)
        if not self.patches:
            raise ValueError(f"patch_size {list(self.patch_size)} is larger than image_size {list(self.image_size)}")
        return self

    @property
    def patches(self) -> int:
        """How many patches an image is cut into."""
        return (self.image_size[0] // self.patch_size[0]) * (self.image_size[1] // self.patch_size[1])


def build(config: Config) -> Graph:
    """From `pixel_values` to what the head gives."""
    b = Builder("vit", config.initializer_range)
    x = embed(b, b.input(["batch", config.num_channels, *config.image_size], config.dtype, name="pixel_values"), config)
    for layer in range(config.num_hidden_layers):
        with b.scope("layers", layer):
            x = block(b, x, config)
    x = b.layer_norm(x, eps=config.layer_norm_eps, name="layernorm")
    match config.head:
        case "image_classification":
            return b.build(b.linear(token(b, x, 0, "cls"), config.num_labels, name="classifier"))
        case "pooler":
            with b.scope("pooler"):
                pooled = b.linear(token(b, x, 0, "cls"), config.pooler_output_size or config.hidden_size, name="dense")
                return b.build(x, activate(b, pooled, config.pooler_act))
    return b.build(x)


def embed(b: Builder, image: Tensor, config: Config) -> Tensor:
    """The class token and then the patches, each with its position added."""
    features, normal = config.hidden_size, b.normal()
    with b.scope("embeddings"):
        with b.scope("patch_embeddings"):
            x = b.conv(image, features, kernel=config.patch_size, stride=config.patch_size, name="projection")
            patches = b.transpose(b.flatten(x, start_axis=2), [0, 2, 1], name="patches")
        cls = b.weight([1, 1, features], config.dtype, normal, name="cls_token")
        x = b.concat([b.broadcast(cls, ["batch", 1, features], name="cls_tokens"), patches], axis=1, name="tokens")
        positions = b.weight([1, 1 + config.patches, features], config.dtype, normal, name="position_embeddings")
        return dropout(b, b.add(x, positions, name="positioned"), config.hidden_dropout_prob)


def block(b: Builder, x: Tensor, config: Config) -> Tensor:
    """Attention and an MLP, each after a layer norm and around a residual."""
    normed = b.layer_norm(x, eps=config.layer_norm_eps, name="layernorm_before")
    x = b.add(x, self_attention(b, normed, config), name="attn_residual")
    normed = b.layer_norm(x, eps=config.layer_norm_eps, name="layernorm_after")
    return b.add(x, feed_forward(b, normed, config), name="mlp_residual")


def self_attention(b: Builder, x: Tensor, config: Config) -> Tensor:
    """Attention with no mask."""
    count = config.num_attention_heads
    features = config.head_dim or config.hidden_size // count
    with b.scope("attention"):
        q, k, v = (heads(b, x, role, count, features, use_bias=config.qkv_bias) for role in "qkv")
        x = b.attention(q, k, v, dropout=config.attention_probs_dropout_prob, name="attention")
        x = b.linear(merge_heads(b, x), config.hidden_size, name="o_proj")
        return dropout(b, x, config.hidden_dropout_prob)


def feed_forward(b: Builder, x: Tensor, config: Config) -> Tensor:
    """The MLP of a block."""
    with b.scope("mlp"):
        x = activate(b, b.linear(x, config.intermediate_size, name="fc1"), config.hidden_act)
        return dropout(b, b.linear(x, config.hidden_size, name="fc2"), config.hidden_dropout_prob)


FAMILIES = [
    Family(
        "vit",
        "ViT",
        heads={"ForImageClassification": "image_classification", "Model": "pooler"},
        defaults={"num_labels": 2},
        weights=WeightLayout(
            base_model="vit",
            renamed_in_checkpoints={
                r"\blayers\.": "encoder.layer.",
                "q_proj": "attention.query",
                "k_proj": "attention.key",
                "v_proj": "attention.value",
                "o_proj": "output.dense",
                r"mlp\.fc1": "intermediate.dense",
                r"mlp\.fc2": "output.dense",
            },
        ),
    )
]
