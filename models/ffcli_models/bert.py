"""BERT's encoder with a vocabulary head, as FlexFlow builds it: on embedded inputs."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ffcli import Graph, GraphBuilder, Tensor
from ffcli_models.parts.config_types import Layers, NonNegative, Probability, Size
from ffcli_models.parts.flexflow_layers import AttentionConfig

Activation = Annotated[Literal["gelu", "relu", "sigmoid", "tanh"], BeforeValidator(lambda word: str(word).lower())]


class Config(AttentionConfig):
    batch_size: Size = 64
    sequence_length: Size = 512
    hidden_size: Size = 768
    dim_feedforward: Size = 3072
    num_heads: Size = 12
    num_encoder_layers: Layers = 12
    vocab_size: Size = 30522
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Probability = 0.1
    attention_probs_dropout_prob: Probability = 0.1
    initializer_range: NonNegative = 0.02
    layer_norm_eps: NonNegative = 1e-12

    @property
    def weight_initializer(self) -> dict[str, Any]:
        std = self.initializer_range
        return {"type": "truncated_normal", "std": std, "low": -2 * std, "high": 2 * std}


def project(b: GraphBuilder, x: Tensor, features: int, config: Config, *, activated: bool, name: str) -> Tensor:
    """A linear layer with BERT's initializers."""
    initializers = {"weight": config.weight_initializer, "bias": "zero"}
    activation = config.hidden_act if activated else None
    return b.linear(x, features, activation=activation, initializers=initializers, name=name)


def self_attention(b: GraphBuilder, x: Tensor, config: Config) -> Tensor:
    """Attention, with its residual and layer norm."""
    with b.scope("self_attention"):
        y = b.multi_head_attention(
            [x, x, x],
            embed_dim=config.hidden_size,
            num_heads=config.num_heads,
            kdim=config.head_size,
            vdim=config.head_size,
            dropout=config.attention_probs_dropout_prob,
            initializers={"weight": config.weight_initializer},
            name="heads",
        )
        return b.layer_norm(b.add(y, x, name="residual"), eps=config.layer_norm_eps, name="norm")


def feed_forward(b: GraphBuilder, x: Tensor, config: Config) -> Tensor:
    """The MLP, with its residual and layer norm."""
    with b.scope("mlp"):
        y = project(b, x, config.dim_feedforward, config, activated=True, name="up")
        y = b.dropout(y, config.hidden_dropout_prob, name="up_dropout")
        y = project(b, y, config.hidden_size, config, activated=False, name="down")
        y = b.dropout(y, config.hidden_dropout_prob, name="down_dropout")
        return b.layer_norm(b.add(x, y, name="residual"), eps=config.layer_norm_eps, name="norm")


def build(config: Config) -> Graph:
    """From embedded tokens to probabilities over the vocabulary."""
    b = GraphBuilder("bert")
    x = b.input([config.batch_size, config.sequence_length, config.hidden_size], name="input")
    for index in range(config.num_encoder_layers):
        with b.scope("encoder", index):
            x = feed_forward(b, self_attention(b, x, config), config)
    logits = project(b, x, config.vocab_size, config, activated=True, name="logits")
    return b.build(b.softmax(logits, name="probabilities"))
