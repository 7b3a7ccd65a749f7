"""A small MLP-Mixer. Run it to print its graph file: `python examples/mixer.py | ffcli summary -`."""

from pydantic import PositiveInt

from ffcli import Graph, GraphBuilder, ModelConfig, Tensor, to_json


class Config(ModelConfig):
    patches: PositiveInt = 196
    features: PositiveInt = 512
    layers: PositiveInt = 8
    classes: PositiveInt = 1000


def build(config: Config) -> Graph:
    b = GraphBuilder("mixer")
    x = b.input(["batch", config.patches, config.features], name="patches")
    for layer in range(config.layers):
        with b.scope("blocks", layer):
            x = block(b, x, config)
    pooled = b.reduce_mean(b.layer_norm(x, name="norm"), axes=[1], name="pooled")
    return b.build(b.linear(pooled, config.classes, name="head"))


def block(b: GraphBuilder, x: Tensor, config: Config) -> Tensor:
    with b.scope("across_patches"):
        flipped = b.transpose(b.layer_norm(x), [0, 2, 1])
        x = b.add(x, b.transpose(perceptron(b, flipped, config.features // 2), [0, 2, 1]))
    with b.scope("across_features"):
        return b.add(x, perceptron(b, b.layer_norm(x), 4 * config.features))


def perceptron(b: GraphBuilder, x: Tensor, width: int) -> Tensor:
    return b.linear(b.linear(x, width, activation="gelu", name="up"), x.shape[-1], name="down")


if __name__ == "__main__":
    print(to_json(build(Config())), end="")
