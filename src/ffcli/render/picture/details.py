"""What the web page says of a node that is selected."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TypeAlias

from ffcli.analysis.summary import Counts, Summary
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import TensorType, spell_shape
from ffcli.render.picture.wording import task_axis
from ffcli.text import quote

#: Headings, each over rows of a name and a value.
Sheet: TypeAlias = dict[str, list[tuple[str, str]]]

#: An attribute that is longer, such as a subgraph or a table of values, is cut short.
MAX_VALUE = 300


class Details:
    """Like nodes share one entry, which keeps the page of a deep model small."""

    def __init__(self, summary: Summary) -> None:
        self.entries: list[tuple[str, Sheet]] = []
        self._summary = summary
        self._numbers: dict[Hashable, int] = {}

    def number(self, node: Node) -> int:
        """The index in `entries` of the node's operator and sheet."""
        graph, counts = self._summary.graph, self._summary.counts[node.name]
        operands = (graph.tensors[name].type[:3] if name else None for name in node.operands)
        key = (node.op.name, node.op, node.mapping, node.stage, counts, node.outputs[0].type[:3], *operands)
        number = self._numbers.setdefault(key, len(self.entries))
        if number == len(self.entries):
            self.entries.append((node.op.title, _sheet(graph, node, counts)))
        return number


def _sheet(graph: Graph, node: Node, counts: Counts) -> Sheet:
    operands = ((i, graph.tensors[name].type) for i, name in enumerate(node.operands) if name)
    sheet = {
        "Attributes": [(key, quote(value, MAX_VALUE)) for key, value in node.op.attrs().items()],
        "Inputs": [(node.op.operand_name(i), _type(tensor)) for i, tensor in operands],
        "Outputs": [(f"output {i}", _type(tensor.type)) for i, tensor in enumerate(node.outputs)],
        "Pipeline": [("stage", str(node.stage))] if node.stage else [],
        "Mapping": [(f"axis {i}", task_axis(axis)) for i, axis in enumerate(node.mapping)],
        "Exact counts": list(_counts(counts)),
    }
    return {heading: rows for heading, rows in sheet.items() if rows}


def _type(tensor: TensorType) -> str:
    pieces = f" in {tensor.parallel}" if tensor.parallel else ""
    return f"{spell_shape(tensor.shape)} {tensor.dtype or 'of unknown type'}{pieces}"


def _counts(counts: Counts) -> Iterator[tuple[str, str]]:
    for noun, amount in (("parameters", counts.parameters), ("MACs", counts.macs)):
        if (value := amount.value) != 0:
            yield noun, "unknown" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
