"""One linear layer: the smallest of FlexFlow's models."""

from ffcli import Graph, GraphBuilder, ModelConfig


class Config(ModelConfig):
    """There is nothing to set."""


def build(config: Config) -> Graph:
    """An input and a linear layer."""
    b = GraphBuilder("single_operator")
    x = b.input([8, 16, 12], name="input")
    initializers = {"weight": {"type": "glorot_uniform", "seed": 12}, "bias": "zero"}
    return b.build(b.linear(x, 16, activation="relu", initializers=initializers, name="my_example_operator"))
