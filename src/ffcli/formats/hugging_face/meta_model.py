"""Making one of transformers' models from its configuration, on the meta device, where weights take no memory."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import transformers

from ffcli.builder.config import NoSuchSetting, setting_value
from ffcli.errors import Error, unknown
from ffcli.formats.pytorch.modules import array_of, first_line, quietly
from ffcli.text import listing, quote

#: The most layers that are traced, and the largest buffer whose values are kept.
MAX_LAYERS = 512
MAX_BUFFER_ELEMENTS = 1 << 20

#: Keys that choose kernels, some of which transformers would download and run.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation", "use_kernels", "kernel_config")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers")
#: For a configuration that names no class, the first of these that has one for it.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def meta_model(document: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """The model on the meta device, in evaluation mode."""
    kind = _config_class(document)
    try:
        with quietly():
            config = kind.from_dict(_with_settings(kind, _cleaned(document), settings))
            for part in _parts(config):
                _check_depth(part)
                if hasattr(part, "use_cache"):
                    part.use_cache = False
            model_class = _model_class(config)
            with torch.device("meta"):
                return model_class._from_config(config, dtype=config.dtype or torch.float32).eval()
    except Error:
        raise
    except ImportError as error:  # transformers' message names the library, and on a later line how to install it
        advice = re.search(r"`(pip install [^`]+)`", str(error))
        cause = first_line(error).partition(". ")[0]
        raise Error(f"transformers cannot make a model of it: {cause}", hint=advice and advice[1]) from error
    except Exception as error:
        raise Error(f"transformers cannot make a model of it: {first_line(error)}") from error


def _config_class(document: Mapping[str, Any]) -> Any:
    kind = document.get("model_type")
    if kind is None and (named := _named_class(document.get("architectures"))):
        return named.config_class
    if str(kind).strip().lower() in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[str(kind).strip().lower()]
    hint = "a newer transformers may have it"
    if "auto_map" in document:
        hint = "its code is on the hub, and is never run; build the module yourself, and call ffcli.load(module, ...)"
    error = unknown("model_type", str(kind), transformers.CONFIG_MAPPING.keys(), hint=hint)
    raise error.within(f"transformers {transformers.__version__}")


def _named_class(architectures: Any) -> Any:
    name = architectures[0] if isinstance(architectures, list) and architectures else architectures
    found = getattr(transformers, name.strip(), None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _model_class(config: Any) -> Any:
    if named := _named_class(config.architectures):
        return named
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS] + [transformers.MODEL_MAPPING]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = [found[0] if isinstance(found, tuple) else found for found in classes]
    if config.architectures or not classes:
        hint = f"try {listing(dict.fromkeys(kind.__name__ for kind in classes))}" if classes else None
        raise Error(f"architectures: transformers has no class {quote(config.architectures)}", hint=hint)
    return classes[0]


def _cleaned(value: Any) -> Any:
    """A copy without the keys that choose kernels, and with the infinities that transformers writes as objects."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _cleaned(item) for key, item in value.items() if not any(k in key for k in _KERNEL_KEYS)}


def _with_settings(kind: Any, document: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `--set`. A dotted key reaches into a part, as in `text_config.num_hidden_layers`."""
    if not settings:
        return document
    config = kind.from_dict(copy.deepcopy(document))
    for path, text in settings.items():
        *parts, key = path.split(".")
        # `part` is transformers' object, which has the defaults. `fields` is the same place in the document.
        part, fields = config, document
        for name in parts:
            part = _entry(part, name, path)
            if not isinstance(part, dict | transformers.PreTrainedConfig):
                raise Error(f"configuration key {quote(name)} has no entries")
            fields[name] = fields.get(name) or dict(part if isinstance(part, dict) else part.to_dict())
            fields = fields[name]
        old = _entry(part, key, path)
        new = setting_value(text, isinstance(old, list | tuple)) if isinstance(text, str) else text

        aliases = {"torch_dtype": "dtype"} | getattr(part, "attribute_map", {})
        own_name = aliases.get(key, key)
        for alias, name in aliases.items():
            if name == own_name:
                fields.pop(alias, None)
        fields[own_name] = new
        is_depth = own_name == aliases.get("num_hidden_layers", "num_hidden_layers")
        if is_depth and type(new) is int and 0 < new <= MAX_LAYERS:
            _fit_lists_to_layers(fields, old, new, given=settings)
    return document


def _entry(part: Any, key: str, path: str) -> Any:
    """The value of a key in a configuration or a mapping. `path` is the setting that asks for it."""
    known = part if isinstance(part, dict) else vars(part) | part.attribute_map
    if key not in known or any(word in key for word in _KERNEL_KEYS):
        error = unknown("configuration key", key, (name for name in known if not name.startswith("_")))
        raise NoSuchSetting([path], error.cause, hint=error.hint)
    return part[key] if isinstance(part, dict) else getattr(part, key)


def _fit_lists_to_layers(fields: dict[str, Any], old: int, new: int, given: Mapping[str, Any]) -> None:
    """Lists with an entry for each layer are cut short or repeated, and what names a layer that is gone is dropped."""
    for key, value in fields.items():
        if "layer" not in key or key in given:
            continue
        if isinstance(value, list) and len(value) == old > 0:
            fields[key] = [value[layer % old] for layer in range(new)]
        elif isinstance(value, list) and all(type(layer) is int for layer in value):
            fields[key] = [layer for layer in value if layer < new]
        elif isinstance(value, dict) and all(str(layer).isdecimal() for layer in value):
            fields[key] = {layer: entry for layer, entry in value.items() if int(layer) < new}


def _parts(config: Any) -> Iterator[Any]:
    """A configuration, and those within it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _parts(value)


def _check_depth(config: Any) -> None:
    for key, value in vars(config).items():
        if key in _LAYER_COUNTS and isinstance(value, int) and value > MAX_LAYERS:
            raise Error(f"{key} is {value:,}, past the limit of {MAX_LAYERS} for a model that is traced")


def buffer_values(model: Any) -> dict[str, Any]:
    """The buffers that follow from the configuration, such as rotary frequencies.

    Transformers fills them in when it loads a checkpoint. It is asked to here, twice, over different first contents:
    a buffer that comes out the same both times has been set.
    """
    found = {}
    for path, module in model.named_modules():
        small = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False)
            if name in module._non_persistent_buffers_set and buffer.numel() <= MAX_BUFFER_ELEMENTS
        }
        if not small:
            continue
        outer = [model.get_submodule(".".join(path.split(".")[:depth])) for depth in range(path.count(".") + 1)]
        owners = [owner for owner in outer if isinstance(owner, transformers.PreTrainedModel)]
        first, second = (_initialized(owners[-1], module, small, filling) for filling in (0, 1))
        for name in first.keys() & second.keys():
            if not first[name].is_meta and torch.equal(first[name], second[name]):
                found[f"{path}.{name}".lstrip(".")] = array_of(first[name])
    return found


def _initialized(owner: Any, module: Any, buffers: Mapping[str, Any], filling: int) -> dict[str, Any]:
    blank = {name: torch.full_like(buffer, filling, device="cpu") for name, buffer in buffers.items()}
    with mock.patch.dict(module._buffers, blank), torch.no_grad(), quietly():
        try:
            owner._init_weights(module)
        except Exception:  # the buffers then have no values, which only what needs numbers will miss
            return {}
        return {name: module._buffers[name] for name in buffers}
