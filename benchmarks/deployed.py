"""Models as people deploy them, each with inputs at two sizes: four from the hub, and ten exported here by PyTorch."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Inputs = dict[str, Any]


class Deployed(NamedTuple):
    #: Downloads or exports the model, given a scratch folder.
    file: Callable[[Path], Path]
    #: Inputs, given a batch size and a length.
    inputs: Callable[[int, int], Inputs]


SIZES = ((1, 8), (3, 16))


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _ids(batch: int, length: int) -> Any:
    return np.random.default_rng(length).integers(1, 99, (batch, length))


def _tokens(batch: int, length: int) -> Inputs:
    mask = np.ones((batch, length), np.int64)
    mask[1:, -2:] = 0
    return {"input_ids": _ids(batch, length), "attention_mask": mask}


def _sentences(batch: int, length: int) -> Inputs:
    return _tokens(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def _phonemes(batch: int, length: int) -> Inputs:
    """With no noise, so that two runs can be compared."""
    return {"input": _ids(1, length), "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


def _voiced(batch: int, length: int) -> Inputs:
    return {"input_ids": _ids(1, length), "style": _normal(1, 256) / 10, "speed": np.ones(1, np.float32)}


def _images(batch: int, length: int) -> Inputs:
    return {"pixel_values": _normal(batch, 3, 4 * length, 4 * length)}


def _signals(batch: int, length: int) -> Inputs:
    return {"input_values": _normal(batch, 100 * length)}


def _from_hub(repository: str, name: str) -> Callable[[Path], Path]:
    def download(folder: Path) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, name))

    return download


def _transformer(name: str, **config: Any) -> Callable[[], Any]:
    def make() -> Any:
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**config))

    return make


def _unet() -> Any:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(inputs, outputs, 3), nn.GroupNorm(2, outputs), nn.SiLU())

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down, self.middle, self.out = block(3, 8), block(8, 16), block(32, 4)
            self.up = nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2, groups=2), nn.BatchNorm2d(8))

        def forward(self, pixel_values: Any) -> Any:
            skip = self.down(pixel_values)
            low = self.middle(nn.functional.max_pool2d(skip, 2))
            resized = nn.functional.interpolate(low, size=skip.shape[2:], mode="bilinear")
            return [self.out(torch.cat([skip, self.up(low), resized], 1))]

    return UNet()


def _tagger() -> Any:
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words = nn.Embedding(100, 8)
            self.context = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)
            self.head = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 5))

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            states = self.context(self.words(input_ids))[0] * attention_mask[..., None]
            return [self.head(states.flatten(0, 1)).unflatten(0, input_ids.shape).log_softmax(-1)]

    return Tagger()


def _exported(name: str, make: Callable[[], Any], inputs: Callable[[int, int], Inputs], **options: Any) -> Deployed:
    def export(folder: Path) -> Path:
        import torch

        class First(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = make()

            def forward(self, *tensors: Any) -> Any:
                return self.model(**dict(zip(examples, tensors, strict=True)))[0]

        torch.manual_seed(0)
        examples = {key: torch.tensor(array) for key, array in inputs(2, 12).items()}
        module, path = First().eval(), folder / f"{name}.onnx"
        for key, tensor in module.state_dict().items():  # first values of 0 and 1 would hide a wrong fold
            if tensor.is_floating_point() and tensor.ndim == 1 and "freq" not in key:
                tensor.uniform_(0.5, 1.5) if "weight" in key or "var" in key else tensor.normal_(0, 0.2)
        axes = {0: "batch", 2: "height", 3: "width"} if "pixel_values" in examples else {0: "batch", 1: "length"}
        if options["dynamo"]:
            sizes = {"dynamic_shapes": ((axes,) * len(examples),), "external_data": False, "verbose": False}
        else:
            sizes = {"dynamic_axes": dict.fromkeys(examples, axes)}
        logging.disable(logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                torch.onnx.export(
                    module, tuple(examples.values()), path, input_names=list(examples), **sizes, **options
                )
        finally:
            logging.disable(logging.NOTSET)
        return path

    return Deployed(export, inputs)


_TEXT = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_TEXT, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
_WAVES = {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_conv_pos_embedding_groups": 2}
_UNFOLDED = {"dynamo": False, "do_constant_folding": False}

FROM_THE_HUB = {
    "MiniLM": Deployed(_from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), _sentences),
    "MiniLM, int8": Deployed(_from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), _sentences),
    "Piper": Deployed(
        _from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), _phonemes
    ),
    "Kokoro": Deployed(_from_hub("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), _voiced),
}

EXPORTED_HERE = {
    name: _exported(name, *model, **options)
    for name, *model, options in [
        (
            "ResNet",
            _transformer("ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1]),
            _images,
            {**_UNFOLDED, "opset_version": 13},
        ),
        (
            "MobileNetV2",
            _transformer("MobileNetV2Model", depth_multiplier=0.25, initializer_range=0.3),
            _images,
            {"dynamo": False, "opset_version": 12},
        ),
        ("U-Net", _unet, _images, {**_UNFOLDED, "opset_version": 17}),
        ("LSTM tagger", _tagger, _tokens, {"dynamo": False, "opset_version": 14}),
        ("BERT", _transformer("BertModel", **_TEXT, intermediate_size=48), _tokens, {"dynamo": False}),
        (
            "T5 encoder",
            _transformer("T5EncoderModel", vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
            _tokens,
            {"dynamo": False, "opset_version": 17},
        ),
        (
            "Wav2Vec2",
            _transformer("Wav2Vec2Model", **_TEXT, **_WAVES, intermediate_size=48),
            _signals,
            {"dynamo": False, "opset_version": 14},
        ),
        (
            "ConvNeXt",
            _transformer("ConvNextModel", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
            _images,
            {"dynamo": True},
        ),
        ("GPT-2", _transformer("GPT2LMHeadModel", **_DECODER), _tokens, {"dynamo": True, "optimize": False}),
        (
            "Llama",
            _transformer("LlamaForCausalLM", **_DECODER, intermediate_size=48, num_key_value_heads=2),
            _tokens,
            {"dynamo": True, "opset_version": 23, "optimize": False},
        ),
    ]
}
