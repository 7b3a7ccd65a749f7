"""Exporting one of transformers' models with `torch.export`, so that the trace is what the model does in eager mode."""

from __future__ import annotations

import base64
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import transformers
from huggingface_hub import constants
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import masking_utils

from ffcli.errors import Error
from ffcli.formats.hugging_face.example_inputs import choices_of_inputs, example_sizes, examples_for
from ffcli.formats.hugging_face.meta_model import buffer_values, meta_model
from ffcli.formats.pytorch.modules import Export, export, quietly
from ffcli.formats.pytorch.program import parse_program
from ffcli.text import listing


def trace_model(document: Mapping[str, Any], settings: Mapping[str, Any], fixed: Mapping[str, int]) -> dict[str, Any]:
    """The exported model with all that is needed to read it, as JSON can hold it. `fixed` sizes get no symbol."""
    with _progress() as progress, _nothing_from_the_hub():
        model = meta_model(document, settings)
        buffers = buffer_values(model)
        with _counting_layers(model, progress), _masks_as_in_eager_mode(), _solvers_as_in_eager_mode(model):
            exported, sizes = _export(model, fixed)
    for node in _every_node(exported.document["graph_module"]["graph"]):
        node["metadata"] = {"nn_module_stack": node["metadata"].get("nn_module_stack", "").rpartition(";")[2]}

    tensors = {}
    for name, stored in exported.tensors.items():
        tensors[name] = {"requires_grad": stored.requires_grad, "identity": stored.identity}
        if (array := stored.read() if stored.read else buffers.get(name)) is not None:
            values = base64.b64encode(array.tobytes()).decode()
            tensors[name] |= {"bytes": values, "dtype": array.dtype.name, "shape": array.shape}
    return {
        "name": type(model).__name__,
        "program": exported.document,
        "tensors": tensors,
        "symbols": exported.symbol_names,
        "fixed": {name: size for name, size in sizes.items() if name not in exported.symbol_names.values()},
        "notices": list(_what_is_left_out(model, exported)),
    }


@contextmanager
def _nothing_from_the_hub() -> Iterator[None]:
    """Some classes fetch a backbone's configuration, or kernels, which are remote code."""
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True), mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        yield


@contextmanager
def _masks_as_in_eager_mode() -> Iterator[None]:
    """Give attention no mask where it is only causal, or sees everything.

    That is how a model runs on sequences with no padding. Transformers learns it from values, which a trace does not
    have, and so would build a mask for any case.
    """

    def needs_no_mask(padding_mask: Any, *sizes: Any, **more: Any) -> bool:
        return padding_mask is None and more.get("local_attention_size") is None

    def by_keyword(function: Any) -> Any:
        signature = inspect.signature(function)
        return lambda *args, **kwargs: needs_no_mask(**signature.bind(*args, **kwargs).arguments)

    with ExitStack() as patches:
        for name in ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"):
            if hasattr(masking_utils, name):
                patches.enter_context(mock.patch.object(masking_utils, name, by_keyword(getattr(masking_utils, name))))
        if hasattr(masking_utils, "find_packed_sequence_indices"):
            patches.enter_context(mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None))
        yield


@contextmanager
def _solvers_as_in_eager_mode(model: Any) -> Iterator[None]:
    """Keep a triangular solve as one operator. For export, gated delta rules unroll it into thousands."""
    with ExitStack() as patches:
        for name in {type(part).__module__ for part in model.modules()}:
            module = sys.modules[name]
            if hasattr(module, "is_torchdynamo_exporting") and "solve_triangular" in inspect.getsource(module):
                patches.enter_context(mock.patch.object(module, "is_torchdynamo_exporting", return_value=False))
        yield


def _export(model: Any, fixed: Mapping[str, int]) -> tuple[Export, dict[str, int]]:
    """The export on the first inputs that work, and the size that the example has for each of their symbols."""
    failures = []
    for names in choices_of_inputs(model):
        try:
            arguments, axes = examples_for(model, names, fixed)
            with quietly():  # a size that the code fixes is reported later, also when the trace comes from the cache
                exported = export(model, arguments, axes)
            symbols = set().union(*(named.values() for named in axes.values() if named))
            sizes = {name: size for name, size in example_sizes(model).items() if name in symbols}
            return exported, sizes | dict(fixed)
        except Error as error:
            failures.append(error)
    first = failures[0] if failures else Error("it takes no input that an example is known for")
    first.hint = "build the module yourself, and call ffcli.load(module, inputs=...) on inputs that it can take"
    raise first.within(type(model).__name__)


def _every_node(graph: Any) -> Iterator[Any]:
    for node in graph["nodes"]:
        yield node
        for argument in node["inputs"]:
            if "as_graph" in argument["arg"]:
                yield from _every_node(argument["arg"]["as_graph"]["graph"])


def _what_is_left_out(model: Any, exported: Export) -> Iterator[str]:
    """The outermost modules that the inputs do not reach, such as the vision tower of a model that is given text."""
    program = parse_program(exported.document)
    read = {p.path for p in program.placeholders if p.reference.name in program.body.used}
    live = {id(weight) for name, weight in model.named_parameters(remove_duplicate=False) if name in read}
    idle: list[str] = []
    for path, module in model.named_modules():
        weights = list(module.parameters())
        inside = any(path.startswith(f"{outer}.") for outer in idle)
        if weights and not inside and live.isdisjoint(map(id, weights)):
            idle.append(path)
    if idle:
        inputs = listing(p.path for p in program.placeholders if p.kind == "input")
        yield f"traced on {inputs}, which leaves out {listing(idle, 4)}: their parameters count, but not their work"


@contextmanager
def _progress() -> Iterator[Progress]:
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    console = Console(file=sys.stderr)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not on_terminal
    ) as progress:
        progress.add_task("building the model", total=None)
        yield progress


@contextmanager
def _counting_layers(model: Any, progress: Progress) -> Iterator[None]:
    layers = [part for part in model.modules() if isinstance(part, transformers.GradientCheckpointingLayer)]
    (task,) = progress.task_ids
    progress.update(task, description=f"tracing {type(model).__name__}", total=len(layers) or None)
    with ExitStack() as hooks:
        for done, layer in enumerate(layers, 1):
            hooks.enter_context(
                layer.register_forward_hook(lambda *_, done=done: progress.update(task, completed=done))
            )
        yield
