"""A Hugging Face config.json: read as the settings of a built-in model, or else traced from transformers' class."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from ffcli.errors import Error, within
from ffcli.formats.hugging_face.built_in import NoBuiltIn, build_from_config, is_null
from ffcli.formats.json_text import parse_json
from ffcli.ir.dim import Dim
from ffcli.ir.graph import Graph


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
        graph = build_from_config(document, settings)
    except NoBuiltIn as reason:
        if not (find_spec("torch") and find_spec("transformers")):
            hint = "it can be traced from transformers' own class: pip install 'ffcli[transformers]'"
            raise Error(reason.cause, hint=hint) from None
        graph = _traced(document, settings, dims or {})
    if quantization:
        from ffcli.formats.hugging_face.quantization import quantized

        return quantized(graph, quantization)
    return graph


def _json_or_null(value: object) -> object:
    if is_null(value):
        return None
    with within("quantization_config"):
        return parse_json(value.encode()) if isinstance(value, str) else value


def _traced(document: Mapping[str, Any], settings: Mapping[str, Any], dims: Mapping[str, Dim]) -> Graph:
    """The trace, with its norms, rotary embeddings, attention and experts each one operator, as in a built-in."""
    from ffcli.formats.hugging_face.tracing import trace_config
    from ffcli.rewrite.substitute import substitute, with_lost_weights

    traced = trace_config(document, settings, dims)
    return with_lost_weights(substitute(traced, "recognize"), traced)
