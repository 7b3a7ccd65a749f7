"""Where results and messages go. A file is replaced whole or not at all."""

from __future__ import annotations

import io
import os
import select
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ffcli.errors import Error, cause_of
from ffcli.text import printable

#: The command that makes each kind of file.
_MAKERS = {
    "json": "export-json",
    "dot": "export-dot",
    "svg": "export-svg",
    "png": "export-png",
    "pdf": "export-pdf",
    "html": "export-html",
    "onnx": "export-onnx",
}
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_SYNONYMS = {"gv": "dot", "htm": "html"}


class Form(StrEnum):
    """The values of `--format`."""

    TABLE = "table"
    JSON = "json"


@dataclass(frozen=True)
class Output:
    """Where a command with one format puts its result."""

    path: Path | None

    def emit(self, kind: str, make: Callable[[], str | bytes]) -> None:
        """Write a result of a kind such as "svg". It is made only once the file's name has been checked."""
        check_extension(self.path, kind)
        write(make(), self.path)


@dataclass(frozen=True)
class Report:
    """Where a command with both a table and a JSON form puts its result."""

    path: Path | None
    form: Form

    def emit(self, *, json: Callable[[], str], table: Callable[[], Any]) -> None:
        """Write one of the two. `table` returns anything that rich can draw."""
        if self.form is Form.JSON:
            write(json(), self.path)
            return
        from ffcli.render.terminal import draw

        write(draw(table(), terminal=self.path is None and sys.stdout.isatty()), self.path)


def say(message: str) -> None:
    """Print on stderr. Control characters in users' text are shown, so that the terminal does not obey them."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def check_extension(path: Path | None, kind: str) -> None:
    """Refuse to write one of our formats under the extension of another."""
    extension = path.suffix[1:].lower() if path else ""
    extension = _SYNONYMS.get(extension, extension)
    if extension in _MAKERS and extension != kind:
        advice = "leave out --format table" if kind == "table" and extension == "json" else None
        raise Error(
            f"{path}: the result is {'a table' if kind == 'table' else kind.upper()}, not {extension.upper()}",
            hint=advice or f"use `ffcli {_MAKERS[extension]}`, or another file name",
        )


def write(result: str | bytes, path: Path | None) -> None:
    """Write a result to a file, which is replaced whole or not at all, or with no path to standard output."""
    # The escape for a lone surrogate is also the one that JSON has for it.
    data = result if isinstance(result, bytes) else result.encode("utf-8", "backslashreplace")
    try:
        if path is None:
            _write_stream(data)
        elif str(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file()):
            with path.open("ab") as stream:  # a device, a pipe or an open file, which cannot be replaced
                stream.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except BrokenPipeError:
        raise
    except (OSError, UnicodeEncodeError) as error:
        raise Error(f"{path or 'standard output'}: cannot write: {cause_of(error)}") from None


def prepare_streams() -> None:
    """Make standard output a stream that takes all that is written to it or fails, however the program was started."""
    # Python has None for a closed stream. Messages are then dropped, and a result fails as any other write does.
    if sys.stdout is None:
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    if sys.stderr is None:
        sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    # Under PYTHONUNBUFFERED a write is one system call, which may take only a part. A buffer goes on with the rest.
    if isinstance(getattr(sys.stdout, "buffer", None), io.FileIO):
        encoding, errors = sys.stdout.encoding, sys.stdout.errors
        sys.stdout = os.fdopen(sys.stdout.fileno(), "w", encoding=encoding, errors=errors, closefd=False)


def abandon_stdout() -> None:
    """Python flushes again as it exits, and would report a failure a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _write_stream(data: bytes) -> None:
    rest = memoryview(data)
    while True:
        try:
            rest = rest[sys.stdout.buffer.write(rest) :]
            if not rest:
                sys.stdout.buffer.flush()
                return
        except BlockingIOError as full:  # the program that made the pipe set it not to block
            rest = rest[full.characters_written :]
            select.select([], [sys.stdout], [])
        except OSError:
            abandon_stdout()
            raise


def _replace(path: Path, data: bytes) -> None:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError("the file is read-only")
    draft = path.with_name(f".ffcli-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
