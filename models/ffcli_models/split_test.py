"""A small perceptron that forks and joins twice, from FlexFlow."""

from ffcli import Graph, GraphBuilder, ModelConfig, Tensor
from ffcli_models.parts.config_types import Size
from ffcli_models.parts.flexflow_layers import dense


class Config(ModelConfig):
    batch_size: Size = 8


def fork_and_join(b: GraphBuilder, x: Tensor, features: int) -> Tensor:
    """The sum of two linear layers on one input."""
    return b.relu(b.add(dense(b, x, features, name="left"), dense(b, x, features, name="right")))


def build(config: Config) -> Graph:
    """A linear layer, and then two forks."""
    b = GraphBuilder("split_test")
    x = b.input([config.batch_size, 256], name="input")
    with b.scope("stem"):
        x = b.relu(dense(b, x, 128, name="linear"))
    for index, features in enumerate((64, 32)):
        with b.scope("fork", index):
            x = fork_and_join(b, x, features)
    return b.build(b.softmax(x, name="probabilities"))
