"""The base of a model's configuration, and how `--set` changes one."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_origin

from ffcli.errors import Error, unknown
from ffcli.ir.fields import Record
from ffcli.text import quote


class NoSuchSetting(Error):
    """Settings that a model has no key for, though another model given with it may."""

    def __init__(self, keys: Sequence[str], cause: str, *, hint: str | None) -> None:
        super().__init__(cause, hint=hint)
        self.keys = keys


class ModelConfig(Record):
    """A model's settings: subclass it, and give each field a type and a default."""

    def updated(self, settings: Mapping[str, Any]) -> Self:
        """A validated copy with some keys changed. Text is read as typed on a command line.

        A list may be JSON or items with commas between them, and `key.entry` sets one entry of a mapping.
        """
        fields = dict(vars(self))
        for path, value in settings.items():
            key, _, entry = path.partition(".")
            if key not in fields:
                error = unknown("configuration key", key, fields)
                raise NoSuchSetting([path], error.cause, hint=error.hint)
            if entry and not isinstance(fields[key], Mapping):
                raise Error(f"configuration key {quote(key)} has no entries")
            listed = get_origin(type(self).model_fields[key].annotation) in (tuple, list)
            value = setting_value(value, listed) if isinstance(value, str) else value
            fields[key] = {**fields[key], entry: value} if entry else value
        return self.parse(fields, "configuration key")


def setting_value(text: str, listed: bool) -> Any:
    """A setting as typed on a command line."""
    text = text.strip()
    if listed and not text.startswith("["):
        return [setting_value(item, False) for item in text.split(",") if item.strip()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text.lower() == "none" else text
