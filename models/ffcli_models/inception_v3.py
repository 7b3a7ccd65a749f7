"""Inception v3 on 299 x 299 images, with its auxiliary classifier, as FlexFlow builds it."""

from typing import NamedTuple

from ffcli import Graph, GraphBuilder, ModelConfig, Tensor
from ffcli_models.parts.config_types import Size
from ffcli_models.parts.flexflow_layers import KAIMING_NORMAL, dense

WIDE_3, TALL_3, WIDE_7, TALL_7 = (1, 3), (3, 1), (1, 7), (7, 1)


class Config(ModelConfig):
    batch_size: Size = 32
    num_classes: Size = 1000
    aux_logits: bool = True


class Conv(NamedTuple):
    """A convolution with batch norm and ReLU. Padding keeps the size, and a strided one has none."""

    channels: int
    kernel: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True


def branch(b: GraphBuilder, x: Tensor, name: str, *convs: Conv) -> Tensor:
    """A chain of convolutions."""
    for index, (channels, kernel, stride, padded) in enumerate(convs):
        window = (kernel, kernel) if isinstance(kernel, int) else kernel
        padding = [size // 2 if padded and stride == 1 else 0 for size in window]
        with b.scope(name, index):
            x = b.conv(x, channels, window, stride, padding, use_bias=False, initializers={"weight": KAIMING_NORMAL})
            x = b.batch_norm(x, activation="relu", name="norm")
    return x


def pooled(b: GraphBuilder, x: Tensor, channels: int) -> Tensor:
    """The branch that averages, and then mixes channels."""
    return branch(b, b.avg_pool(x, 3, stride=1, padding=1), "pooled", Conv(channels))


def stem(b: GraphBuilder, x: Tensor) -> Tensor:
    """From the image to a grid of 35 x 35."""
    x = branch(b, x, "first", Conv(32, 3, stride=2), Conv(32, 3, padded=False), Conv(64, 3))
    x = branch(b, b.max_pool(x, 3, stride=2), "second", Conv(80), Conv(192, 3, padded=False))
    return b.max_pool(x, 3, stride=2)


def inception_a(b: GraphBuilder, x: Tensor, pool_channels: int) -> Tensor:
    """A block on the grid of 35 x 35."""
    return b.concat(
        branch(b, x, "1x1", Conv(64)),
        branch(b, x, "5x5", Conv(48), Conv(64, 5)),
        branch(b, x, "3x3_twice", Conv(64), Conv(96, 3), Conv(96, 3)),
        pooled(b, x, pool_channels),
        axis=1,
    )


def inception_b(b: GraphBuilder, x: Tensor) -> Tensor:
    """Reduces the grid to 17 x 17."""
    return b.concat(
        branch(b, x, "3x3", Conv(384, 3, stride=2)),
        branch(b, x, "3x3_twice", Conv(64), Conv(96, 3), Conv(96, 3, stride=2)),
        b.max_pool(x, 3, stride=2),
        axis=1,
    )


def inception_c(b: GraphBuilder, x: Tensor, channels: int) -> Tensor:
    """A block on the grid of 17 x 17, with each 7 x 7 convolution factored into two."""
    narrow, wide, tall = Conv(channels), Conv(channels, WIDE_7), Conv(channels, TALL_7)
    return b.concat(
        branch(b, x, "1x1", Conv(192)),
        branch(b, x, "7x7", narrow, wide, Conv(192, TALL_7)),
        branch(b, x, "7x7_twice", narrow, tall, wide, tall, Conv(192, WIDE_7)),
        pooled(b, x, 192),
        axis=1,
    )


def inception_d(b: GraphBuilder, x: Tensor) -> Tensor:
    """Reduces the grid to 8 x 8."""
    return b.concat(
        branch(b, x, "3x3", Conv(192), Conv(320, 3, stride=2)),
        branch(b, x, "7x7x3", Conv(192), Conv(192, WIDE_7), Conv(192, TALL_7), Conv(192, 3, stride=2)),
        b.max_pool(x, 3, stride=2),
        axis=1,
    )


def inception_e(b: GraphBuilder, x: Tensor) -> Tensor:
    """A block on the grid of 8 x 8, whose branches fork again."""

    def forked(name: str, *convs: Conv) -> Tensor:
        with b.scope(name):
            y = branch(b, x, "shared", *convs)
            return b.concat(branch(b, y, "1x3", Conv(384, WIDE_3)), branch(b, y, "3x1", Conv(384, TALL_3)), axis=1)

    return b.concat(
        branch(b, x, "1x1", Conv(320)),
        forked("3x3", Conv(384)),
        forked("3x3_twice", Conv(448), Conv(384, 3)),
        pooled(b, x, 192),
        axis=1,
    )


def auxiliary_head(b: GraphBuilder, x: Tensor, classes: int) -> Tensor:
    """The classifier that reads the grid of 17 x 17."""
    x = branch(b, b.avg_pool(x, 5, stride=3), "features", Conv(128), Conv(768, 5, padded=False))
    return dense(b, b.flatten(b.max_pool(x, 1)), classes, name="logits")


def head(b: GraphBuilder, x: Tensor, classes: int) -> Tensor:
    """Global pooling and the classifier."""
    x = b.flatten(b.dropout(b.avg_pool(x, 8, stride=1), 0.5))
    return b.softmax(dense(b, x, classes, name="logits"), name="probabilities")


def build(config: Config) -> Graph:
    """From a batch of images to class probabilities, and the auxiliary logits if they are asked for."""
    b = GraphBuilder("inception_v3")
    x = b.input([config.batch_size, 3, 299, 299], name="input")
    with b.scope("stem"):
        x = stem(b, x)
    for index, pool_channels in enumerate((32, 64, 64)):
        with b.scope("inception_a", index):
            x = inception_a(b, x, pool_channels)
    with b.scope("inception_b"):
        x = inception_b(b, x)
    for index, channels in enumerate((128, 160, 160, 192)):
        with b.scope("inception_c", index):
            x = inception_c(b, x, channels)
    with b.scope("auxiliary"):
        auxiliary = [auxiliary_head(b, x, config.num_classes)] if config.aux_logits else []
    with b.scope("inception_d"):
        x = inception_d(b, x)
    for index in range(2):
        with b.scope("inception_e", index):
            x = inception_e(b, x)
    with b.scope("head"):
        return b.build(head(b, x, config.num_classes), *auxiliary)
