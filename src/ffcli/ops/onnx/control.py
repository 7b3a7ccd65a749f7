"""Operators that run subgraphs: If, Loop, Scan and SequenceMap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.errors import CannotRun, Error
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import numpy_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import OMITTED, Contents, Element, TensorType, axis_index
from ffcli.lazy import Array, np
from ffcli.ops.on_sizes import choose
from ffcli.ops.onnx import rules
from ffcli.ops.onnx.call import Call, runner, shape_rule
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.onnx.running import run
from ffcli.ops.onnx.sequences import listed, merged, sequence
from ffcli.ops.onnx.standard import inner_call
from ffcli.ops.onnx.subgraphs import Body
from ffcli.text import quote

#: A Loop that has not ended by then is taken never to.
MAX_ITERATIONS = 100_000

declare_operands("If", "condition")
declare_operands("Loop", "trip_count condition")


def _own(n: Call) -> Sequence[TensorType]:
    return n.operands[: len(n.operands) - len(n.captures)]


def _only(tensor: TensorType) -> Dim | None:
    """The value of a condition or a count."""
    element = tensor.value[0] if tensor.value else None
    return element if isinstance(element, int | Expr) else None


def _times(count: Dim | None, each: Dim | None) -> Dim | None:
    return 0 if each == 0 else None if count is None or each is None else count * each


@shape_rule("If")
def _branch(n: Call) -> list[TensorType]:
    condition = _only(n.operand(0))
    names = ["then_branch", "else_branch"]
    found, failures = [], []
    for name in [names[not condition]] if isinstance(condition, int) else names:
        try:
            body = Body(n, name)
            found.append((body, body.run([])))
        except Error as error:  # a branch that cannot work on these shapes is not the one taken
            failures.append(error)
    if not found:
        raise failures[0]

    def either(a: Element, b: Element) -> Element:
        sizes = isinstance(a, int | Expr) and isinstance(b, int | Expr)
        return a if a == b else choose(condition, a, b) if sizes and condition is not None else None  # type: ignore[arg-type]

    (first, a), (second, b) = found[0], found[-1]
    first.pass_on(constraint for constraint in first.sizes.constraints if second.sizes.implies(constraint))
    n.inner_macs = either(a.macs, b.macs)  # type: ignore[assignment]
    results = []
    for x, y in zip(a.outputs, b.outputs, strict=True):
        shape = value = contents = None
        if x.shape is not None and y.shape is not None and len(x.shape) == len(y.shape):
            shape = n.filled(list(map(either, map(first.outside, x.shape), map(second.outside, y.shape))))
        if x.shape == y.shape and x.value is not None and y.value is not None:
            value = tuple(map(either, map(first.outside, x.value), map(second.outside, y.value)))
        if (p := first.exported_contents(x.contents)) and (q := second.exported_contents(y.contents)):
            contents = p if p == q else merged(p, q)._replace(length=either(p.length, q.length))  # type: ignore[arg-type]
        results.append(TensorType(shape, x.dtype or y.dtype, value=value, contents=contents))
    return results


class _Iteration:
    """A body that is run again and again on a state. A size of the state that changes gets a symbol."""

    def __init__(self, n: Call, initial: Sequence[TensorType]) -> None:
        self.body, self.initial, self.state = Body(n, "body"), initial, list(initial)
        self.changing: set[Dim] = set()

    def settle(self, before: Sequence[TensorType], after: Sequence[TensorType]) -> Sequence[TensorType]:
        """Run until the state's types hold for every pass. Loop's arguments come before it, and Scan's after."""
        while True:
            outputs, self.macs = self.body.run([*before, *self.state, *after])
            self.next = outputs[bool(before) :][: len(self.state)]
            widened = [self._widened(old, new) for old, new in zip(self.state, self.next, strict=True)]
            if widened == self.state:
                return outputs
            self.state = widened

    def final(self, count: Dim | None) -> list[TensorType]:
        """The state after so many passes."""
        results = []
        for first, old, new in zip(self.initial, self.state, self.next, strict=True):
            shape: Any = old.shape and tuple(
                self._after(a, b, c, count) for a, b, c in zip(first.dims, old.shape, new.dims, strict=True)
            )
            contents = old.contents
            if contents and first.contents and new.contents:
                length = self._after(first.contents.length, contents.length, new.contents.length, count)
                contents = contents._replace(length=length)
            results.append(self.body.exported(old._replace(shape=shape, contents=contents)))
        return results

    def _after(self, first: Dim | None, old: Dim | None, new: Dim | None, count: Dim | None) -> Dim | None:
        if old not in self.changing or first is None or old is None or new is None or count is None:
            return old
        if (growth := self.body.outside(new - old)) is not None:
            return first + count * growth
        return old if self.body.outside(new) is None else choose(self.body.sizes.minimum(1, count), new, first)

    def _size(self, old: Dim, new: Dim | None) -> Dim:
        if old == new or old in self.changing:
            return old
        self.changing.add(symbol := self.body.sizes.fresh())
        return symbol

    def _widened(self, old: TensorType, new: TensorType) -> TensorType:
        shape = contents = None
        if old.shape is not None and new.shape is not None and len(old.shape) == len(new.shape):
            shape = tuple(map(self._size, old.shape, new.shape))
        if old.contents == new.contents:
            contents = old.contents
        elif old.contents and new.contents:
            length = None if old.contents.length is None else self._size(old.contents.length, new.contents.length)
            contents = merged(old.contents, new.contents)._replace(length=length)
        # A body may unwrap an optional that it is given, and pass on what was in it.
        dtype = new.dtype if old.dtype == "optional" else old.dtype
        return TensorType(shape, dtype, value=old.value if old.value == new.value else None, contents=contents)

    def stacked(self, tensor: TensorType, count: Dim, axis: int = 0) -> TensorType:
        each = self.body.exported(tensor._replace(value=None))
        if each.shape is None:
            return each
        axis = axis_index(axis, len(each.shape) + 1)
        return each._replace(shape=(*each.shape[:axis], count, *each.shape[axis:]))


@shape_rule("Loop")
def _loop(n: Call) -> list[TensorType]:
    limit, condition = (n.operand(index) if n.has(index) and index < len(_own(n)) else OMITTED for index in (0, 1))
    state = _own(n)[2:]
    passes = _Iteration(n, state)
    count, starts = _only(limit), _only(condition) if condition is not OMITTED else 1
    number = passes.body.sizes.fresh()
    if count is not None:
        passes.body.sizes.observe(count - 1 - number)
    before = [TensorType((), "int64", value=(number,)), TensorType((), "bool", value=(True,))]
    goes_on, *outputs = passes.settle(before, [])
    if count is None or starts is None or (condition is not OMITTED and _only(goes_on) != 1):
        count = 0 if starts == 0 else None
    else:
        count = starts * n.sizes.maximum(count, 0)
    if count is not None and n.sizes.at_most(1, count):
        passes.body.pass_on(passes.body.sizes.constraints)
    n.inner_macs = _times(count, passes.macs)
    scanned = outputs[len(state) :]
    rows = n.filled([count])[0] if scanned else 0
    return [*passes.final(count), *(passes.stacked(tensor, rows) for tensor in scanned)]


@shape_rule("Scan")
def _scan(n: Call) -> list[TensorType]:
    """In opset 8, lengths come first and every tensor has a batch axis."""
    batched = n.opset < 9
    operands = [n.like(n.shape(index)[batched:], index) for index in range(batched, len(_own(n)))]
    state, inputs = operands[: -n["num_scan_inputs"]], operands[-n["num_scan_inputs"] :]
    axes = [
        axis_index(a, len(x.dims)) for a, x in zip(n.get("scan_input_axes") or [0] * len(inputs), inputs, strict=True)
    ]
    rows = [x._replace(shape=x.dims[:axis] + x.dims[axis + 1 :]) for x, axis in zip(inputs, axes, strict=True)]
    passes, count = _Iteration(n, state), inputs[0].dims[axes[0]]
    scanned = passes.settle([], rows)[len(state) :]
    if n.sizes.at_most(1, count):
        passes.body.pass_on(passes.body.sizes.constraints)
    places = n.get("scan_output_axes") or [0] * len(scanned)
    results = [*passes.final(count), *(passes.stacked(y, count, a) for y, a in zip(scanned, places, strict=True))]
    batch = n.shape(1)[0] if batched else 1
    n.inner_macs = _times(batch * count, passes.macs)
    return [passes.stacked(tensor, batch) for tensor in results] if batched else results


@shape_rule("SequenceMap")
def _sequence_map(n: Call) -> list[TensorType]:
    body = Body(n, "body")

    def item(tensor: TensorType) -> TensorType:
        if tensor.dtype != "sequence":
            return tensor
        shape, dtype = (tensor.contents or Contents(None, None))[:2]
        sizes = (body.sizes.fresh() if size is None else size for size in shape or ())
        return TensorType(None if shape is None else tuple(sizes), dtype)

    outputs, macs = body.run(list(map(item, _own(n))))
    length = (n.operand(0).contents or Contents(None, None)).length
    n.inner_macs = _times(length, macs)
    return [sequence(body.exported_contents(listed([y])._replace(length=length, items=None))) for y in outputs]


def _subgraph(n: Call, attribute: str, at: LocalShards, arrays: Sequence[Array]) -> Callable[..., list[Array]]:
    """One of a node's subgraphs, as a function from its inputs to its outputs."""
    graph: Mapping[str, Any] = n[attribute]["graph"]
    outer = dict(zip(n.captures, arrays[len(arrays) - len(n.captures) :], strict=True))

    def call(*arguments: Array) -> list[Array]:
        known = {"": None, **outer, **dict(zip(graph["inputs"], arguments, strict=True))}
        for node in graph["nodes"]:
            operands = [known[name] for name in (*node["inputs"], *node.get("captures", ()))]
            try:
                results = run(inner_call(node, (), n), operands, LocalShards((), (), at.random))
            except Error as error:
                raise error.within(f"{attribute}: node {quote(node['name'])}") from None
            known.update(zip(filter(None, node["outputs"]), results, strict=True))
        return [known[name] for name in graph["outputs"]]

    return call


def _uncaptured(n: Call, arrays: Sequence[Array]) -> list[Array]:
    return list(arrays[: len(arrays) - len(n.captures)])


@runner("If")
def _run_branch(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    return _subgraph(n, "then_branch" if arrays[0].item() else "else_branch", at, arrays)()


@runner("Loop")
def _run_loop(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    body = _subgraph(n, "body", at, arrays)
    limit, condition, *carried = [*_uncaptured(n, arrays), None, None][: max(2, len(arrays) - len(n.captures))]
    going = np.array(True) if condition is None else condition
    scanned = []
    for count in itertools.count() if limit is None else range(limit.item()):
        if not going.item():
            break
        if count == MAX_ITERATIONS:
            raise CannotRun(f"the loop has not ended after {MAX_ITERATIONS:,} iterations")
        going, *results = body(np.array(count, np.int64), going, *carried)
        carried, rest = results[: len(carried)], results[len(carried) :]
        scanned.append(rest)
    if scanned:
        return [*carried, *map(np.stack, zip(*scanned, strict=True))]
    # With no iteration to show them, the shapes of what is stacked come from inference.
    types = rules.infer(replace(n, outputs=tuple(range(len(n["body"]["graph"]["outputs"]) - 1))))[len(carried) :]
    shapes = [[size if isinstance(size, int) else 0 for size in tensor.shape or (0,)] for tensor in types]
    return [*carried, *(np.zeros(s, numpy_dtype(t.dtype or "float32")) for s, t in zip(shapes, types, strict=True))]


@runner("Scan")
def _run_scan(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    body, operands = _subgraph(n, "body", at, arrays), _uncaptured(n, arrays)
    if n.opset >= 9:
        return _scan_sample(n, body, operands)
    if operands[0] is not None and (operands[0] != operands[-1].shape[1]).any():
        raise CannotRun("a Scan of opset 8 cannot be run on sequences of several lengths")
    samples = [_scan_sample(n, body, [np.asarray(x) for x in sample]) for sample in zip(*operands[1:], strict=True)]
    return list(map(np.stack, zip(*samples, strict=True)))


def _scan_sample(n: Call, body: Callable[..., list[Array]], operands: Sequence[Array]) -> list[Array]:
    count = len(operands) - n["num_scan_inputs"]
    carried, sequences = list(operands[:count]), []
    axes, backwards = n.get("scan_input_axes"), n.get("scan_input_directions") or n.get("directions")
    for index, x in enumerate(operands[count:]):
        x = np.moveaxis(x, axes[index] if axes else 0, 0)
        sequences.append(x[::-1] if backwards and backwards[index] else x)
    steps = []
    for items in zip(*sequences, strict=True):
        results = body(*carried, *map(np.asarray, items))
        carried = results[:count]
        steps.append(results[count:])
    axes, backwards = n.get("scan_output_axes"), n.get("scan_output_directions")
    for index, items in enumerate(zip(*steps, strict=True)):
        carried.append(np.stack(items[::-1] if backwards and backwards[index] else items, axes[index] if axes else 0))
    return carried


@runner("SequenceMap")
def _run_sequence_map(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    body, operands = _subgraph(n, "body", at, arrays), _uncaptured(n, arrays)
    rows = [body(*(x[i] if isinstance(x, list) else x for x in operands)) for i in range(len(operands[0]))]
    return [[row[place] for row in rows] for place in range(len(n["body"]["graph"]["outputs"]))]
