"""The residual network; by default ResNet-50 v1.5, classifying ImageNet."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ffcli import Graph, GraphBuilder, ModelConfig, Tensor
from ffcli_models.parts.family import Family, WeightLayout
from ffcli_models.parts.hugging_face_config import MAX_LAYERS, WORD, DType, Extent, Layers, Width
from ffcli_models.parts.hugging_face_layers import Activation, activate

#: How many times narrower a bottleneck is inside than at its ends.
REDUCTION = 4


class Config(ModelConfig):
    image_size: Extent = (224, 224)
    num_channels: Width = 3
    embedding_size: Width = 64
    hidden_sizes: tuple[Width, ...] = (256, 512, 1024, 2048)
    depths: tuple[Layers, ...] = (3, 4, 6, 3)
    layer_type: Annotated[Literal["bottleneck", "basic"], WORD] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: bool = False
    #: Stride in a bottleneck's first convolution, as in ResNet v1, and not in its second.
    downsample_in_bottleneck: bool = False
    head: Annotated[Literal["image_classification"], WORD] | None = "image_classification"
    num_labels: Width = 1000
    dtype: DType = "float32"

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if len(self.depths) != len(self.hidden_sizes):
            raise ValueError(f"depths lists {len(self.depths)} stages, but hidden_sizes {len(self.hidden_sizes)}")
        if not 1 <= sum(self.depths) <= MAX_LAYERS:
            raise ValueError(f"depths must add up to between 1 and {MAX_LAYERS} blocks")
        if self.layer_type == "bottleneck" and min(self.hidden_sizes) < REDUCTION:
            raise ValueError(f"a bottleneck needs hidden_sizes of at least {REDUCTION}")
        return self


def build(config: Config) -> Graph:
    """From `pixel_values` to logits, or with no head to the feature map and its mean."""
    b = GraphBuilder("resnet50")
    x = b.input(["batch", config.num_channels, *config.image_size], config.dtype, name="pixel_values")
    with b.scope("embedder"):
        x = activate(b, conv_norm(b, x, config.embedding_size, kernel=7, stride=2), config.hidden_act)
        x = b.max_pool(x, kernel=3, stride=2, padding=1, name="pooler")
    for stage, (channels, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
        for layer in range(depth):
            halves = layer == 0 and (stage > 0 or config.downsample_in_first_stage)
            with b.scope("stages", stage, "layers", layer):
                x = block(b, x, channels, 2 if halves else 1, config)
    if config.head is None:
        return b.build(x, b.reduce_mean(x, axes=[2, 3], keepdims=True, name="pooler"))
    return b.build(b.linear(b.reduce_mean(x, axes=[2, 3], name="pooler"), config.num_labels, name="classifier"))


def block(b: GraphBuilder, x: Tensor, channels: int, stride: int, config: Config) -> Tensor:
    """A basic or a bottleneck block, with its shortcut."""
    if config.layer_type == "basic":
        steps = [(channels, 3, stride), (channels, 3, 1)]
    else:
        first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
        steps = [(channels // REDUCTION, 1, first), (channels // REDUCTION, 3, second), (channels, 1, 1)]
    y = x
    for index, step in enumerate(steps):
        with b.scope("layer", index):
            y = conv_norm(b, y, *step)
            if index < len(steps) - 1:
                y = activate(b, y, "relu")  # as in transformers, `hidden_act` is for the ends of blocks
    if stride > 1 or x.shape != y.shape:
        with b.scope("shortcut"):
            x = conv_norm(b, x, channels, 1, stride)
    return activate(b, b.add(x, y, name="residual"), config.hidden_act)


def conv_norm(b: GraphBuilder, x: Tensor, channels: int, kernel: int, stride: int) -> Tensor:
    """A convolution with no bias, and then batch norm."""
    start = {"weight": {"type": "kaiming_normal", "mode": "fan_out", "nonlinearity": "relu"}}
    x = b.conv(x, channels, kernel, stride, padding=kernel // 2, use_bias=False, initializers=start, name="convolution")
    return b.batch_norm(x, name="normalization")


FAMILIES = [
    Family(
        "resnet",
        "ResNet",
        heads={"ForImageClassification": "image_classification", "Model": None},
        defaults={"num_labels": 2},
        weights=WeightLayout(
            base_model="resnet",
            renamed={
                r"^embedder(?!\.embedder)": "embedder.embedder",
                "^stages": "encoder.stages",
                "^classifier": "classifier.1",
            },
        ),
    )
]
