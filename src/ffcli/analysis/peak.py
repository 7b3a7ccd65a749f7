"""The most bytes of activations that are live at once in a forward pass: liveness, in the graph's order.

A tensor is live from the node that makes it to the last node that reads it or a view of it, and a model's outputs stay
to the end. No operator works in place. Where sizes are symbols, the moment of the peak may depend on their values,
so the peak is the maximum of a few formulas.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ffcli.errors import Error
from ffcli.ir.dim import Dim, at_most, substitute, symbols, terms
from ffcli.ir.graph import Graph, Node

#: Moments are ranked by their bytes when every symbol is this. It decides their order, and no result.
_TYPICAL_SIZE = 1024
#: With more moments than this, none is compared with those before it by a proof, which can take milliseconds.
_MAX_PROOFS = 4


class Moment(NamedTuple):
    """The bytes that are live while a node runs."""

    node: Node
    bytes: Dim


def is_alias(node: Node) -> bool:
    """Whether its outputs are its first operand's memory. A parallel graph is counted by its logical tensors."""
    return node.op.view or node.op.family == "parallel"


def peak_moments(graph: Graph, sizes: Mapping[str, Dim], inside: Mapping[str, Sequence[Dim]]) -> list[Moment]:
    """The moments that can be the peak, the likeliest first.

    `sizes` has the bytes of each tensor that takes any. `inside` has the peaks of the branches of each If.
    """
    last_use = _last_uses(graph)
    freed: dict[int, Dim] = {}
    first_at: dict[Dim, Node] = {}
    live: Dim = 0
    for index, node in enumerate(graph.nodes):
        for branch_peak in inside.get(node.name, ()):
            first_at.setdefault(live + branch_peak, node)
        for tensor in node.outputs:
            if size := sizes.get(tensor.name):
                live += size
                end = last_use.get(tensor.name, index)
                freed[end] = freed.get(end, 0) + size
                first_at.setdefault(live, node)
        live -= freed.pop(index, 0)
    return _undominated([Moment(node, size) for size, node in first_at.items()])


def _last_uses(graph: Graph) -> dict[str, int]:
    """For each tensor, the place of the last node that needs its memory."""
    last = dict.fromkeys(graph.outputs, len(graph.nodes))
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        for name in node.inputs:
            last.setdefault(name, index)
        if is_alias(node) and node.inputs:
            ends = [last.get(tensor.name, index) for tensor in node.outputs]
            last[node.inputs[0]] = max(last[node.inputs[0]], *ends)
    return last


def _undominated(moments: list[Moment]) -> list[Moment]:
    """Without each moment that another is known to match or pass at all sizes."""
    typical = dict.fromkeys(symbols(moment.bytes for moment in moments), _TYPICAL_SIZE)

    def rank(moment: Moment) -> int:
        try:
            size = substitute(moment.bytes, typical)
        except Error:  # it divides by a difference of symbols
            return 0
        return size if isinstance(size, int) else 0

    kept: list[Moment] = []
    for moment in sorted(moments, key=rank, reverse=True):
        if any(_term_by_term(moment.bytes, other.bytes) for other in kept):
            continue
        if len(kept) > _MAX_PROOFS or not any(at_most(moment.bytes, other.bytes) for other in kept):
            kept.append(moment)
    return kept


def _term_by_term(smaller: Dim, larger: Dim) -> bool:
    return all(times > 0 and all(atom.never_negative for atom in atoms) for atoms, times in terms(larger - smaller))
