"""A transformers config.json of a family with no built-in, traced from transformers' own class.

Tracing takes about a second a layer, after several to import the libraries. So what `torch.export` gives is kept in
the user's cache folder, and a second command on the same configuration imports neither library.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import os
import tempfile
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ffcli import __version__
from ffcli.errors import Error, Notice
from ffcli.formats.pytorch.program import StoredTensor, parse_program
from ffcli.formats.pytorch.reader import read_program
from ffcli.ir.constraints import Constraint
from ffcli.ir.dim import Dim, symbol
from ffcli.ir.dtype import numpy_dtype
from ffcli.ir.graph import Graph
from ffcli.lazy import Array, np
from ffcli.text import quote

#: The most that the cache holds. The traces that were used longest ago go first.
MAX_CACHE_BYTES = 2**28
#: The largest graph that a loop over positions is unrolled into. Tracing that many nodes takes several minutes.
MAX_UNROLLED_NODES = 200_000

_LIBRARIES = ("torch", "transformers")
_TRACING_CODE = (
    "export.py",
    "example_inputs.py",
    "meta_model.py",
    "../pytorch/modules.py",
    "../pytorch/dynamic_shapes.py",
)


def trace_config(
    document: Mapping[str, Any], settings: Mapping[str, Any], dims: Mapping[str, Dim] | None = None
) -> Graph:
    """The model that transformers makes of `document`, with `settings` in place of its keys, and with no weights.

    Its symbols stay unbound. But code that loops over the sequence is traced for one length, or a few, so `dims` are
    the values that the caller will give them: where the first trace does not hold for those, another is made that does.
    """
    config = {key: value for key, value in document.items() if key != "quantization_config"}
    with warnings.catch_warnings(record=True, action="always") as notices:
        graph = _traced(config, settings, {})
    wanted = {name: size for name, size in (dims or {}).items() if name in graph.symbols and isinstance(size, int)}
    equations = [each for each in graph.constraints if any(option.relation == "==" for option in each.options)]
    if any(equation.substitute(wanted).holds is False for equation in equations):
        fixed: dict[str, int] = {}
        for equation in equations:
            fixed |= {name: wanted[name] for name in equation.symbols & wanted.keys()}
        _check_unrolled_size(graph, fixed)
        return _traced(config, settings, fixed)

    for notice in notices:
        warnings.warn(notice.message, stacklevel=2)
    if unmet := [equation for equation in equations if not equation.symbols <= wanted.keys()]:
        flags = " ".join(f"--dim {name}=N" for name in sorted(unmet[0].symbols))
        cause = f"the model's code loops or branches on a size, so this trace holds only where {unmet[0]}"
        warnings.warn(f"{cause}; {flags} traces it for another", Notice, 2)
    return graph


def _check_unrolled_size(first_trace: Graph, fixed: Mapping[str, int]) -> None:
    """Refuse a length that would take hours, where the code has a step for each position."""
    for constraint in first_trace.constraints:
        match constraint:
            case Constraint(left, "==", int(length)) if left == symbol("seq") and "seq" in fixed:
                nodes = len(first_trace.nodes) * fixed["seq"] // length
                if nodes > MAX_UNROLLED_NODES:
                    raise Error(
                        f"the model's code has a step for each position, so at seq={fixed['seq']} its trace would have "
                        f"up to {nodes:,} nodes, past the limit of {MAX_UNROLLED_NODES:,}",
                        hint="use a shorter seq, or fewer layers, as with --set num_hidden_layers=2",
                    )


def _traced(config: Mapping[str, Any], settings: Mapping[str, Any], fixed: Mapping[str, int]) -> Graph:
    """One trace, from the cache if it is there. The symbols in `fixed` are traced as constants."""
    path = cache_folder() / f"{_key(config, settings, fixed)}.json.gz"
    trace = _cached(path)
    if trace is None:
        from ffcli.formats.hugging_face.export import trace_model

        trace = trace_model(config, settings, fixed)
        _keep(path, trace)
    for notice in trace["notices"]:
        warnings.warn(notice, Notice, 3)
    tensors = {name: _stored(entry) for name, entry in trace["tensors"].items()}
    graph = read_program(parse_program(trace["program"]), tensors, trace["name"], symbol_names=trace["symbols"])
    pinned = [Constraint(symbol(name), "==", size) for name, size in trace["fixed"].items()]
    return replace(graph, constraints=(*pinned, *graph.constraints))


def cache_folder() -> Path:
    """Where traces are kept: under `FFCLI_CACHE` if that is set, and otherwise in the system's place for caches."""
    import platformdirs

    return Path(os.environ.get("FFCLI_CACHE") or platformdirs.user_cache_dir("ffcli", appauthor=False)) / "traces"


def _key(config: Mapping[str, Any], settings: Mapping[str, Any], fixed: Mapping[str, int]) -> str:
    """A digest of all that a trace depends on, which includes the code here that makes one."""
    try:
        if not all(map(find_spec, _LIBRARIES)):
            raise ValueError
        versions = [__version__, *map(metadata.version, _LIBRARIES)]
    except (ValueError, metadata.PackageNotFoundError):
        kind = config.get("model_type") or config.get("architectures")
        cause = f"{quote(kind)} has no built-in, so it is traced, and that needs PyTorch and transformers"
        raise Error(cause, hint="pip install 'ffcli[transformers]'") from None
    digest = hashlib.sha256(
        json.dumps([versions, config, dict(settings), sorted(fixed.items())], default=repr).encode()
    )
    for name in _TRACING_CODE:
        digest.update((Path(__file__).parent / name).read_bytes())
    return digest.hexdigest()[:32]


def _cached(path: Path) -> Any:
    """A trace, or None if there is no sound one. Gzip's checksum tells a damaged file."""
    with suppress(EOFError, OSError, ValueError, zlib.error):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        with suppress(OSError):
            path.touch()
        return trace
    return None


def _keep(path: Path, trace: Mapping[str, Any]) -> None:
    """A cache that cannot be written only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            file.write(gzip.compress(json.dumps(trace).encode(), compresslevel=3))
        Path(file.name).replace(path)

        total = 0
        for entry in sorted(path.parent.glob("*.json.gz"), key=lambda entry: -entry.stat().st_mtime):
            total += entry.stat().st_size
            if total > MAX_CACHE_BYTES:
                entry.unlink()


def _stored(entry: Mapping[str, Any]) -> StoredTensor:
    return StoredTensor(entry["requires_grad"], entry["identity"], partial(_array, entry) if "bytes" in entry else None)


def _array(entry: Mapping[str, Any]) -> Array:
    return np.frombuffer(base64.b64decode(entry["bytes"]), numpy_dtype(entry["dtype"])).reshape(entry["shape"])
