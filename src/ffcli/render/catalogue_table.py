"""The catalogues of models and operators, for the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType

from ffcli.render.terminal import Facts, paragraph


def catalogue_table(entries: Sequence[Mapping[str, Any]]) -> RenderableType:
    parts: list[RenderableType] = []
    for entry in entries:
        facts = _model_facts(entry) if "config" in entry else _operator_facts(entry)
        title, description = paragraph(entry["name"], "bold cyan"), Facts([("", entry["description"])])
        parts += ["", title, description, Facts([(label, text) for label, text in facts if text], indent=2)]
    return Group(*parts[1:])


def _model_facts(entry: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    settings = []
    for key, value in entry["config"].items():
        pairs = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) and value else {key: value}
        settings += [f"{name}={_typed(default)}" for name, default in pairs.items()]
    yield "--set", " ".join(settings)


def _operator_facts(entry: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    operands = [*entry["operands"], *["..."] * entry["variadic"], *(f"[{name}]" for name in entry["optional_operands"])]
    attributes = entry["attributes"]
    choices = [f"{a['name']}={'|'.join(map(_typed, a['choices']))}" for a in attributes if "choices" in a]
    yield "operands", ", ".join(operands)
    yield "weights", ", ".join(entry["weights"])
    yield "required", ", ".join(a["name"] for a in attributes if a["required"])
    yield "defaults", ", ".join(f"{a['name']}={_typed(a['default'])}" for a in attributes if not a["required"])
    yield "choices", ", ".join(choices)
    yield "aliases", ", ".join(entry["aliases"])


def _typed(value: object) -> str:
    """A value as one would type it, with no space for a line to break at."""
    if isinstance(value, dict) and "type" in value:
        return _typed(value["type"])
    return value if isinstance(value, str) and value else json.dumps(value, separators=(",", ":"))
