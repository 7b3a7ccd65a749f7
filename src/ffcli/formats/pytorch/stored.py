"""A program's parameters, buffers and constants as operators of ours, with each tied tensor found once."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping

from ffcli.errors import Notice
from ffcli.formats.pytorch.program import FxGraph, Placeholder, Program, StoredTensor, references_in
from ffcli.ir.initializer import Constant, Initializer, Zero, layer_default
from ffcli.ir.op import Op, make_op
from ffcli.ir.tensor import Shape, TensorType
from ffcli.ir.values import is_small, to_value
from ffcli.text import listing, quote

_STATISTICS = ("running_mean", "running_var")


def stored_op(placeholder: Placeholder, shape: Shape, dtype: str, stored: StoredTensor) -> Op:
    """A weight for a parameter or a running statistic, and a constant for any other tensor."""
    leaf = placeholder.path.rpartition(".")[2]
    statistic = placeholder.kind == "buffer" and leaf in _STATISTICS
    if placeholder.kind == "parameter" or statistic:
        attrs = {"shape": shape, "dtype": dtype, "initializer": _initializer(leaf, shape), "statistic": statistic}
        return make_op("weight", attrs | {"trainable": stored.requires_grad and not statistic})
    value = list(to_value(stored.read(), dtype)) if stored.read and is_small(TensorType(shape, dtype)) else None
    return make_op("constant", {"shape": shape, "dtype": dtype, "value": value})


def _initializer(leaf: str, shape: Shape) -> Initializer:
    """A program does not record how its weights began. These are the usual ways, for one that has no values."""
    if len(shape) >= 2:
        return layer_default()
    return Constant(value=1.0) if leaf in ("weight", "running_var") else Zero()


def tied_placeholders(program: Program, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """For each placeholder that is another name for an earlier one's tensor, that earlier placeholder.

    `torch.export` lists a tied tensor under each of its names, and sends every use to one of them. So two that
    are both used are two tensors, even if they share their memory.
    """
    used = program.body.used
    groups: dict[Hashable, list[str]] = {}
    unknown = []
    for placeholder in program.placeholders:
        if placeholder.kind in ("parameter", "buffer") and placeholder.path in tensors:
            identity = tensors[placeholder.path].identity
            if identity is not None:
                groups.setdefault((placeholder.kind, identity), []).append(placeholder.reference.name)
            elif placeholder.kind == "parameter":
                unknown.append(placeholder)

    firsts = {}
    for names in [*groups.values(), *_tied_by_use(program.body, unknown)]:
        apart = [name for name in names if name in used][1:]
        firsts.update({name: names[0] for name in names[1:] if name not in apart})
    return firsts


def _tied_by_use(body: FxGraph, parameters: list[Placeholder]) -> list[list[str]]:
    """The ties among parameters that were saved without values, and so without a trace of which share memory.

    A parameter that is never read is tied to the one of its shape that its own module reads in its place.
    """
    by_name = {parameter.reference.name: parameter for parameter in parameters}
    unread = [parameter for parameter in parameters if parameter.reference.name not in body.used]
    borrowed = _borrowed(body, by_name) if unread else {}
    groups: dict[str, list[str]] = {}
    doubtful = []
    for parameter in unread:
        name, (module, _, leaf) = parameter.reference.name, parameter.path.rpartition(".")
        alike = [other for other in by_name if other in body.used and _type(body, other) == _type(body, name)]
        twins = [other for other in alike if other in borrowed.get(module, ())]
        twins = [other for other in twins if by_name[other].path.endswith(f".{leaf}")] or twins
        if len(twins) == 1:
            groups.setdefault(twins[0], [twins[0]]).append(name)
        elif alike:
            doubtful.append(parameter.path)
    if doubtful:
        cause = "an archive with no weights does not say whether a parameter that is never read is tied to another"
        warnings.warn(f"{cause}, so these count as their own: {listing(map(quote, doubtful), 4)}", Notice, 2)
    order = {name: place for place, name in enumerate(by_name)}
    return [sorted(names, key=order.__getitem__) for names in groups.values()]


def _type(body: FxGraph, name: str) -> object:
    return body.tensors[name][:2] if name in body.tensors else None


def _borrowed(body: FxGraph, parameters: Mapping[str, Placeholder]) -> dict[str, set[str]]:
    """For each module's path, the parameters of other modules that it reads."""
    found: dict[str, set[str]] = {}
    for instruction in body.instructions:
        module = ".".join(instruction.scope or ())
        for reference in references_in(instruction.arguments):
            if reference.name in parameters and parameters[reference.name].path.rpartition(".")[0] != module:
                found.setdefault(module, set()).add(reference.name)
    return found
