"""The limit that a table of positions puts on a length, where the rows are looked up by a range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import is_integer
from ffcli.ir.graph import Node
from ffcli.ir.op import Op
from ffcli.ir.tensor import Tensor, axis_index
from ffcli.ops.indexing import Embedding, Take
from ffcli.ops.source import Arange

#: The operators that look rows up.
LOOKUPS = ("take", "embedding")
#: Operators whose result has each element of their operand.
_KEEP_ELEMENTS = ("identity", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "broadcast", "cast")
#: How many nodes the indices are followed back through.
MAX_STEPS = 12


def rows_needed(
    op: Op, inputs: Sequence[str], tensors: Mapping[str, Tensor], producers: Mapping[str, Node]
) -> tuple[Dim, Dim] | None:
    """The rows that a lookup's table has, and those that it needs. None if its indices are no range, but data."""
    if isinstance(op, Embedding):
        rows, indices = op.num_embeddings, inputs[0]
    elif isinstance(op, Take) and (table := tensors[inputs[0]].type.shape) is not None:
        rows, indices = table[axis_index(op.axis, len(table))], inputs[1]
    else:
        return None
    end = _end_of_range(indices, tensors, producers)
    return None if end is None else (rows, end)


def _end_of_range(name: str, tensors: Mapping[str, Tensor], producers: Mapping[str, Node]) -> Dim | None:
    """One more than the largest element of a tensor, if it is a range with a number added."""
    offset: Dim = 0
    for _ in range(MAX_STEPS):
        if (node := producers.get(name)) is None or not tensors.keys() >= set(node.operands):
            return None  # a rewrite has removed what it read
        if not is_integer(tensors[name].type.dtype):
            return None
        if isinstance(node.op, Arange):
            return node.op.end + offset if node.op.step == 1 and node.op.end != node.op.start else None
        if node.op.name == "add":
            name, addend = sorted(node.operands, key=lambda operand: len(tensors[operand].type.value or ()) == 1)
            match tensors[addend].type.value:
                case [int() | Expr() as number]:
                    offset += number
                case _:
                    return None
        elif node.op.name in _KEEP_ELEMENTS:
            name = node.inputs[0]
        else:
            return None
    return None
