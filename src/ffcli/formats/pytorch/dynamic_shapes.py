"""Names for a module's dynamic sizes.

`torch.export` takes a `dynamic_shapes` that mirrors the inputs, with a `Dim` for each size that may vary, and calls
the symbols `s0`, `s77` and so on. ffcli also takes a name in place of a `Dim`, as in `{"x": {0: "batch"}}`, and gives
the symbols the caller's names. This module translates in both directions.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ffcli.errors import Error, Notice
from ffcli.text import quote


class NamedAxis(NamedTuple):
    """An axis of an example input to which the caller has given a name."""

    tensor: Any
    axis: int
    name: str


def for_export(arguments: Mapping[str, Any], dynamic_shapes: Any) -> Any:
    """`dynamic_shapes` as `torch.export` takes it: with a `Dim` for each name, and an entry for every argument."""
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = tree_map(lambda _: None, dict(arguments)) | dict(dynamic_shapes)
    return tree_map_only(str, lambda _: torch.export.Dim.AUTO, dynamic_shapes)


def named_axes(arguments: Mapping[str, Any], dynamic_shapes: Any) -> list[NamedAxis]:
    """The axes that `dynamic_shapes` names with a string, given the arguments of `forward` by name."""
    found = list(_walk(arguments if isinstance(dynamic_shapes, Mapping) else [*arguments.values()], dynamic_shapes))
    sizes: dict[str, int] = {}
    for tensor, axis, name in found:
        if not name.isidentifier():
            raise Error(f"dynamic_shapes: {quote(name)} is not a name for a size")
        if not isinstance(axis, int) or not -tensor.dim() <= axis < tensor.dim():
            raise Error(f"dynamic_shapes: {name} is for the axis {axis!r}, but the example is {list(tensor.shape)}")
        size = tensor.shape[axis]
        if sizes.setdefault(name, size) != size:
            cause = f"dynamic_shapes: {name} is {sizes[name]} in one example and {size} in another"
            raise Error(cause, hint="give sizes that may differ their own names")
    return found


def _walk(value: Any, shapes: Any) -> Iterator[NamedAxis]:
    """Follow an input and its entry down to the tensors. Where the two do not fit, `torch.export` will say so."""
    if not isinstance(shapes, Mapping | tuple | list):
        return
    entries = dict(shapes) if isinstance(shapes, Mapping) else dict(enumerate(shapes))
    if isinstance(value, torch.Tensor):
        yield from (NamedAxis(value, axis, name) for axis, name in entries.items() if isinstance(name, str))
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(item, entries.get(key))


def widened(tensor: Any, axes: list[NamedAxis]) -> Any:
    """An example with each of its named sizes of 1 made 2, since PyTorch takes a size of 1 for a constant."""
    wider = tensor
    for named in axes:
        if named.tensor is tensor and wider.shape[named.axis] == 1:
            wider = torch.cat([wider, wider], named.axis)
    return wider


def symbol_names(program: Any, axes: list[NamedAxis]) -> dict[str, str]:
    """The caller's name for each of an exported program's symbols: one of `axes`, or that of a `Dim`."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    by_spec = zip(placeholders, program.graph_signature.input_specs, strict=True)
    traced = [node.meta.get("val") for node, spec in by_spec if spec.kind.name == "USER_INPUT"]
    names = dict(_names_of_dims(traced))
    examples = map(id, tree_leaves(program.example_inputs))
    traced_by_example = dict(zip(examples, traced, strict=False))
    for tensor, axis, name in axes:
        size = traced_by_example[id(tensor)].shape[axis]
        if isinstance(size, int) or size.node.expr.is_number:
            warnings.warn(f"the module's code only works where {name} is {size}, so that size is fixed", Notice, 2)
        elif size.node.expr.is_Symbol:
            names.setdefault(size.node.expr.name, name)
    return names


def _names_of_dims(traced: list[Any]) -> Iterator[tuple[str, str]]:
    """A program remembers its `Dim`s' names only in its shape environment, which an archive does not hold."""
    for value in traced:
        for size in getattr(value, "shape", ()):
            if not isinstance(size, torch.SymInt):
                continue
            symbol, environment = size.node.expr, size.node.shape_env
            for source in environment.var_to_sources.get(symbol, ()):
                name = environment.source_name_to_debug_name.get(source.name, "")
                if name.isidentifier():
                    yield symbol.name, name
