"""An exported program as `torch.export` serializes it, checked and cut down to what the reader needs.

The layout is that of `torch/_export/serde/schema.py`. A union there is an object with one key, such as
`{"as_int": 3}`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from ffcli.errors import Error
from ffcli.ir.graph import MAX_NODES
from ffcli.ir.tensor import MAX_RANK
from ffcli.lazy import Array
from ffcli.text import quote

T = TypeVar("T")

#: The major version of the schema that is read. PyTorch raises it for each change that would break a reader.
SCHEMA_VERSION = 8
#: How deep graphs may nest.
MAX_DEPTH = 32

# fmt: off
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}
# fmt: on
_KEYWORD = 2


class SymbolicSize(NamedTuple):
    """A symbolic size as sympy prints it, and the value that it had for the example inputs."""

    text: str
    example: int | None


class TensorMeta(NamedTuple):
    """What the program says of a tensor."""

    dtype: str
    shape: tuple[int | SymbolicSize, ...]
    #: For the example inputs. None is a stride that depends on data.
    strides: tuple[int | None, ...]
    offset: int | None
    requires_grad: bool
    device: str

    @property
    def example_shape(self) -> tuple[int | None, ...]:
        """The shape for the example inputs. None is a size that depends on data."""
        return tuple(map(_example, self.shape))


class Reference(NamedTuple):
    """The name of a tensor, or of a number that the program computes."""

    name: str
    kind: Literal["tensor", "int", "float", "bool"] = "tensor"


class Instruction(NamedTuple):
    """A node of the program. An argument is a `Reference`, an `FxGraph`, a plain value or a list of those."""

    name: str
    #: Such as `aten.add.Tensor` or `higher_order.cond`.
    target: str
    arguments: list[Any]
    keywords: dict[str, Any]
    #: With lists flattened, and None for a result that is neither a tensor nor a number.
    outputs: list[Reference | None]
    #: The path of the module that it is in, or None where none is recorded.
    scope: tuple[str, ...] | None


@dataclass(frozen=True)
class FxGraph:
    """A graph: the program's own, or one that a higher-order operator takes."""

    inputs: list[Any]
    instructions: list[Instruction]
    outputs: list[Any]
    tensors: Mapping[str, TensorMeta]
    integers: Mapping[str, int | SymbolicSize]
    #: The names that an instruction or the outputs read.
    used: frozenset[str]


class Placeholder(NamedTuple):
    """One of the program's inputs."""

    reference: Reference
    kind: Literal["input", "parameter", "buffer", "constant"]
    #: Its name in the module, such as `layers.0.weight`.
    path: str


class StoredTensor(NamedTuple):
    """A parameter, a buffer or a constant, as it is kept beside the program."""

    requires_grad: bool
    #: Equal for two names of one tensor. None if that cannot be told.
    identity: Hashable | None
    #: None for a tensor that has no values, as on the meta device.
    read: Callable[[], Array] | None


@dataclass(frozen=True)
class Program:
    """An `ExportedProgram` without its tensors' values."""

    body: FxGraph
    placeholders: list[Placeholder]
    #: What the module returns, without the new values of the buffers and inputs that it writes to.
    results: list[Any]
    #: The least and the greatest value of each symbol, where it has one.
    ranges: Mapping[str, tuple[int | None, int | None]]
    #: What else the trace assumed of the inputs, in Python's syntax.
    guards: list[str]


def corrupt(cause: str) -> Error:
    """The error for an archive that `torch.export.save` cannot have written."""
    return Error(f"the archive is corrupt: {cause}", hint="save it again with torch.export.save")


def parse_program(document: Any) -> Program:
    """The program in the parsed JSON of `models/model.json`."""
    try:
        _check_version(document)
        module = document["graph_module"]
        signature = module["signature"]
        ranges = {
            name: (_optional_int(bounds["min_val"]), _optional_int(bounds["max_val"]))
            for name, bounds in document["range_constraints"].items()
        }
        body = _body(module["graph"], depth=0)
        placeholders = [found for spec in signature["input_specs"] if (found := _placeholder(spec))]
        guards = [_of_type(str, guard) for guard in document.get("guards_code", ())]
        return Program(body, placeholders, _results(signature["output_specs"]), ranges, guards)
    except KeyError as missing:
        raise corrupt(f"its program lacks the key {quote(missing.args[0])}") from None
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError):
        raise corrupt("its program does not follow the schema of torch.export") from None


def parse_tensor_meta(meta: Any) -> TensorMeta:
    """A `TensorMeta`."""
    if meta["dtype"] not in _DTYPES:
        raise Error(f"a tensor has the data type number {quote(meta['dtype'])}, which is not supported")
    if len(meta["sizes"]) > MAX_RANK:
        raise Error(f"a tensor of {len(meta['sizes']):,} dimensions is past the limit of {MAX_RANK}")
    return TensorMeta(
        dtype=_DTYPES[meta["dtype"]],
        shape=tuple(map(_size, meta["sizes"])),
        strides=tuple(_example(_size(stride)) for stride in meta["strides"]),
        offset=_example(_size(meta["storage_offset"])),
        requires_grad=bool(meta["requires_grad"]),
        device=f"{meta['device']['type']}:{meta['device'].get('index')}",
    )


def references_in(argument: Any) -> list[Reference]:
    """The references in an argument or a list of them, in order."""
    if isinstance(argument, list):
        return [reference for item in argument for reference in references_in(item)]
    return [argument] if isinstance(argument, Reference) else []


def _check_version(document: Any) -> None:
    major = _of_type(int, document["schema_version"]["major"])
    if major != SCHEMA_VERSION:
        writer = quote(document.get("torch_version"), 30)
        hint = "upgrade ffcli, or export to ONNX" if major > SCHEMA_VERSION else "export it again with a newer PyTorch"
        cause = (
            f"it has version {major} of the export schema (from PyTorch {writer}), and only {SCHEMA_VERSION} is read"
        )
        raise Error(cause, hint=hint)


def _body(graph: Any, depth: int) -> FxGraph:
    if depth > MAX_DEPTH:
        raise Error(f"its graphs nest past the limit of {MAX_DEPTH} levels")
    if len(graph["nodes"]) > MAX_NODES:
        raise Error(f"the graph is past the limit of {MAX_NODES:,} nodes")
    instructions = [_instruction(node, depth) for node in graph["nodes"]]
    outputs = [_argument(output, depth) for output in graph["outputs"]]
    read = [outputs, *([*each.arguments, *each.keywords.values()] for each in instructions)]
    return FxGraph(
        inputs=[_argument(argument, depth) for argument in graph["inputs"]],
        instructions=instructions,
        outputs=outputs,
        tensors={name: parse_tensor_meta(meta) for name, meta in graph["tensor_values"].items()},
        integers={name: _size(size) for name, size in graph["sym_int_values"].items()},
        used=frozenset(reference.name for reference in references_in(read)),
    )


def _instruction(node: Any, depth: int) -> Instruction:
    arguments, keywords = [], {}
    for named in node["inputs"]:
        value = _argument(named["arg"], depth)
        if named.get("kind") == _KEYWORD:
            keywords[_of_type(str, named["name"])] = value
        else:
            arguments.append(value)

    outputs: list[Reference | None] = []
    for output in node["outputs"]:
        value = _argument(output, depth)
        for item in value if isinstance(value, list) else [value]:
            outputs.append(item if isinstance(item, Reference) else None)

    target = node["target"].removeprefix("torch.ops.")
    name = node.get("name") or next((output.name for output in outputs if output), target)
    scope = _scope(node["metadata"].get("nn_module_stack", ""))
    return Instruction(_of_type(str, name), target, arguments, keywords, outputs, scope)


@lru_cache(maxsize=1 << 12)
def _scope(stack: str) -> tuple[str, ...] | None:
    """The stack has `key,path,class` for each enclosing module, with semicolons between them."""
    innermost = stack.rpartition(";")[2].split(",")
    if len(innermost) < 3 or innermost[1].startswith("_empty_nn_module_stack"):
        return None
    return tuple(filter(None, ",".join(innermost[1:-1]).split(".")))


def _argument(union: Any, depth: int) -> Any:
    ((kind, value),) = union.items()
    match kind:
        case "as_tensor":
            return Reference(_of_type(str, value["name"]))
        case "as_tensors":
            return [Reference(_of_type(str, tensor["name"])) for tensor in value]
        case "as_nested_tensors":
            return [_argument({"as_tensors": tensors}, depth) for tensors in value]
        case "as_optional_tensor":
            return _argument(value, depth)
        case "as_optional_tensors":
            return [_argument(item, depth) for item in value]
        case "as_sym_int" | "as_sym_float" | "as_sym_bool":
            if "as_name" in value:
                return Reference(_of_type(str, value["as_name"]), kind.removeprefix("as_sym_"))
            return _argument(value, depth)
        case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_ints" | "as_floats" | "as_bools" | "as_strings":
            return [_argument({kind[:-1]: item}, depth) for item in value]
        case "as_int":
            return _of_type(int, value)
        case "as_float":
            return float(value)  # JSON has no infinities, so they are written as text
        case "as_bool":
            return bool(value)
        case "as_string" | "as_operator":
            return _of_type(str, value)
        case "as_complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "as_scalar_type":
            return _DTYPES.get(value)
        case "as_graph":
            return _body(value["graph"], depth + 1)
    return None  # also devices, layouts, memory formats and script objects, which change no result


def _placeholder(spec: Any) -> Placeholder | None:
    ((kind, value),) = spec.items()
    if kind == "user_input":
        reference = _argument(value["arg"], 0)
        return Placeholder(reference, "input", reference.name) if isinstance(reference, Reference) else None
    if kind in ("parameter", "buffer", "tensor_constant"):
        reference, path = Reference(_of_type(str, value["arg"]["name"])), _of_type(str, value[f"{kind}_name"])
        return Placeholder(reference, kind.removeprefix("tensor_"), path)
    return None


def _results(specs: Any) -> list[Any]:
    results = []
    for spec in specs:
        if "user_output" in spec:
            results.append(_argument(spec["user_output"]["arg"], 0))
        elif "loss_output" in spec:
            results.append(_argument({"as_tensor": spec["loss_output"]["arg"]}, 0))
    return results


def _size(union: Any) -> int | SymbolicSize:
    if "as_int" in union:
        return _of_type(int, union["as_int"])
    expression = union["as_expr"]
    return SymbolicSize(
        _of_type(str, expression["expr_str"]), _optional_int((expression.get("hint") or {}).get("as_int"))
    )


def _example(size: int | SymbolicSize) -> int | None:
    return size.example if isinstance(size, SymbolicSize) else size


def _optional_int(value: Any) -> int | None:
    return None if value is None else _of_type(int, value)


def _of_type(kind: type[T], value: Any) -> T:
    if not isinstance(value, kind):
        raise TypeError
    return value
