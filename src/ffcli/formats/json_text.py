"""Parsing JSON, with messages that name the cause."""

from __future__ import annotations

import json
import re
from typing import Any

from ffcli.errors import Error
from ffcli.formats.signatures import syntax_of
from ffcli.text import quote

#: How deep a document may nest, its SP tree aside, once it is too deep for Python's own parser.
MAX_DEPTH = 200


class _RepeatedKey(Exception):
    pass


def parse_json(data: bytes) -> Any:
    """The value of a JSON text in any Unicode encoding. Unlike `json.loads`, it refuses a repeated key."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise _not_json(data, error) from None
    except _RepeatedKey:
        raise _repeated_key(data.decode(json.detect_encoding(data), "surrogatepass")) from None
    except ValueError:
        raise Error("a number has too many digits") from None
    except RecursionError:
        return _without_sp_tree(data)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _RepeatedKey
    return result


def _repeated_key(text: str) -> Error:
    """Python's parser does not say where it is, so the text is scanned again for the first repeat."""
    objects: list[set[str]] = []
    for token in re.finditer(r'[{}]|("(?:[^"\\]++|\\.)*+")(\s*:)?', text):
        if token[0] == "{":
            objects.append(set())
        elif token[0] == "}":
            objects.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in objects[-1]:
                break
            objects[-1].add(key)
    line = text.count("\n", 0, token.start()) + 1
    return Error(f"line {line}: the key {quote(key)} is repeated in its object", hint="keep the one that you mean")


def _not_json(data: bytes, error: json.JSONDecodeError | UnicodeDecodeError) -> Error:
    if (syntax := syntax_of(data)) != "json":
        return Error(f"expected JSON, but this looks like {'a zip archive' if syntax == 'pt2' else syntax.upper()}")
    if isinstance(error, UnicodeDecodeError):
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        return Error(f"line {line}: the text is not valid {error.encoding.upper()}", hint="save the file as UTF-8")
    before = error.doc[: error.pos].rstrip()
    if before.endswith(",") and error.doc.startswith(("]", "}"), error.pos):  # as Python reports it from 3.13 on
        error = json.JSONDecodeError("Illegal trailing comma", error.doc, len(before) - 1)
    cause = f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg[0].lower()}{error.msg[1:]}"
    return Error(cause.removesuffix(" at").removesuffix(" starting"), hint=_advice(error))


def _without_sp_tree(data: bytes) -> Any:
    """Parse as a stream, and skip the tree of a V1 file: it is as deep as its graph is long, and is not needed."""
    import ijson

    builder = ijson.ObjectBuilder()
    depth, skipping = 0, False
    try:
        for event, value in ijson.basic_parse(data.decode(json.detect_encoding(data)).encode(), use_float=True):
            depth += event.startswith("start") - event.startswith("end")
            if depth == 0 or (depth == 1 and event == "map_key"):
                skipping = value == "sp_decomposition"
            if not skipping:
                if depth > MAX_DEPTH:
                    raise Error("the JSON is nested too deeply")
                builder.event(event, value)
    except (ijson.JSONError, UnicodeError) as error:
        raise Error(f"not valid JSON: {str(error).splitlines()[0]}") from None
    return builder.value


def _advice(error: json.JSONDecodeError) -> str | None:
    after = error.doc[error.pos :].lstrip()
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments: remove this one"
    if "trailing comma" in error.msg:
        return "remove the trailing comma"
    if after.startswith(("'", "\u201c", "\u201d")):
        return "JSON strings take straight double quotes"
    if after.startswith(("True", "False", "None")):
        return "JSON spells these true, false and null"
    if after.startswith("```"):
        return "remove the Markdown fence (```) around the JSON"
    if "escape" in error.msg:
        return "write a backslash as two"
    if error.msg == "Extra data":
        return "a file holds one JSON value: remove what follows it"
    return None if after and "Unterminated" not in error.msg else "the file ends early: was it cut short?"
