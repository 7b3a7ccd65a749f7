"""In-place writes through views, turned into a graph in which no tensor changes.

In PyTorch, `y[:, 0] = 0` takes a view of `y` and writes to it, which changes `y` and every other view of it. Here each
of the program's tensors is a `Variable`, which knows the tensor of ours that holds its present value. A write to a view
goes back through the operators that made the view, each undone in turn, and so gives its base a new value. A view that
is read after its base has changed is taken again. A program with no writes gets no extra node.
"""

from __future__ import annotations

from collections.abc import Callable

from ffcli.formats.pytorch.lowering import Lowering
from ffcli.ir.dim import Dim, product
from ffcli.ir.graph import Node
from ffcli.ir.tensor import Tensor
from ffcli.ops.indexing import Take
from ffcli.ops.movement import Slice, Split, Transpose
from ffcli.ops.reshaping import Reshaping


class Variable:
    """A tensor of the program: one that owns its memory, or a view of another."""

    def __init__(self, tensor: Tensor | Callable[[], Tensor], base: Variable | None = None) -> None:
        """`tensor` may be a function that adds it, so that a weight goes just ahead of the first node that reads it."""
        self._tensor = tensor
        self._base = base
        #: The value that the base had when this view was last taken.
        self._taken_from = base._present() if base else None

    def read(self, c: Lowering) -> Tensor:
        """The present value."""
        for view in reversed(self._views()):
            assert view._base is not None
            if view._taken_from is not view._base._present():
                source = view._base._present()
                view._tensor, view._taken_from = _replayed(c, view._steps(c), source), source
        return self._present()

    def write(self, c: Lowering, value: Tensor) -> None:
        """Give it a new value, of the same shape and type."""
        self.read(c)
        owner = self
        for view in self._views():
            assert view._base is not None
            value, owner = _written_back(c, view._steps(c), view._base._present(), value), view._base
        owner._tensor = value

    def _present(self) -> Tensor:
        if not isinstance(self._tensor, Tensor):
            self._tensor = self._tensor()
        return self._tensor

    def _views(self) -> list[Variable]:
        """This and its bases, but for the last, which owns the memory."""
        views, variable = [], self
        while variable._base is not None:
            views.append(variable)
            variable = variable._base
        return views

    def _steps(self, c: Lowering) -> list[tuple[Node, int]]:
        """The nodes that lead from the base to this view, each with the output that the way goes through."""
        steps, tensor = [], self._present()
        while tensor is not self._taken_from:
            node = c.producers[tensor.name]
            steps.append((node, node.outputs.index(tensor)))
            tensor = c.assembler.tensors[node.inputs[0]]
        return steps[::-1]


def _replayed(c: Lowering, steps: list[tuple[Node, int]], x: Tensor) -> Tensor:
    for node, output in steps:
        if node.outputs[output].create_grad:
            x = c.add_node(node.op, [x.name, *node.inputs[1:]]).outputs[output]
        else:
            x = c.detach(x)
    return x


def _written_back(c: Lowering, steps: list[tuple[Node, int]], base: Tensor, value: Tensor) -> Tensor:
    for node, output in reversed(steps):
        whole = c.assembler.tensors[node.inputs[0]]
        value = _undone(c, node, output, whole, value)
    return c.cast(value, base.dtype)


def _undone(c: Lowering, node: Node, output: int, whole: Tensor, part: Tensor) -> Tensor:
    """`whole`, with `part` in place of what `node` takes from it."""
    op = node.op
    if op.name == "identity":
        return part
    if op.name == "real":
        return c.op("complex", part, c.op("imag", whole))
    if op.name == "imag":
        return c.op("complex", c.op("real", whole), part)
    if isinstance(op, Reshaping):
        return c.reshape(part, whole.shape)
    if isinstance(op, Transpose):
        order = op.order(len(whole.shape))
        return c.permute(part, [order.index(axis) for axis in range(len(order))])
    if isinstance(op, Slice):
        return c.op("slice_scatter", whole, part, **vars(op))
    if isinstance(op, Split):
        return c.concat([*node.outputs[:output], part, *node.outputs[output + 1 :]], op.axis)
    if isinstance(op, Take) and (index := _one_index(c.assembler.tensors[node.inputs[1]])) is not None:
        end = None if index == -1 else index + 1
        return c.op("slice_scatter", whole, c.unsqueeze(part, op.axis), axes=[op.axis], starts=[index], ends=[end])

    # Any other view is applied to the elements' numbers, which tells where each of its own came from.
    count = product(whole.shape)
    places = _replayed(c, [(node, output)], c.reshape(c.arange(count), whole.shape))
    flat = [c.reshape(x, [product(x.shape)]) for x in (whole, places, part)]
    return c.reshape(c.op("scatter", *flat), whole.shape)


def _one_index(indices: Tensor) -> Dim | None:
    value = indices.type.value
    return value[0] if value and indices.shape == () and isinstance(value[0], int) else None
