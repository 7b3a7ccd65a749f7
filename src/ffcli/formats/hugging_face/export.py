"""Making one of transformers' models from its configuration, with no weights, and exporting it."""

from __future__ import annotations

import base64
import copy
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from huggingface_hub import constants
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import masking_utils

from ffcli.builder.config import NoSuchSetting, setting_value
from ffcli.errors import Error, unknown
from ffcli.formats.hugging_face.example_inputs import EXAMPLE_SIZES, choices_of_inputs, examples_for
from ffcli.formats.pytorch.modules import Export, array_of, export, first_line, quietly
from ffcli.formats.pytorch.program import parse_program
from ffcli.text import listing, quote

#: The most layers that are traced, and the largest buffer whose values are kept.
MAX_LAYERS = 512
MAX_BUFFER_ELEMENTS = 1 << 20

#: Keys that choose kernels, some of which transformers would download and run.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation", "use_kernels", "kernel_config")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers")
#: For a configuration that names no class, the first of these that has one for it.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def trace_model(document: Mapping[str, Any], settings: Mapping[str, Any], fixed: Mapping[str, int]) -> dict[str, Any]:
    """The exported model with all that is needed to read it, as JSON can hold it. `fixed` sizes get no symbol."""
    with _progress() as progress, _nothing_from_the_hub():
        model = meta_model(document, settings)
        buffers = _buffer_values(model)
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


def meta_model(document: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """The model on the meta device, in evaluation mode."""
    kind = _config_class(document)
    try:
        with quietly():
            config = kind.from_dict(_with_settings(kind, _cleaned(document), settings))
            for part in _parts(config):
                _check_depth(part)
                if hasattr(part, "use_cache"):
                    part.use_cache = False
            model_class = _model_class(config)
            with torch.device("meta"):
                return model_class._from_config(config, dtype=config.dtype or torch.float32).eval()
    except Error:
        raise
    except ImportError as error:  # transformers' message names the library, and on a later line how to install it
        advice = re.search(r"`(pip install [^`]+)`", str(error))
        cause = first_line(error).partition(". ")[0]
        raise Error(f"transformers cannot make a model of it: {cause}", hint=advice and advice[1]) from error
    except Exception as error:
        raise Error(f"transformers cannot make a model of it: {first_line(error)}") from error


@contextmanager
def _nothing_from_the_hub() -> Iterator[None]:
    """Some classes fetch a backbone's configuration, or kernels, which are remote code."""
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True), mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        yield


def _config_class(document: Mapping[str, Any]) -> Any:
    kind = document.get("model_type")
    if kind is None and (named := _named_class(document.get("architectures"))):
        return named.config_class
    if str(kind).strip().lower() in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[str(kind).strip().lower()]
    hint = "a newer transformers may have it"
    if "auto_map" in document:
        hint = "its code is on the hub, and is never run; build the module yourself, and call ffcli.load(module, ...)"
    error = unknown("model_type", str(kind), transformers.CONFIG_MAPPING.keys(), hint=hint)
    raise error.within(f"transformers {transformers.__version__}")


def _named_class(architectures: Any) -> Any:
    name = architectures[0] if isinstance(architectures, list) and architectures else architectures
    found = getattr(transformers, name.strip(), None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _model_class(config: Any) -> Any:
    if named := _named_class(config.architectures):
        return named
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS] + [transformers.MODEL_MAPPING]
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = [found[0] if isinstance(found, tuple) else found for found in classes]
    if config.architectures or not classes:
        hint = f"try {listing(dict.fromkeys(kind.__name__ for kind in classes))}" if classes else None
        raise Error(f"architectures: transformers has no class {quote(config.architectures)}", hint=hint)
    return classes[0]


def _cleaned(value: Any) -> Any:
    """A copy without the keys that choose kernels, and with the infinities that transformers writes as objects."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _cleaned(item) for key, item in value.items() if not any(k in key for k in _KERNEL_KEYS)}


def _with_settings(kind: Any, document: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `--set`. A dotted key reaches into a part, as in `text_config.num_hidden_layers`."""
    if not settings:
        return document
    config = kind.from_dict(copy.deepcopy(document))
    for path, text in settings.items():
        *parts, key = path.split(".")
        holder, fields = config, document
        for name in (*parts, key):
            known = holder if isinstance(holder, dict) else vars(holder) | getattr(holder, "attribute_map", {})
            if name not in known or any(word in name for word in _KERNEL_KEYS):
                error = unknown("configuration key", name, (each for each in known if not each.startswith("_")))
                raise NoSuchSetting([path], error.cause, hint=error.hint)
            if name is not key:
                holder = known[name]
                if not isinstance(holder, dict | transformers.PreTrainedConfig):
                    raise Error(f"configuration key {quote(name)} has no entries")
                fields[name] = fields.get(name) or dict(holder if isinstance(holder, dict) else holder.to_dict())
                fields = fields[name]

        aliases = getattr(holder, "attribute_map", {})
        own = aliases.get(key, key)
        old = holder[key] if isinstance(holder, dict) else getattr(holder, key)
        new = setting_value(text, isinstance(old, list | tuple)) if isinstance(text, str) else text
        for alias in [name for name in fields if aliases.get(name) == own or (name, own) == ("torch_dtype", "dtype")]:
            del fields[alias]
        fields[own] = new
        if own == aliases.get("num_hidden_layers", "num_hidden_layers") and type(new) is int and 0 < new <= MAX_LAYERS:
            _fit_lists_to_layers(fields, old, new, given=settings)
    return document


def _fit_lists_to_layers(fields: dict[str, Any], old: int, new: int, given: Mapping[str, Any]) -> None:
    """Lists with an entry for each layer are cut short or repeated, and what names a layer that is gone is dropped."""
    for key, value in fields.items():
        if "layer" not in key or key in given:
            continue
        if isinstance(value, list) and len(value) == old > 0:
            fields[key] = [value[layer % old] for layer in range(new)]
        elif isinstance(value, list) and all(type(layer) is int for layer in value):
            fields[key] = [layer for layer in value if layer < new]
        elif isinstance(value, dict) and all(str(layer).isdecimal() for layer in value):
            fields[key] = {layer: entry for layer, entry in value.items() if int(layer) < new}


def _parts(config: Any) -> Iterator[Any]:
    """A configuration, and those within it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _parts(value)


def _check_depth(config: Any) -> None:
    for key, value in vars(config).items():
        if key in _LAYER_COUNTS and isinstance(value, int) and value > MAX_LAYERS:
            raise Error(f"{key} is {value:,}, past the limit of {MAX_LAYERS} for a model that is traced")


def _buffer_values(model: Any) -> dict[str, Any]:
    """The buffers that follow from the configuration, such as rotary frequencies.

    Transformers fills them in when it loads a checkpoint. It is asked to here, twice, over different first contents:
    a buffer that comes out the same both times has been set.
    """
    found = {}
    for path, module in model.named_modules():
        small = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False)
            if name in module._non_persistent_buffers_set and buffer.numel() <= MAX_BUFFER_ELEMENTS
        }
        if not small:
            continue
        outer = [model.get_submodule(".".join(path.split(".")[:depth])) for depth in range(path.count(".") + 1)]
        owners = [owner for owner in outer if isinstance(owner, transformers.PreTrainedModel)]
        first, second = (_initialized(owners[-1], module, small, filling) for filling in (0, 1))
        for name in first.keys() & second.keys():
            if not first[name].is_meta and torch.equal(first[name], second[name]):
                found[f"{path}.{name}".lstrip(".")] = array_of(first[name])
    return found


def _initialized(owner: Any, module: Any, buffers: Mapping[str, Any], filling: int) -> dict[str, Any]:
    blank = {name: torch.full_like(buffer, filling, device="cpu") for name, buffer in buffers.items()}
    with mock.patch.dict(module._buffers, blank), torch.no_grad(), quietly():
        try:
            owner._init_weights(module)
        except Exception:  # the buffers then have no values, which only what needs numbers will miss
            return {}
        return {name: module._buffers[name] for name in buffers}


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
            sizes = {}
            for named in axes.values():
                sizes |= {name: EXAMPLE_SIZES[name] for name in (named or {}).values()}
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
