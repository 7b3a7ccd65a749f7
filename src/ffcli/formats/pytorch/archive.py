"""The zip that `torch.export.save` writes: its program, and its tensors, which are read only when they are needed.

NAME/archive_format, archive_version, byteorder
NAME/models/model.json                              the program
NAME/data/weights/model_weights_config.json         the file, type and strides of each parameter
NAME/data/constants/model_constants_config.json     and of each other tensor
NAME/data/sample_inputs/model.pt                    a pickle, which is never opened
"""

from __future__ import annotations

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ffcli.errors import Error, cause_of, within
from ffcli.formats.json_text import parse_json
from ffcli.formats.pytorch.program import Program, StoredTensor, TensorMeta, corrupt, parse_program, parse_tensor_meta
from ffcli.formats.signatures import EXPORT_HINT
from ffcli.ir.arrays import Values
from ffcli.ir.dtype import numpy_dtype
from ffcli.lazy import Array, np
from ffcli.text import listing, quote

#: The most that the program, or a list of tensors, may expand to.
MAX_JSON_BYTES = 2**29
#: How many times its own size a compressed archive may expand to, once that is past `MAX_JSON_BYTES`.
MAX_EXPANSION = 100

_VERSION = b"0"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError, RuntimeError, ValueError)


class Archive:
    """An archive in a file or in memory. The file stays open for as long as a graph's values may be read from it."""

    def __init__(self, source: Path | bytes) -> None:
        with _zip_errors():
            self._zip = zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source))
            size = source.stat().st_size if isinstance(source, Path) else len(source)
        entries = self._zip.infolist()
        expanded = sum(entry.file_size for entry in entries)
        if expanded > max(MAX_JSON_BYTES, MAX_EXPANSION * size):
            raise Error(f"the zip expands to {expanded:,} bytes, past the limit of {MAX_EXPANSION} times its size")
        self._root = _root_of(self._zip.namelist())
        inside = (entry for entry in entries if entry.filename.startswith(self._root))
        self._entries = {entry.filename.removeprefix(self._root): entry for entry in inside}
        self._check_version()
        self._model = self._model_name()

    @property
    def name(self) -> str:
        """The name that the file was saved under."""
        return self._root.strip("/").rpartition("/")[2] or "model"

    def program(self) -> Program:
        """The exported program, parsed."""
        return parse_program(self._json(f"models/{self._model}.json"))

    def tensors(self) -> dict[str, StoredTensor]:
        """Every parameter, buffer and constant, by its name in the module."""
        found = {}
        for folder in ("weights", "constants"):
            config = self._json(f"data/{folder}/{self._model}_{folder}_config.json")
            try:
                for name, payload in config["config"].items():
                    if payload["tensor_meta"] is not None:  # the rest are script objects, which hold no tensor of ours
                        found[name] = self._stored(name, f"data/{folder}/{payload['path_name']}", payload)
            except (AttributeError, KeyError, TypeError, ValueError):
                raise corrupt(f"its list of {folder} does not follow the schema of torch.export") from None
        return found

    def _stored(self, name: str, path: str, payload: Any) -> StoredTensor:
        if payload["use_pickle"]:
            raise Error(
                f"the tensor {quote(name)} is stored as a pickle, which is never opened",
                hint="it is a tensor subclass, as quantization libraries make; export the model with plain tensors",
            )
        tensor = parse_tensor_meta(payload["tensor_meta"])
        if self._entry(path).file_size == 0:  # all tensors on the meta device share one empty file
            return StoredTensor(tensor.requires_grad, None, None)
        return StoredTensor(tensor.requires_grad, (path, tensor), partial(self._array, name, path, tensor))

    def _array(self, name: str, path: str, tensor: TensorMeta) -> Array:
        dtype = numpy_dtype(tensor.dtype)
        data = self._read(path)
        try:
            shape, strides = tensor.example_shape, [stride * dtype.itemsize for stride in tensor.strides]
            if math.prod(shape) * dtype.itemsize > max(MAX_JSON_BYTES, MAX_EXPANSION * len(data)):  # type: ignore[arg-type]
                raise ValueError  # strides of 0 would let a few bytes stand for any number
            return np.ndarray(shape, dtype, data, tensor.offset * dtype.itemsize, strides)  # type: ignore[arg-type]
        except (OverflowError, TypeError, ValueError):
            raise corrupt(f"the {len(data):,} bytes of {quote(name)} do not fit its shape and strides") from None

    def _check_version(self) -> None:
        version = self._read("archive_version", most=64).strip()
        if version != _VERSION:
            found = quote(version.decode(errors="replace"))
            hint = "upgrade ffcli, or export to ONNX"
            raise Error(f"it has version {found} of the archive format, and only version 0 is read", hint=hint)
        if "byteorder" in self._entries and self._read("byteorder", most=64) != b"little":
            raise Error("its tensors are big-endian", hint="save it on a little-endian machine")

    def _model_name(self) -> str:
        programs = [path for path in self._entries if path.startswith("models/") and path.endswith(".json")]
        names = [path.removeprefix("models/").removesuffix(".json") for path in programs]
        if not names:
            hint = "one from AOTInductor has only compiled code; save the exported program with torch.export.save"
            raise Error("the archive holds no exported program", hint=hint)
        if len(names) > 1 and "model" not in names:
            hint = "save the one that you mean with torch.export.save"
            raise Error(f"the archive holds several programs: {listing(map(quote, names))}", hint=hint)
        return "model" if "model" in names else names[0]

    def _json(self, path: str) -> Any:
        data = self._read(path, most=MAX_JSON_BYTES)
        with within(quote(path)):
            return parse_json(data)

    def _entry(self, path: str) -> zipfile.ZipInfo:
        if path in self._entries:
            return self._entries[path]
        if path.endswith("_config.json") and any(
            name.endswith(".pt") and "/weights/" in name for name in self._entries
        ):
            raise _too_old()
        raise corrupt(f"it lacks {quote(path)}")

    def _read(self, path: str, most: float = math.inf) -> bytes:
        entry = self._entry(path)
        if entry.file_size > most:
            raise Error(f"{quote(path)} expands to {entry.file_size:,} bytes, past the limit of {most:,}")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others expand without a bound
            raise corrupt(f"{quote(path)} is compressed in a way that PyTorch does not read")
        with _zip_errors(), self._zip.open(entry) as member:
            return member.read(entry.file_size + 1)


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read it: {cause_of(error)}") from None
    except _ZIP_ERRORS as error:
        hint = "was it cut short? Copy or save it again"
        raise Error(f"the zip cannot be read: {quote(str(error))}", hint=hint) from None


def values_of(tensors: dict[str, StoredTensor]) -> Values:
    """The values of those tensors that have any."""
    return Values(lambda: {name: tensor.read for name, tensor in tensors.items() if tensor.read})


def archive_values(source: Path | bytes) -> Values:
    """The tensors of an archive, by their names in the module."""
    return values_of(Archive(source).tensors())


def _root_of(names: list[str]) -> str:
    """The folder that everything is in. Other zips are named for what they are."""
    marks = [name for name in names if name.rpartition("/")[2] == "archive_format" and "__MACOSX" not in name]
    if marks:
        return min(marks, key=len).removesuffix("archive_format")
    if any(name.endswith("serialized_exported_program.json") for name in names):
        raise _too_old()
    if any(name.endswith("/constants.pkl") for name in names):
        raise Error("this is a TorchScript archive, whose code and pickles are never opened", hint=EXPORT_HINT)
    if any(name.endswith("/data.pkl") for name in names):
        raise Error("this is a PyTorch checkpoint, a pickle with no graph, which is never opened", hint=EXPORT_HINT)
    raise Error("this is a zip, but not a .pt2 archive", hint=f"unpack it, or {EXPORT_HINT}")


def _too_old() -> Error:
    cause = "this archive is from before PyTorch 2.9, and has its tensors in a pickle, which is never opened"
    return Error(cause, hint="export it again with a newer PyTorch")
