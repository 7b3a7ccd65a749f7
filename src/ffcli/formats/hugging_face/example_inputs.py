"""Example inputs for one of transformers' models: text, images, video and audio, alone or together."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ffcli.errors import Error
from ffcli.text import listing

#: The sizes that are traced with. They are unlike each other and any width, so none is mistaken for another.
_EXAMPLE_SIZES = {"batch": 3, "seq": 13}
#: What a model is given where its configuration fixes no size: an image's side in pixels, and a second of speech.
_SIDE = 224
_SAMPLES, _FRAMES, _BINS = 16_000, 100, 80

_TEXT = ("input_ids", "decoder_input_ids")
#: The other half of a dual encoder such as CLIP, by the method that encodes it.
_PAIRED_WITH_TEXT = {"get_image_features": "pixel_values", "get_audio_features": "input_features"}


class Examples(NamedTuple):
    """Keyword arguments for `forward`, and the names of their symbolic sizes."""

    arguments: dict[str, Any]
    axes: dict[str, dict[int, str] | None]


def choices_of_inputs(model: Any) -> list[list[str]]:
    """Sets of inputs to try: those that the whole model needs, the same with text, and then its text alone."""
    parameters = inspect.signature(model.forward).parameters
    main = model.main_input_name
    whole = {main} if isinstance(main, str) else set(main)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            whole.add(name)
    if hasattr(model, "get_text_features"):
        whole.add("input_ids")
        whole.update(name for method, name in _PAIRED_WITH_TEXT.items() if hasattr(model, method))
    if getattr(model.config, "is_encoder_decoder", False):
        whole.add("decoder_input_ids")
    text = {"input_ids"} | (whole & set(_TEXT))

    choices = []
    for wanted in (whole, whole | text, text):
        choice = [name for name in parameters if name in wanted]
        if choice and choice not in choices:
            choices.append(choice)
    return choices


def example_sizes(model: Any) -> dict[str, int]:
    """The batch and the length to trace with.

    Mamba-2's layers cut the sequence into chunks. PyTorch would take one chunk for a constant, and the trace would
    hold only for short sequences, so these get three.
    """
    chunks = [getattr(part, "chunk_size", 0) for part in model.modules() if hasattr(part, "ssm_state_size")]
    return _EXAMPLE_SIZES | {"seq": _EXAMPLE_SIZES["seq"] + 2 * max(chunks, default=0)}


def examples_for(model: Any, names: Sequence[str], fixed: Mapping[str, int]) -> Examples:
    """Tensors for the named inputs, and the flags that ask for one plain forward pass. `fixed` sizes get no symbol."""
    sizes = example_sizes(model) | dict(fixed)
    examples = Examples({}, {})
    for name in names:
        if name in (*_TEXT, "attention_mask"):
            examples.arguments[name] = torch.ones(sizes["batch"], sizes["seq"], dtype=torch.int64)
            examples.axes[name] = {axis: size for axis, size in enumerate(("batch", "seq")) if size not in fixed}
        elif name in _SIGNALS:
            examples.arguments[name] = torch.empty(sizes["batch"], *_SIGNALS[name](model.config), dtype=model.dtype)
            examples.axes[name] = {} if "batch" in fixed else {0: "batch"}
        else:
            hint = "build the module yourself, and call ffcli.load(module, inputs=...)"
            raise Error(f"it takes {listing(names)}, and no example of {name} is known", hint=hint)
    if "use_cache" in inspect.signature(model.forward).parameters:
        examples.arguments["use_cache"], examples.axes["use_cache"] = False, None
    return examples


def _setting(config: Any, part: str, *keys: str, default: Any = None) -> Any:
    """The first of some keys that is set: in the configuration of that part, of the encoder, or of the whole."""
    for holder in (getattr(config, part, None), getattr(config, "encoder", None), config):
        for key in keys:
            if getattr(holder, key, None) is not None:
                return getattr(holder, key)
    return default


def _image(config: Any) -> tuple[int, ...]:
    size = _setting(config, "vision_config", "image_size", "crop_size", default=_SIDE)
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    frames = _setting(config, "vision_config", "num_frames", "frames_per_clip")
    return (*([frames] if frames else []), _setting(config, "vision_config", "num_channels", default=3), height, width)


def _spectrogram(config: Any) -> tuple[int, ...]:
    """Whisper and its relatives take `[bins, frames]`, with exactly two frames for each position."""
    bins = _setting(config, "audio_config", "num_mel_bins")
    positions = _setting(config, "audio_config", "max_source_positions")
    if bins and positions:
        return (bins, 2 * positions)
    if side := _setting(config, "audio_config", "spec_size"):
        return (1, 4 * side, bins)
    features = _setting(
        config, "audio_config", "feature_projection_input_dim", "input_feat_per_channel", "feature_size"
    )
    return (_FRAMES, features or bins or _setting(config, "encoder_config", "num_mel_bins", default=_BINS))


def _waveform(config: Any) -> tuple[int, ...]:
    bins, frames = (_setting(config, "audio_config", key) for key in ("num_mel_bins", "max_length"))
    if bins and frames:  # a spectrogram by another name
        return (frames, bins)
    channels = _setting(config, "audio_config", "audio_channels")
    samples = _setting(config, "audio_config", "sampling_rate", default=_SAMPLES)
    return (channels, samples) if channels else (samples,)


_SIGNALS: dict[str, Callable[[Any], tuple[int, ...]]] = {
    "pixel_values": _image,
    "pixel_values_videos": _image,
    "input_features": _spectrogram,
    "input_values": _waveform,
}
