"""The catalogues' entries, read from the declarations of models and operators."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, get_args, get_origin

import ffcli.ops  # noqa: F401
from ffcli.builder.builtin import built_in_models
from ffcli.ir.op import Op


def describe_model(name: str) -> dict[str, Any]:
    """A built-in's entry in `list-models`, with the defaults of its configuration."""
    module = built_in_models()[name].load()
    return {"name": name, "description": _description(module), "config": module.Config().model_dump(mode="json")}


def describe_operator(kind: type[Op]) -> dict[str, Any]:
    """An operator's entry in `list-ops`."""
    return {
        "name": kind.name,
        "description": _description(kind),
        "family": kind.family,
        "aliases": list(kind.aliases),
        "operands": list(kind.operands),
        "optional_operands": list(kind.optional),
        "variadic": kind.variadic,
        "weights": _weights(kind),
        "attributes": [_attribute(kind, name) for name in kind.model_fields],
    }


def _description(declaration: object) -> str:
    return " ".join(inspect.cleandoc(declaration.__doc__ or "").split())


def _attribute(kind: type[Op], name: str) -> dict[str, Any]:
    field = kind.model_fields[name]
    entry: dict[str, Any] = {"name": name, "required": field.is_required()}
    if not field.is_required():
        entry["default"] = kind.model_construct().model_dump(mode="json", include={name}, exclude_none=True).get(name)
    if choices := list(_choices(field.annotation)):
        entry["choices"] = choices
    return entry


def _choices(annotation: object) -> Iterator[object]:
    """The words that a type allows, however it wraps them."""
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _choices(argument)


def _weights(kind: type[Op]) -> list[str]:
    """Every weight that some setting of the flags and choices gives the operator."""
    if kind.weight_names is Op.weight_names:
        return []
    settings = {
        name: options
        for name, field in kind.model_fields.items()
        if (options := [True, False] if field.annotation is bool else list(_choices(field.annotation)))
    }
    ops = (
        kind.model_construct(None, **dict(zip(settings, values, strict=True))) for values in product(*settings.values())
    )
    return list(dict.fromkeys(name for op in ops for name in op.weight_names()))
