"""The one exception that reaches users, and the messages that every reader needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ffcli.text import listing, quote

if TYPE_CHECKING:
    from pydantic import ValidationError


class Error(Exception):
    """Bad input or a failed check.

    Inner code raises the short cause, and each caller that knows more adds its part with `within`.
    """

    exit_code = 1

    def __init__(self, cause: str, *, hint: str | None = None, details: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.details = list(details)
        self.places: list[str] = []

    def within(self, place: str) -> Error:
        """Put a file, node or attribute in front of the message."""
        self.places.insert(0, place)
        return self

    def __str__(self) -> str:
        lines = [": ".join([*self.places, self.cause]), *self.details]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n  ".join(lines)


class Mismatch(Error):
    """Two sizes that do not go together. The assembler adds where each of them arose."""

    def __init__(self, cause: str, sizes: Sequence[object] = (), *, hint: str | None = None) -> None:
        super().__init__(cause, hint=hint)
        self.sizes = sizes


class CannotRun(Error):
    """A valid model that cannot be executed here."""

    exit_code = 3


class LeaveOut(str):
    """A hint to leave a weight or a shape out. ONNX and V1 have no way to, so their readers drop it."""


class Notice(UserWarning):
    """Something that users should know about a result. The command line prints it on stderr."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Name `place` in any `Error` raised in the block."""
    try:
        yield
    except Error as error:
        error.within(place)
        raise


def cause_of(error: OSError | UnicodeEncodeError) -> str:
    """Why a file could not be used."""
    if isinstance(error, UnicodeEncodeError):
        return f"its name cannot be spelt in this locale's encoding, {error.encoding}; try PYTHONUTF8=1"
    return (error.strerror or str(error)).lower()


def unknown(noun: str, name: str, known: Iterable[str], *, hint: str | None = None) -> Error:
    """The error for a name that is not among `known`, with the nearest one if there is one."""
    from difflib import get_close_matches

    names = list(known)
    cause = f"unknown {noun} {quote(name)}"
    if close := get_close_matches(name[:200], names[:5000], n=1):
        return Error(f"{cause}; did you mean {quote(close[0])}?", hint=hint)
    if hint is None:
        hint = f"expected one of {listing(names, 24)}" if names else f"there is no {noun} here"
    return Error(cause, hint=hint)


def invalid(error: ValidationError, noun: str, known: Iterable[str]) -> Error:
    """Pydantic's complaints as one message. `noun` says what a field is called, and `known` lists them."""
    # A misspelt key is reported as a missing one too, and the spelling is the better clue.
    first = min(error.errors(include_url=False), key=lambda found: found["type"] != "extra_forbidden")
    path = [part for part in first["loc"] if isinstance(part, int) or "[" not in part]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    if first["type"] == "extra_forbidden":
        return unknown(noun, field, known) if len(path) == 1 else Error(f"unknown {noun} {quote(field)}")
    if first["type"] == "missing":
        return Error(f"{noun} {quote(field)} is missing")
    if first["type"] == "value_error":
        cause = str(first["ctx"]["error"])
    else:
        expected = first["msg"].replace("Input should be", "expected").replace("a valid", "a")
        expected = expected.split(", unable to")[0].replace("a integer", "an integer")
        expected = expected.replace("a tuple", "a list").replace("Tuple", "the list")
        expected = re.sub(r"\d{21,}|0\.0{9}\d+", lambda number: f"{float(number[0]):g}", expected)
        cause = f"{expected[0].lower()}{expected[1:]}, found {quote(first['input'])}"
    return Error(f"{noun} {quote(field)}: {cause}" if field else cause)
