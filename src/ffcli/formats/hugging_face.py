"""A Hugging Face config.json, read as the settings of a built-in model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ffcli.errors import Error, Notice, within
from ffcli.formats.builtin import build_model, built_in_models
from ffcli.formats.hugging_face_families import FAMILIES, HARMLESS, NULLABLE, UNSUPPORTED, UNSUPPORTED_KINDS, Family
from ffcli.formats.json_text import parse_json
from ffcli.ir.graph import Graph
from ffcli.text import listing, quote

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


def read_config(document: Mapping[str, Any], settings: Mapping[str, Any]) -> Graph:
    """The model that transformers would make of `document`, with `settings` in place of its keys."""
    fields = dict(document)
    quantization = fields.pop("quantization_config", None)
    if "quantization_config" in settings:
        quantization = _json_or_null(settings["quantization_config"])
    graph = _built_in(fields, {key: value for key, value in settings.items() if key != "quantization_config"})
    if quantization:
        from ffcli.formats.hugging_face_quantization import quantized

        return quantized(graph, quantization)
    return graph


def _json_or_null(value: object) -> object:
    if _is_null(value):
        return None
    with within("quantization_config"):
        return parse_json(value.encode()) if isinstance(value, str) else value


def _built_in(document: Mapping[str, Any], settings: Mapping[str, Any]) -> Graph:
    family = _family(document)
    name, head = _head(document, family)
    keys = built_in_models()[family.model].load().Config.model_fields.keys() - {"head", *family.unread}
    given = _renamed(document, family) | _labels(document)
    if "classifier_dropout" in keys and "hidden_dropout" in given:
        rate = given.pop("hidden_dropout")
        given["classifier_dropout"] = rate if given.get("classifier_dropout") is None else given["classifier_dropout"]
    if "rope_local_base_freq" in keys:
        given = _with_local_rope(given)
    if "rope_scaling" in keys:
        given = _with_rope(given, family)
    if not given.get("use_sliding_window", True) and _all_full(given.get("layer_types")):
        del given["layer_types"]  # it says nothing, and would stand in the way of setting the number of layers
    dropped = [key for key, value in settings.items() if key in given and key not in keys and _is_null(value)]
    _check_the_rest({key: value for key, value in given.items() if key not in keys and key not in dropped}, family)
    fields = {key: value for key, value in given.items() if key in keys and (value is not None or key in NULLABLE)}
    changes = _renamed({key: value for key, value in settings.items() if key not in dropped}, family)
    graph = build_model(family.model, {**family.defaults, "head": head, **fields, **changes})
    return graph if "head" in changes else replace(graph, name=name)


def _family(document: Mapping[str, Any]) -> Family:
    kind = document.get("model_type")
    if kind is None:
        name = _architecture(document) or ""
        for family in FAMILIES.values():
            if name.lower() in _classes(family):
                return family
        raise Error(f"there is no model_type, and the architecture {quote(name)} is not supported", hint=_choices())
    if (word := str(kind).strip().lower()) not in FAMILIES:
        raise Error(f"the model_type {quote(kind)} is not supported", hint=_choices())
    return FAMILIES[word]


def _choices() -> str:
    return f"a config.json can be read for {listing(FAMILIES)}; export another model to ONNX"


def _architecture(document: Mapping[str, Any]) -> str | None:
    names = document.get("architectures")
    name = names[0] if isinstance(names, list) and names else names or None
    if name is not None and not isinstance(name, str):
        raise Error(f"expected architectures to be a list of class names, found {quote(names)}")
    return name and name.strip()


def _classes(family: Family) -> dict[str, tuple[str, str | None]]:
    return {(family.prefix + end).lower(): (family.prefix + end, head) for end, head in family.heads.items()}


def _head(document: Mapping[str, Any], family: Family) -> tuple[str, str | None]:
    """The class's name, and the built-in's `head` for it."""
    classes = _classes(family)
    name = _architecture(document) or next(iter(classes))
    if name.lower() not in classes:
        hint = f"expected one of {listing(known for known, _ in classes.values())}"
        raise Error(f"architectures: {quote(name)} is not supported", hint=hint)
    return classes[name.lower()]


def _renamed(fields: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Under the built-in's names. As in transformers, a family's alias wins, and `dtype` wins over its old name."""
    renamed = {key: value for key, value in fields.items() if key not in (*family.aliases, "torch_dtype")}
    if "torch_dtype" in fields and renamed.get("dtype") is None:
        renamed["dtype"] = fields["torch_dtype"]
    return renamed | {name: fields[alias] for alias, name in family.aliases.items() if alias in fields}


def _labels(document: Mapping[str, Any]) -> dict[str, Any]:
    labels = document.get("id2label")
    if labels is not None and not isinstance(labels, dict | list):
        raise Error(f"expected id2label to be an object, found {quote(labels)}")
    return {"num_labels": len(labels)} if labels and document.get("num_labels") is None else {}


def _with_local_rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    """With Gemma 3's `rope_parameters`, which has an entry for each type of layer, in transformers 4's keys."""
    by_type = fields.get("rope_parameters")
    if not isinstance(by_type, dict) or not by_type.keys() & {"full_attention", "sliding_attention"}:
        return dict(fields)
    result = {**fields, "rope_parameters": by_type.get("full_attention")}
    local = by_type.get("sliding_attention") or {}
    if not isinstance(local, dict) or local.get("rope_type", "default") != "default":
        raise Error("rope_parameters: scaling in the layers that have a window is not supported")
    if "rope_theta" in local:
        result["rope_local_base_freq"] = local["rope_theta"]
    return result


def _with_rope(fields: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """With `rope_parameters` (transformers 5) or `rope_scaling` (4) taken apart into the built-in's keys."""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    if not isinstance(fields.get(key) or {}, dict):
        raise Error(f"expected {key} to be an object, found {quote(fields[key])}")
    rope = {name: value for name, value in (fields.get(key) or {}).items() if value is not None}
    result = {name: value for name, value in fields.items() if name not in ("rope_scaling", "rope_parameters")}
    result |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if any(isinstance(value, dict) for value in rope.values()):
        raise Error(f"{key} differs by the type of layer, which is not supported")
    kind = str(rope.pop("rope_type", rope.pop("type", "default"))).strip().lower()
    if family.model == "phi3" and kind in ("su", "yarn"):  # LongRoPE's earlier names
        kind = "longrope"
    if kind not in _ROPE_TYPES:
        raise Error(f"{key}: the type {quote(kind)} is not supported", hint=f"expected one of {listing(_ROPE_TYPES)}")
    original = result.pop("original_max_position_embeddings", None)
    if original is None and family.model == "phi3":
        original = 4096  # the default of its own key, which wins over the one in rope_parameters
    if original is not None:
        rope["original_max_position_embeddings"] = original
    rope.pop("finetuned", None)  # some YaRN checkpoints note this; transformers does not read it
    if fields.get(key):
        result["rope_scaling"] = None if kind == "default" else rope | {"rope_type": kind}
    return result


def _all_full(layer_types: object) -> bool:
    return isinstance(layer_types, list) and all(kind == "full_attention" for kind in layer_types)


def _is_null(value: object) -> bool:
    return str(value).strip().lower() in ("none", "null")


def _check_the_rest(fields: Mapping[str, Any], family: Family) -> None:
    """Refuse the keys that ask for another architecture, and mention those that might."""
    ignored = []
    fixed = {**UNSUPPORTED, **family.assumed}
    for key, value in fields.items():
        if value is None or value == family.defaults.get(key) or key in family.harmless or HARMLESS.fullmatch(key):
            continue
        if value != fixed[key] if key in fixed else value and UNSUPPORTED_KINDS.search(key):
            raise Error(
                f"the key {quote(key)} is {quote(value, 60)}, which changes the architecture and is not supported",
                hint=f"export the model to ONNX, or add --set {key}=null to read it without",
            )
        if key not in fixed and value not in (False, [], {}):
            ignored.append(key)
    if ignored:
        text = f"ignoring {listing(map(quote, ignored))}, which transformers does not read for {family.prefix}"
        warnings.warn(text, Notice, 2)
