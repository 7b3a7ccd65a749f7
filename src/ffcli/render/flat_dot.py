"""The two DOT drawings of FlexFlow's tool: a node for each node of the graph, with no clusters."""

from __future__ import annotations

from collections.abc import Iterable

from ffcli import sp
from ffcli.analysis.structure import sources
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import Tensor, spell_shape
from ffcli.render.dot_text import quoted_label
from ffcli.render.picture.palette import FAMILIES
from ffcli.text import quote

#: Longer lines of a label are cut short.
MAX_LINE = 72

_FAKE = "FAKE"
_STYLE = [
    '  node [shape=box, style="rounded,filled", fillcolor=white, color="#6b7280", fontname=Helvetica, fontsize=10];',
    '  edge [color="#6b7280", arrowsize=0.7, fontname=Helvetica, fontsize=8];',
]


def flat_dot(graph: Graph) -> str:
    """An edge for each operand, with the operand's role on it where a node has several."""
    ids = _ids(graph)
    early = set(sources(graph))
    edges = []
    for node in graph.nodes:
        for index, name in enumerate(node.inputs):
            if name:
                producer = graph.producers[name].name
                role = f", label={_label([node.op.operand_name(index)])}" if len(node.inputs) > 1 else ""
                # Heavy edges are drawn straight, which keeps weights from dragging the model sideways.
                edges.append(f"{ids[producer]} -> {ids[node.name]} [weight={1 if producer in early else 8}{role}]")
    return _document(graph, edges)


def preprocessed_dot(graph: Graph) -> str:
    """What `sources-first` decomposes: every source comes before FAKE, and FAKE before all that read one.

    Edges that other paths imply are left out.
    """
    ids = _ids(graph)
    early = dict.fromkeys(ids[name] for name in sources(graph))
    edges = [(ids[producer.name], ids[consumer.name]) for producer, consumer in graph.edges()]
    edges += [(_FAKE, target) for source, target in edges if source in early and target not in early]
    edges += [(source, _FAKE) for source in early]
    reduced = sp.transitive_reduction(sp.Dag([*ids.values(), _FAKE], edges))
    fake = f'{_FAKE} [label={_FAKE}, shape=diamond, style=""]'
    return _document(graph, [fake, *(f"{source} -> {target}" for source, target in reduced.edges)])


def _ids(graph: Graph) -> dict[str, str]:
    return {node.name: f"n{number}" for number, node in enumerate(graph.nodes)}


def _document(graph: Graph, statements: Iterable[str]) -> str:
    nodes = [
        f'n{number} [label={_label(_lines(node))}, fillcolor="{FAMILIES[node.op.family].fill}"]'
        for number, node in enumerate(graph.nodes)
    ]
    return "\n".join(["digraph {", *_STYLE, *(f"  {line};" for line in (*nodes, *statements)), "}", ""])


def _lines(node: Node) -> list[str]:
    """Its name, its operator with the attributes that are not at their defaults, and its outputs."""
    attrs = {} if node.op.family == "source" else node.op.model_dump(mode="json", exclude_defaults=True)
    settings = [f"{key}={value if isinstance(value, str) else quote(value)}" for key, value in attrs.items()]
    rows = [", ".join(settings[start : start + 3]) for start in range(0, min(len(settings), 12), 3)]
    return [node.name, node.op.name, *rows, *(line for tensor in node.outputs[:6] for line in _type_lines(tensor))]


def _type_lines(tensor: Tensor) -> list[str]:
    shape, dtype, parallel = tensor.type[:3]
    degrees = [parallel.phrase(role) for role in parallel.roles if parallel.degree(role) > 1] if parallel else []
    return [f"{dtype or 'unknown'} {spell_shape(shape)}", *degrees]


def _label(lines: Iterable[str]) -> str:
    half = MAX_LINE // 2
    return quoted_label(*(line if len(line) <= MAX_LINE else f"{line[:half]}...{line[3 - half :]}" for line in lines))
