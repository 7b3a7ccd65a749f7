"""DLRM, a recommendation model: embedding tables beside a perceptron, joined by concatenation."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import Field

from ffcli import Graph, GraphBuilder, ModelConfig, Tensor
from ffcli_models.parts.config_types import Seed, Size, Sizes

#: A perceptron's widths, that of its input first.
Widths = Annotated[Sizes, Field(min_length=1)]


class Config(ModelConfig):
    batch_size: Size = 64
    embedding_dim: Size = 64
    embedding_bag_size: Size = 1
    #: The rows of each table.
    embedding_size: Sizes = (1_000_000,) * 4
    dense_arch_layer_sizes: Widths = (4, 64, 64)
    #: As in FlexFlow, the first width only scales an initializer: the input is as wide as the features make it.
    over_arch_layer_sizes: Widths = (64, 64, 2)
    seed: Seed = 0


def perceptron(b: GraphBuilder, x: Tensor, widths: Sequence[int], seed: int) -> Tensor:
    """Linear layers with ReLU. The first of `widths` is the input's."""
    for index, (before, after) in enumerate(pairwise(widths)):
        initializers = {
            "weight": {"type": "normal", "std": math.sqrt(2 / (before + after)), "seed": seed},
            "bias": {"type": "normal", "std": math.sqrt(2 / after), "seed": seed},
        }
        x = b.linear(x, after, activation="relu", initializers=initializers, name=str(index))
    return x


def sparse_feature(b: GraphBuilder, rows: int, config: Config) -> Tensor:
    """An input of indices, and the sum of their embeddings."""
    indices = b.input([config.batch_size, config.embedding_bag_size], "int64", name="indices")
    bound = math.sqrt(1 / rows)
    initializers = {"weight": {"type": "uniform", "low": -bound, "high": bound, "seed": config.seed}}
    bags = b.embedding(
        indices, rows, config.embedding_dim, aggregation="sum", dtype="float16", initializers=initializers
    )
    return b.cast(bags, "float32")


def build(config: Config) -> Graph:
    """From dense and sparse features to a prediction."""
    b = GraphBuilder("dlrm")
    x = b.input([config.batch_size, config.dense_arch_layer_sizes[0]], name="dense_input")
    with b.scope("dense_arch"):
        features = [perceptron(b, x, config.dense_arch_layer_sizes, config.seed)]
    for index, rows in enumerate(config.embedding_size):
        with b.scope("sparse", index):
            features.append(sparse_feature(b, rows, config))
    x = b.concat(features, axis=1, name="interaction")
    with b.scope("over_arch"):
        return b.build(perceptron(b, x, config.over_arch_layer_sizes, config.seed))
