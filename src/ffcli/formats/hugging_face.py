"""A Hugging Face config.json: read as the settings of a built-in model, or else traced from transformers' class."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, get_args

from ffcli.errors import Error, Notice, within
from ffcli.formats.builtin import build_model, built_in_models
from ffcli.formats.hugging_face_families import (
    FAMILIES,
    HARMLESS,
    NULLABLE,
    TRACED_UNLESS,
    UNSUPPORTED,
    UNSUPPORTED_KINDS,
    Family,
)
from ffcli.formats.json_text import parse_json
from ffcli.ir.dim import Dim
from ffcli.ir.graph import Graph
from ffcli.ops.source import Weight
from ffcli.text import listing, quote

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "pooler_act")


class _NoBuiltIn(Error):
    """What a configuration asks for that transformers has, and no built-in."""


def read_config(
    document: Mapping[str, Any], settings: Mapping[str, Any], dims: Mapping[str, Dim] | None = None
) -> Graph:
    """The model that transformers would make of `document`, with `settings` in place of its keys.

    Its symbols are unbound. `dims` is for code that loops over the sequence, which is traced for that length.
    """
    document, settings = dict(document), dict(settings)
    quantization = document.pop("quantization_config", None)
    if "quantization_config" in settings:
        quantization = _json_or_null(settings.pop("quantization_config"))
    if quantization and not (document.get("dtype") or document.get("torch_dtype")):
        document["dtype"] = "bfloat16"  # as in gpt-oss's files, which name no type for the weights left whole
    try:
        graph = _built_in(*_language_part(document, settings))
    except _NoBuiltIn as reason:
        if not (find_spec("torch") and find_spec("transformers")):
            hint = "it can be traced from transformers' own class: pip install 'ffcli[transformers]'"
            raise Error(reason.cause, hint=hint) from None
        graph = _traced(document, settings, dims or {})
    if quantization:
        from ffcli.formats.hugging_face_quantization import quantized

        return quantized(graph, quantization)
    return graph


def _json_or_null(value: object) -> object:
    if _is_null(value):
        return None
    with within("quantization_config"):
        return parse_json(value.encode()) if isinstance(value, str) else value


def _traced(document: Mapping[str, Any], settings: Mapping[str, Any], dims: Mapping[str, Dim]) -> Graph:
    """With its norms, rotary embeddings, attention and experts each as one operator, as a built-in has them."""
    from ffcli.formats.pytorch.tracing import trace_config
    from ffcli.rewrite.substitute import substitute

    traced = trace_config(document, settings, dims)
    graph = substitute(traced, "recognize")
    # A rewrite drops the weights that nothing reads, but they are parameters all the same.
    idle = [node for node in traced.nodes if isinstance(node.op, Weight) and node.outputs[0].name not in graph.tensors]
    return replace(graph, nodes=(*graph.nodes, *idle))


def _language_part(document: dict[str, Any], settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gemma 3 of 4B and more is published with a vision tower, around a language model that is a built-in."""
    text = document.get("text_config")
    is_whole = document.get("model_type") == "gemma3" and isinstance(text, dict)
    if not is_whole or _architecture(document) not in (None, "Gemma3ForConditionalGeneration"):
        return document, settings
    warnings.warn("reading the language model alone: the vision tower and its projector are left out", Notice, 2)
    shared = {key: document[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in document}
    part = {**shared, **(text or {}), "model_type": "gemma3_text", "architectures": None}
    return part, {key.removeprefix("text_config."): value for key, value in settings.items()}


def _built_in(document: Mapping[str, Any], settings: Mapping[str, Any]) -> Graph:
    family = _family(document)
    name, head = _head(document, family)
    declared = built_in_models()[family.model].load().Config.model_fields
    keys = declared.keys() - {"head", *family.unread}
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
    for key in fields.keys() & set(_ACTIVATION_KEYS) - changes.keys():
        if isinstance(fields[key], str) and fields[key].strip().lower() not in get_args(declared[key].annotation):
            raise _NoBuiltIn(f"{key}: no built-in has the activation {quote(fields[key])}")
    graph = build_model(family.model, {**family.defaults, "head": head, **fields, **changes})
    return graph if "head" in changes else replace(graph, name=name)


def _family(document: Mapping[str, Any]) -> Family:
    kind = document.get("model_type")
    if kind is None:
        name = _architecture(document) or ""
        for family in FAMILIES.values():
            if name.lower() in _classes(family):
                return family
        raise _NoBuiltIn(f"there is no model_type, and the architecture {quote(name)} has no built-in")
    if (word := str(kind).strip().lower()) not in FAMILIES:
        raise _NoBuiltIn(f"the model_type {quote(kind)} has no built-in")
    return FAMILIES[word]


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
        known = listing(known for known, _ in classes.values())
        raise _NoBuiltIn(f"architectures: {quote(name)} has no built-in, as {known} have")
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
        raise _NoBuiltIn("rope_parameters: no built-in has scaling in the layers that have a window")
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
        raise _NoBuiltIn(f"{key} differs by the type of layer, as it does in no built-in of this family")
    kind = str(rope.pop("rope_type", rope.pop("type", "default"))).strip().lower()
    if family.model == "phi3" and kind in ("su", "yarn"):  # LongRoPE's earlier names
        kind = "longrope"
    if kind not in _ROPE_TYPES:
        raise _NoBuiltIn(f"{key}: no built-in has the type {quote(kind)}, only {listing(_ROPE_TYPES)}")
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
    fixed = {**TRACED_UNLESS, **UNSUPPORTED, **family.assumed}
    for key, value in fields.items():
        if value is None or value == family.defaults.get(key) or key in family.harmless or HARMLESS.fullmatch(key):
            continue
        if key in TRACED_UNLESS and value != TRACED_UNLESS[key]:
            raise _NoBuiltIn(f"the key {quote(key)} is {quote(value, 60)}, which no built-in has")
        if value != fixed[key] if key in fixed else value and UNSUPPORTED_KINDS.search(key):
            raise Error(
                f"the key {quote(key)} is {quote(value, 60)}, which changes the architecture, "
                f"but transformers does not read it for {family.prefix}",
                hint=f"add --set {key}=null to read it without, or build the module and call ffcli.load(module, ...)",
            )
        if key not in fixed and value not in (False, [], {}):
            ignored.append(key)
    if ignored:
        text = f"ignoring {listing(map(quote, ignored))}, which transformers does not read for {family.prefix}"
        warnings.warn(text, Notice, 2)
