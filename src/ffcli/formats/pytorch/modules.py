"""Reading a module or an `ExportedProgram` in memory. Both go through the serialized form that archives have."""

from __future__ import annotations

import inspect
import io
import json
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._export.serde import serialize
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map_only

from ffcli.errors import Error
from ffcli.formats.pytorch.dynamic_shapes import for_export, named_axes, symbol_names, widened
from ffcli.formats.pytorch.program import StoredTensor, parse_program
from ffcli.formats.pytorch.reader import read_program
from ffcli.ir.dtype import numpy_dtype, to_dtype
from ffcli.ir.graph import Graph
from ffcli.lazy import Array
from ffcli.text import printable

#: The names of PyTorch's exceptions, or words in their messages, with what to try.
_ADVICE = {
    "GuardOnDataDependentSymNode": "Python cannot branch or loop on a tensor's value while it is traced: "
    "use torch.where or torch.cond, or state what holds with torch._check",
    "Constraints violated": "the code fixes or limits a size in dynamic_shapes: leave that one out, or use Dim.AUTO",
    ".numpy()": "a traced tensor has no values for NumPy: use torch's own functions, or a torch.library.custom_op",
    "data pointer": "a compiled extension must be a torch.library.custom_op with a fake implementation",
    "fake impl": "give the operator a fake implementation with torch.library.register_fake",
    "uninitialized parameter": "call the module once, so that its lazy layers make their weights",
    "pytree": "inputs and outputs must be tensors and numbers, or tuples, lists and dicts of them",
}
_DEFAULT_ADVICE = "check that the module runs on these inputs; if it does, torch.export.draft_export tells more"
_MAX_MESSAGE = 300
#: Frames in these places are not the user's code.
_LIBRARIES = (
    Path(torch.__file__).parent,
    Path(__file__).parents[2],
    Path(traceback.__file__).with_name("contextlib.py"),
)


class Export(NamedTuple):
    """All that a graph is read from."""

    #: The program, as JSON holds it.
    document: dict[str, Any]
    tensors: dict[str, StoredTensor]
    #: What the caller calls PyTorch's symbols.
    symbol_names: dict[str, str]


def read_module(module: Any, inputs: Any, dynamic_shapes: Any = None, strict: bool = False) -> Graph:
    """The graph of a module, on example inputs that are a tuple, a mapping by name, or one tensor."""
    if inputs is None:
        hint = "pass inputs=(torch.empty(8, 128),), or inputs={'x': ...}; meta tensors will do"
        raise Error("a module needs example inputs to be traced", hint=hint)
    document, tensors, names = export(module, inputs, dynamic_shapes)
    return read_program(parse_program(document), tensors, type(module).__name__, symbol_names=names, strict=strict)


def read_exported(program: Any, strict: bool = False) -> Graph:
    """The graph of an `ExportedProgram`."""
    names = symbol_names(program, [])
    return read_program(
        parse_program(_document(program)), _tensors(program), "model", symbol_names=names, strict=strict
    )


def export(module: Any, inputs: Any, dynamic_shapes: Any = None) -> Export:
    """Trace a module with `torch.export`. The module is left as it was."""
    if isinstance(module, torch.jit.ScriptModule):
        raise Error("TorchScript cannot be exported", hint="pass the module that it was scripted or traced from")
    while hasattr(module, "_orig_mod"):  # what torch.compile returns
        module = module._orig_mod
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (_as_tuple(inputs), {})
    args, kwargs = tree_map_only(torch.Tensor, partial(_example, module), (args, kwargs))
    axes = named_axes(_by_name(module, args, kwargs), dynamic_shapes)
    args, kwargs = tree_map_only(torch.Tensor, partial(widened, axes=axes), (args, kwargs))
    arguments = _by_name(module, args, kwargs)

    try:
        shapes = for_export(arguments, dynamic_shapes)
        # Recording each node's Python stack takes a good part of the time, and nothing here reads it.
        without_stacks = mock.patch("torch.fx.config.do_not_emit_stack_traces", True)
        with quietly(), without_stacks, _meta_tensors_on_cpu(module), _without_key_value_cache(module):
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
            tensors = _tensors(program)
    except Exception as error:
        raise _failure(error) from error
    return Export(_document(program), tensors, symbol_names(program, named_axes(arguments, dynamic_shapes)))


def array_of(tensor: Any) -> Array:
    """A tensor's values in NumPy, also for the types that only ml_dtypes has."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    raw = tensor.to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    return raw.view(numpy_dtype(to_dtype(str(tensor.dtype)))).reshape(tuple(tensor.shape))


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to `forward`, by the names of its parameters, as `dynamic_shapes` has them."""
    signature = inspect.signature(module.forward)
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Error(f"the inputs do not fit forward{signature}: {error}") from None


@contextmanager
def _without_key_value_cache(module: Any) -> Iterator[None]:
    """By default transformers' decoders also return a cache, which is an object that cannot be exported."""
    with ExitStack() as patches:
        for part in module.modules():
            config = vars(part).get("config")
            if type(config).__module__.startswith("transformers") and getattr(config, "use_cache", False):
                patches.enter_context(mock.patch.object(config, "use_cache", False))
        yield


def _example(module: Any, tensor: Any) -> Any:
    """An example on the module's device. It is a new object, or PyTorch would take one given twice for one input."""
    device = next((weight.device for weight in module.parameters() if not weight.is_meta), torch.device("cpu"))
    return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach()


@contextmanager
def _meta_tensors_on_cpu(module: Any) -> Iterator[None]:
    """Swap meta tensors for fake ones, which have no memory either, but mix with those that `forward` makes."""
    mode, fakes = FakeTensorMode(allow_non_fake_inputs=True), {}
    with ExitStack() as swaps:
        for part in module.modules():
            for table in (part._parameters, part._buffers, vars(part)):
                held = {name: x for name, x in table.items() if isinstance(x, torch.Tensor) and x.is_meta}
                for name, tensor in held.items():
                    if id(tensor) not in fakes:
                        fakes[id(tensor)] = _fake(mode, tensor)
                    swaps.callback(table.__setitem__, name, tensor)
                    table[name] = fakes[id(tensor)]
        yield


def _fake(mode: Any, tensor: Any) -> Any:
    with mode:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch prints pages about a failure. The exception has all of it."""
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
        mock.patch.object(logging.Logger, "handle"),
    ):
        yield


def _document(program: Any) -> dict[str, Any]:
    """What `models/model.json` would hold, without pickling the weights or checking the program again."""
    try:
        module = serialize.GraphModuleSerializer(program.graph_signature, []).serialize(program.graph_module)
        ranges = serialize.serialize_range_constraints(program.range_constraints)
    except Exception as error:
        raise Error(f"PyTorch cannot serialize the program: {first_line(error)}") from error
    return {
        "graph_module": json.loads(serialize._to_json_bytes(module)),
        "range_constraints": json.loads(serialize._to_json_bytes(ranges)),
        "schema_version": dict(zip(("major", "minor"), serialize.SCHEMA_VERSION, strict=True)),
        "torch_version": torch.__version__,
        "guards_code": list(getattr(program, "_guards_code", ())),
    }


def _tensors(program: Any) -> dict[str, StoredTensor]:
    found = {}
    for name, tensor in (dict(program.state_dict) | dict(program.constants)).items():
        if isinstance(tensor, torch.Tensor):
            has_values = not tensor.is_meta and not isinstance(tensor, FakeTensor)
            found[name] = StoredTensor(
                tensor.requires_grad, id(tensor), partial(array_of, tensor) if has_values else None
            )
    return found


def _failure(error: Exception) -> Error:
    """Why export failed, at the innermost line of the user's code."""
    frames: list[traceback.FrameSummary] = []
    for link in _causes(error):
        frames += traceback.extract_tb(link.__traceback__)
    own = [f for f in frames if f.line and not any(Path(f.filename).is_relative_to(path) for path in _LIBRARIES)]
    details = [f"at {own[-1].filename}:{own[-1].lineno}, in {own[-1].name}", f"  {own[-1].line}"] if own else []
    text = f"{type(error).__name__} {error}"
    hint = next((advice for clue, advice in _ADVICE.items() if clue in text), _DEFAULT_ADVICE)
    return Error(f"torch.export failed: {first_line(error)}", details=list(map(printable, details)), hint=hint)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def first_line(error: BaseException) -> str:
    """The start of an exception's message, short enough for an error of ours."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return printable(line if len(line) <= _MAX_MESSAGE else f"{line[:_MAX_MESSAGE]}...")
