"""Reading a `--weights` file: ONNX, a `.pt2` archive or safetensors, told apart by their content."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ffcli.errors import CannotRun, Error, cause_of, within
from ffcli.formats.files import Name, label, read_file
from ffcli.formats.signatures import syntax_of
from ffcli.ir.arrays import Values
from ffcli.ir.graph import Graph
from ffcli.lazy import Array
from ffcli.text import listing, quote

#: The length of a header, and then the header, which is a JSON object.
_SAFETENSORS = re.compile(rb"(?s).{4}\0{4}\{")
_KINDS = "weights are read from ONNX, .pt2 and safetensors files"


def with_weights(graph: Graph, file: Name) -> Graph:
    """The graph with a file's values for the tensors of the same names. They replace any that it had."""
    values = read_weights(file)
    stored = [node.outputs[0].name for node in graph.nodes if node.op.name == "weight"]
    values = values | _by_transformers_names(graph, values)
    if stored and not any(name in values for name in stored):
        raise Error(
            "it has a value for none of the model's weights",
            details=[f"the model has {listing(map(quote, stored), 3)}", f"it has {listing(map(quote, values), 3)}"],
            hint="values go by name; give the file that the model was read or rewritten from",
        ).within(label(file))
    return replace(graph, values=graph.values | values)


def _by_transformers_names(graph: Graph, values: Values) -> Values:
    """A built-in's weights from a checkpoint of transformers, which packs and names some of them otherwise."""
    from ffcli.analysis.transformers_names import checkpoint_names

    found = checkpoint_names(graph, values)
    return Values(lambda: {name: partial(stored.read, values.__getitem__) for name, stored in found.items()})


def read_weights(file: Name) -> Values:
    """The arrays in a file, by name."""
    with within(label(file)):
        if file == "-":
            raise Error("weights cannot be read from a pipe", hint="name their file")
        try:
            with Path(file).open("rb") as stream:
                head = stream.read(4096)
        except (OSError, UnicodeEncodeError) as error:
            raise Error(f"cannot read it: {cause_of(error)}") from None
        if _SAFETENSORS.match(head):
            return _safetensors(Path(file))
        if syntax_of(head) == "pt2":
            from ffcli.formats.pytorch.archive import archive_values

            return archive_values(Path(file))
        if syntax_of(head) == "onnx":
            from ffcli.formats.onnx.values import onnx_values

            return onnx_values(read_file(file), Path(file))
        raise Error("this file holds no weights", hint=_KINDS)


def _safetensors(path: Path) -> Values:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise CannotRun("reading it needs the safetensors package", hint="pip install 'ffcli[weights]'") from None
    import ml_dtypes  # noqa: F401  (it gives NumPy the bfloat16 that safetensors asks for)

    try:
        opened: Any = safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise Error(f"the safetensors file is truncated or corrupt: {error}", hint="download it again") from None
    except MemoryError:
        raise CannotRun("the file is too large to map into this process's memory", hint="raise `ulimit -v`") from None
    return Values(lambda: {name: partial(_tensor, path, opened, name) for name in opened.keys()})  # noqa: SIM118


def _tensor(path: Path, opened: Any, name: str) -> Array:
    try:
        return opened.get_tensor(name)
    except (AttributeError, TypeError):
        kind = opened.get_slice(name).get_dtype()
        raise CannotRun(f"safetensors cannot give {quote(name)}, of type {kind}, to NumPy").within(str(path)) from None
