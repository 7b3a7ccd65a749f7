"""Giving symbols and inputs values, as `--dim` and `--value` do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ffcli.builder.assembler import Assembler
from ffcli.builder.origins import fresh_symbols
from ffcli.builder.stated import Stated
from ffcli.errors import Error, unknown, within
from ffcli.ir.arrays import Values
from ffcli.ir.constraints import Condition, Constraint, solved
from ffcli.ir.dim import Dim, Expr, substitute, symbol
from ffcli.ir.dim_syntax import symbol_for, to_symbol_name
from ffcli.ir.dtype import CONTAINERS
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph, Node
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Tensor, TensorType, integer_shape, spell_shape
from ffcli.ir.values import MAX_ELEMENTS, to_array
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input
from ffcli.text import listing, quote


def bind(graph: Graph, dims: Mapping[str, Dim], inputs: Mapping[str, Any] | None = None) -> Graph:
    """The graph built again, so that every rule checks the new sizes.

    `dims` gives sizes by any of their `size_names`. `inputs` become constants: each is a number or nested lists.
    """
    if not dims and not inputs:
        return graph
    constants = _constants(graph, inputs or {})
    known, demands = _solve(graph, dims, constants)
    assembler = Assembler(graph.mesh, checks_lookups=True)
    assembler.sizes.reserve(graph.symbols)
    broken = _first_broken([*graph.constraints, *demands], known, assembler.sizes)
    try:
        _rebuild(graph, known, constants, assembler)
    except Error as error:
        if broken is None:
            raise
        raise Error(broken.cause, details=[f"{': '.join([*error.places, error.cause])}", *error.details]) from None
    if broken and not assembler.has_faults:
        raise broken

    built = assembler.finish(graph.name, graph.outputs)
    # A constant's own value stands in for any default that the file stores under its name.
    given = {name: partial(to_array, TensorType(op.shape, op.dtype, value=op.value)) for name, op in constants.items()}
    return replace(
        graph,
        nodes=built.nodes,
        constraints=built.constraints,
        values=graph.values | Values(lambda: given) if given else graph.values,
        axis_names=FrozenMap(_axis_names(graph)),
    )


def size_names(graph: Graph) -> dict[str, Dim]:
    """Every name that `--dim` takes, with its size: the symbols, and the sizes of inputs as their file spells them."""
    names: dict[str, Dim] = {}
    for node in _inputs(graph).values():
        shape = node.outputs[0].type.shape or ()
        spellings = getattr(node.op, "size_names", None) or (None,) * len(shape)
        for size, spelling in zip(shape, spellings, strict=False):
            if isinstance(size, Expr):
                text = spelling or str(size)
                names |= dict.fromkeys((to_symbol_name(text.strip()), symbol_for(text)), size)
    return names | {name: symbol(name) for name in graph.symbols}


def require_bound(graph: Graph, purpose: str, advice: str = "") -> None:
    """Refuse a graph that still has symbols, for a `purpose` such as "planning"."""
    if not graph.symbols:
        return
    flags = " ".join(f"--dim {name}=N" for name in graph.symbols[:6])
    made = [f"{name} is a size that {node} makes" for name, node in fresh_symbols(graph).items()]
    cause = f"{purpose} needs every size as an integer, but there is no value for {listing(graph.symbols)}"
    raise Error(cause, details=made[:6], hint=f"add {flags}{advice}")


def _inputs(graph: Graph) -> dict[str, Node]:
    return {node.outputs[0].name: node for node in graph.nodes if isinstance(node.op, Input)}


def _axis_names(graph: Graph) -> dict[str, tuple[str | None, ...]]:
    """The symbols that the inputs have before they are bound, by which the batch and the sequence are told later."""
    names = {}
    for name, node in _inputs(graph).items():
        shape = node.outputs[0].type.shape or ()
        earlier = graph.axis_names.get(name) or (None,) * len(shape)
        own = [size.text if isinstance(size, Expr) and size.text in size.symbols else None for size in shape]
        names[name] = tuple(first or second for first, second in zip(earlier, own, strict=False))
    return names


def _constants(graph: Graph, values: Mapping[str, Any]) -> dict[str, Constant]:
    """The constant that each of some inputs becomes."""
    inputs = _inputs(graph) if values else {}
    constants = {}
    for name, value in values.items():
        if name not in inputs:
            raise unknown("input", name, inputs, hint=f"the model's inputs are {listing(map(quote, inputs))}")
        with within(f"the value of input {quote(name)}"):
            constants[name] = _constant(inputs[name].outputs[0].type, value)
    return constants


def _constant(declared: TensorType, value: Any) -> Constant:
    if declared.dtype in CONTAINERS:
        raise Error(f"only a tensor can be a constant, but this is of type {declared.dtype}")
    if value is None:
        raise Error("expected a number or nested lists, found null")
    constant = Constant.parse({"value": value, "dtype": declared.dtype}, "field")
    if constant.symbols():
        raise Error(f"expected numbers, found {quote(value)}")
    if declared.shape is None:
        return constant
    sizes = integer_shape(declared.shape)
    if not constant.shape and sizes and math.prod(sizes) <= MAX_ELEMENTS:  # one number fills a small tensor
        return Constant(shape=sizes, dtype=constant.dtype, value=(constant.value or ()) * math.prod(sizes))
    pairs = zip(declared.shape, constant.shape, strict=False)
    if len(declared.shape) != len(constant.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise Error(f"it has shape {spell_shape(constant.shape)}, but the input is {spell_shape(declared.shape)}")
    return constant


def _solve(
    graph: Graph, dims: Mapping[str, Dim], constants: Mapping[str, Constant]
) -> tuple[dict[str, Dim], list[Condition]]:
    """The symbols' values that follow from the given sizes, and what is left to demand of the other symbols."""
    names = {name: symbol(name) for name in dims} if set(graph.symbols).issuperset(dims) else size_names(graph)
    equations = []
    for name, value in dims.items():
        if name not in names:
            hint = f"the model has {listing(graph.symbols)}" if graph.symbols else "the model has no symbolic size"
            raise unknown("symbol", name, names, hint=hint)
        equations.append((names[name], value, f"{name}={value}"))
    for name, constant in constants.items():
        for size, value in zip(graph.tensors[name].type.shape or (), constant.shape, strict=False):
            equations.append((size, value, f"the value of {quote(name)}, which is {spell_shape(constant.shape)},"))

    known: dict[str, Dim] = {}
    demands: list[Condition] = []
    for size, value, given in sorted(equations, key=lambda equation: str(equation[0]) not in graph.symbols):
        if str(size) in graph.symbols and str(size) not in known:
            known[str(size)] = value
            continue
        equation = Constraint(substitute(size, known), "==", value)
        found = solved(equation)
        needed = [Constraint(result, ">=", 0) for result in found.values()] or [equation]
        if any(constraint.holds is False for constraint in needed):
            already = f" is {equation.left}" if isinstance(equation.left, int) else f" cannot be {value}"
            raise Error(f"{given} does not fit: {size}{already}")
        known = {name: substitute(old, found) for name, old in known.items()} | found
        demands += needed
    return known, demands


def _first_broken(constraints: Iterable[Condition], values: Mapping[str, Dim], sizes: Sizes) -> Error | None:
    """Record what is left of each constraint, and return the complaint about the first that cannot hold."""
    broken = None
    for constraint in constraints:
        given = ", ".join(f"{name}={values[name]}" for name in sorted(constraint.symbols) if name in values)
        try:
            sizes.require(constraint.substitute(values), f"{given} breaks the constraint {quote(str(constraint))}")
        except Error as error:
            broken = broken or error
    return broken


def _rebuild(graph: Graph, values: Mapping[str, Dim], constants: Mapping[str, Constant], assembler: Assembler) -> None:
    known, seen = dict(values), set(values)
    for node in graph.nodes:
        stated = [_restated(tensor, known) for tensor in node.outputs]
        op = constants.get(node.outputs[0].name) or node.op.substitute(known)
        op = assembler.resolved(op, node.inputs)
        added = assembler.add(node.name, op, node.inputs, stated, scope=node.scope, stage=node.stage)
        known.update(_resolved(node, added, seen))
    if len(known) > len(values):
        assumed, assembler.sizes.constraints = assembler.sizes.constraints, {}
        if (broken := _first_broken(assumed, known, assembler.sizes)) and not assembler.has_faults:
            raise broken


def _resolved(old: Node, new: Node, seen: set[str]) -> Iterator[tuple[str, Dim]]:
    """The fresh symbols that a node made for want of a formula, and that the values have now settled."""
    for before, after in zip(old.outputs, new.outputs, strict=True):
        for was, now in zip(before.type.shape or (), after.type.shape or (), strict=False):
            if isinstance(was, Expr) and not seen.issuperset(was.symbols):
                seen.update(was.symbols)
                if was.text in was.symbols and now != was:
                    yield was.text, now


def _restated(tensor: Tensor, values: Mapping[str, Dim]) -> Stated:
    """The old shape as a hint, for the sizes that no rule can give again: fresh symbols and declared shapes."""
    shape = tensor.type.shape and tuple(substitute(size, values) for size in tensor.type.shape)
    return Stated.of(tensor)._replace(shape=shape, binding=False)
