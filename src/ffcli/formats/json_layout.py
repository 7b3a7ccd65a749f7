"""The ways in which results are laid out as JSON."""

import json
from collections.abc import Callable, Mapping
from json.encoder import encode_basestring
from typing import Any


class Verbatim(str):
    """JSON text that `indented_json` puts in as it is."""


def one_line(value: object) -> str:
    """A value as JSON on one line, with text that is not ASCII left as it is."""
    return _ENCODER.encode(value)


def layout_json(document: Mapping[str, Any]) -> str:
    """A line for each key, and for each object in a key's list: easy to read, diff and grep."""

    def spell(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(one_line, value)) + "\n  ]"
        if isinstance(value, dict) and value:
            return "{\n    " + ",\n    ".join(f"{one_line(k)}: {one_line(v)}" for k, v in value.items()) + "\n  }"
        return one_line(value)

    return "{\n" + ",\n".join(f"  {one_line(key)}: {spell(value)}" for key, value in document.items()) + "\n}\n"


def indented_json(document: Mapping[str, Any]) -> str:
    """What `json.dumps` gives with `indent=2` and sorted keys, but quicker: a shared object is spelt once."""
    spelt: dict[tuple[int, str], str] = {}

    def spell(value: Any, margin: str) -> str:
        if scalar := _SCALARS.get(type(value)):
            return scalar(value)
        if not value or not isinstance(value, dict | list | tuple):
            return one_line(value)
        if (key := (id(value), margin)) not in spelt:
            inner = margin + "  "
            if isinstance(value, dict):
                ends, items = "{}", [f"{encode_basestring(k)}: {spell(value[k], inner)}" for k in sorted(value)]
            else:
                ends, items = "[]", [spell(item, inner) for item in value]
            spelt[key] = f"{ends[0]}{inner}{f',{inner}'.join(items)}{margin}{ends[1]}"
        return spelt[key]

    return spell(document, "\n") + "\n"


_SCALARS: dict[type, Callable[[Any], str]] = {int: str, Verbatim: str, str: encode_basestring}
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False)
