"""The encoder-decoder Transformer, as FlexFlow builds it: post-norm layers on embedded inputs."""

from ffcli import Graph, GraphBuilder, Tensor
from ffcli_models.parts.config_types import Layers, NonNegative, Probability, Size
from ffcli_models.parts.flexflow_layers import AttentionConfig, dense


class Config(AttentionConfig):
    batch_size: Size = 64
    sequence_length: Size = 512
    num_features: Size = 512
    dim_feedforward: Size = 2048
    num_heads: Size = 8
    num_encoder_layers: Layers = 6
    num_decoder_layers: Layers = 6
    dropout: Probability = 0.1
    layer_norm_eps: NonNegative = 1e-5
    vocab_size: Size = 64


def attention(b: GraphBuilder, query: Tensor, memory: Tensor, config: Config) -> Tensor:
    """Multi-head attention from `query` to `memory`."""
    return b.multi_head_attention(
        query,
        memory,
        memory,
        embed_dim=config.num_features,
        num_heads=config.num_heads,
        kdim=config.head_size,
        vdim=config.head_size,
        dropout=config.dropout,
        use_bias=False,
        name="heads",
    )


def add_and_norm(b: GraphBuilder, left: Tensor, right: Tensor, config: Config) -> Tensor:
    """A residual connection, and then a layer norm."""
    return b.layer_norm(b.add(left, right, name="residual"), eps=config.layer_norm_eps, name="norm")


def feed_forward(b: GraphBuilder, x: Tensor, config: Config) -> Tensor:
    """The MLP, with its residual and layer norm."""
    with b.scope("mlp"):
        hidden = dense(b, x, config.dim_feedforward, activation="relu", name="up")
        hidden = b.dropout(hidden, config.dropout, name="up_dropout")
        y = b.dropout(dense(b, hidden, config.num_features, name="down"), config.dropout, name="down_dropout")
        return add_and_norm(b, x, y, config)


def encoder_layer(b: GraphBuilder, x: Tensor, config: Config) -> Tensor:
    """Self-attention and an MLP."""
    with b.scope("self_attention"):
        x = add_and_norm(b, attention(b, x, x, config), x, config)
    return feed_forward(b, x, config)


def decoder_layer(b: GraphBuilder, x: Tensor, memory: Tensor, config: Config) -> Tensor:
    """Self-attention, attention to the encoder's `memory`, and an MLP."""
    with b.scope("self_attention"):
        x = add_and_norm(b, x, attention(b, x, x, config), config)
    with b.scope("cross_attention"):
        x = add_and_norm(b, x, attention(b, x, memory, config), config)
    return feed_forward(b, x, config)


def build(config: Config) -> Graph:
    """The encoder on `input`, and the decoder on `target`."""
    b = GraphBuilder("transformer")
    shape = [config.batch_size, config.sequence_length, config.num_features]
    memory, x = b.input(shape, name="input"), b.input(shape, name="target")
    for index in range(config.num_encoder_layers):
        with b.scope("encoder", index):
            memory = encoder_layer(b, memory, config)
    for index in range(config.num_decoder_layers):
        with b.scope("decoder", index):
            x = decoder_layer(b, x, memory, config)
    b.softmax(dense(b, x, config.vocab_size, activation="relu", name="logits"), name="probabilities")
    return b.build()  # with no decoder layer, the encoder's result is an output too
