"""CANDLE Uno, which predicts a tumour's response to drugs: a tower for each cell or drug feature, then a trunk."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from ffcli import Graph, GraphBuilder, ModelConfig, Tensor
from ffcli_models.parts.config_types import MAX_LAYERS, Probability, Size, Sizes

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Config(ModelConfig):
    batch_size: Size = 64
    dense_layers: Sizes = (4192,) * 4
    dense_feature_layers: Sizes = (4192,) * 8
    #: The width of each type of feature.
    feature_shapes: dict[Name, Size] = Field(
        {"dose": 1, "cell.rnaseq": 942, "drug.descriptors": 5270, "drug.fingerprints": 2048}
    )
    #: The type of each input.
    input_features: dict[Name, Name] = Field(
        {
            "dose1": "dose",
            "dose2": "dose",
            "cell.rnaseq": "cell.rnaseq",
            "drug1.descriptors": "drug.descriptors",
            "drug1.fingerprints": "drug.fingerprints",
            "drug2.descriptors": "drug.descriptors",
            "drug2.fingerprints": "drug.fingerprints",
        },
        min_length=1,
        max_length=MAX_LAYERS,
    )
    dropout: Probability = 0.1

    @model_validator(mode="after")
    def _towers_can_be_built(self) -> Self:
        for name, kind in self.input_features.items():
            if kind not in self.feature_shapes:
                raise ValueError(f'input_features gives "{name}" the type "{kind}", which feature_shapes lacks')
        layers = sum(map(has_tower, self.input_features.values())) * len(self.dense_feature_layers)
        if layers > MAX_LAYERS:
            raise ValueError(f"the towers would have {layers:,} layers in all, past the limit of {MAX_LAYERS:,}")
        return self


def has_tower(feature_type: str) -> bool:
    """Whether a feature is encoded before it joins the others."""
    return feature_type.startswith(("cell.", "drug."))


def project(b: GraphBuilder, x: Tensor, features: int, *, name: str, activation: str | None = None) -> Tensor:
    """A linear layer with no bias."""
    initializers = {"weight": "glorot_normal"}
    return b.linear(x, features, use_bias=False, activation=activation, initializers=initializers, name=name)


def perceptron(b: GraphBuilder, x: Tensor, widths: Sequence[int], dropout: float) -> Tensor:
    """Linear layers, each with ReLU and dropout."""
    for index, features in enumerate(widths):
        with b.scope(index):
            x = project(b, x, features, activation="relu", name="dense")
            x = b.dropout(x, dropout) if dropout else x
    return x


def build(config: Config) -> Graph:
    """From the features to one number for each sample."""
    b = GraphBuilder("candle_uno")
    encoded = []
    for name, kind in sorted(config.input_features.items()):  # FlexFlow joins them in the order of their names
        x = b.input([config.batch_size, config.feature_shapes[kind]], name=name)
        with b.scope("tower", name):
            encoded.append(perceptron(b, x, config.dense_feature_layers, config.dropout) if has_tower(kind) else x)
    with b.scope("trunk"):
        x = perceptron(b, b.concat(encoded, axis=1), config.dense_layers, config.dropout)
        return b.build(project(b, x, 1, name="response"))
