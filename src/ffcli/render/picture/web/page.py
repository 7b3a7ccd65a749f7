"""The web page: an outline as JSON, in one file with the scripts that draw it.

`outline.js` reads the data. What there is one of for each leaf or node is kept in flat lists, which a browser
parses many times as fast as a list of objects. Those lists are in the order of the scopes; the series-parallel
nesting has its own order, and says which leaf is at each of its positions.
"""

from __future__ import annotations

import html
import json
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import accumulate
from string import Template
from typing import Any, TypeAlias

from ffcli.analysis.structure import decompose
from ffcli.analysis.summary import Counts
from ffcli.analysis.transformers_names import transformers_names
from ffcli.errors import Notice
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import spell_shape
from ffcli.render.dot_text import showable
from ffcli.render.picture.folding.boxes import Box, Item, contents, title
from ffcli.render.picture.leaves.leaf import Appearance, Leaf
from ffcli.render.picture.leaves.wording import task_axis
from ffcli.render.picture.measures import Measures, Metric
from ffcli.render.picture.outline import Outline
from ffcli.render.picture.palette import FAMILIES, shade
from ffcli.render.picture.unfolding import MAX_ROWS, Unfolding, unfoldings
from ffcli.render.picture.view import added_barriers
from ffcli.text import quote

_LIBRARIES = ("dagre", "panzoom")
_SCRIPTS = ("outline", "drawing", "panel", "plan", "search", "sharing", "main")
_SHADES = 21
#: An attribute that is longer, such as a subgraph or a table of values, is cut short.
MAX_VALUE = 300

#: What the page says of a selected node: headings, each over rows of a name and a value.
_Details: TypeAlias = dict[str, list[tuple[str, str]]]


def page(outline: Outline, unfolding: Unfolding, color_by: Metric | None, heading: str) -> str:
    """The whole file. It starts with the view of `unfolding`."""
    present = {leaf.appearance.family for leaf in outline.leaves}
    data = {
        "title": heading,
        "families": {family: swatch._asdict() for family, swatch in FAMILIES.items() if family in present},
        "shades": [shade(i / (_SHADES - 1)) for i in range(_SHADES)],
        "start": {"colorBy": color_by, "leaf": unfolding.focus, "first": unfolding.root.start},
        "nestings": {"scopes": _nesting(outline, unfolding), "sp": _series_parallel(outline)},
        **_leaves(outline.leaves),
        **_model(outline),
    }
    # With no "<" in it, no name can end the script element or open a comment in it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        title=html.escape(showable(heading)),
        style=_asset("page.css"),
        data=text,
        libraries="\n".join(map(_library, _LIBRARIES)),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )


def _asset(path: str) -> str:
    return (files(__package__) / path).read_text(encoding="utf-8")


def _library(name: str) -> str:
    licence, code = _asset(f"vendor/{name}/LICENSE"), _asset(f"vendor/{name}/{name}.min.js")
    return f"<script>/* {name}\n{licence}*/\n{code}\n</script>"


def _offsets(lists: Iterable[Sequence[object]]) -> list[int]:
    """Where each of some lists starts once they are joined, and where the last ends."""
    return list(accumulate(map(len, lists), initial=0))


def _leaves(leaves: Sequence[Leaf]) -> dict[str, Any]:
    """A title or a tensor's name is 0 where it is the name of the leaf's node."""
    appearances = {
        appearance: number for number, appearance in enumerate(dict.fromkeys(leaf.appearance for leaf in leaves))
    }
    reads = [read for leaf in leaves for read in leaf.reads]
    return {
        "appearances": [_appearance(appearance) for appearance in appearances],
        "appearance": [appearances[leaf.appearance] for leaf in leaves],
        "titles": [0 if leaf.title == leaf.nodes[0] else leaf.title for leaf in leaves],
        "firstRead": _offsets(leaf.reads for leaf in leaves),
        "readSource": [read.source for read in reads],
        "readPort": [read.port for read in reads],
        "results": [(index, port) for index, leaf in enumerate(leaves) for port in leaf.results],
        "firstNode": _offsets(leaf.nodes for leaf in leaves),
        "names": [name for leaf in leaves for name in leaf.nodes],
        "firstTensor": _offsets(leaf.tensors for leaf in leaves),
        "tensors": [0 if name == leaf.nodes[0] else name for leaf in leaves for name in leaf.tensors],
    }


def _appearance(appearance: Appearance) -> dict[str, Any]:
    ports = [port._asdict() for port in appearance.ports]
    return {
        "operator": appearance.operator,
        "family": appearance.family,
        "lines": appearance.lines,
        "ports": ports,
        "fault": appearance.fault,
    }


def _nesting(outline: Outline, unfolding: Unfolding) -> dict[str, Any]:
    """Boxes nest as objects and leaves as their positions. `prefix` is how much of a title its boxes spell."""
    leaves = outline.leaves
    prefix = [0] * len(leaves)

    def entry(item: Item, outer: tuple[str, ...]) -> Any:
        name = title(leaves, item, outer)
        if isinstance(item, int):
            prefix[item] = len(leaves[item].title) - len(name) if leaves[item].title.endswith(name) else 0
            return item
        scope = item.scope if item.kind == "scope" else outer
        children = [entry(child, scope) for child in item.children]
        required = {"kind": item.kind, "title": name, "start": item.start, "stop": item.stop, "children": children}
        return required | {key: value for key, value in _optional_keys(outline, item, unfolding).items() if value}

    return {
        "root": entry(outline.root, ()),
        "prefix": prefix,
        "edges": outline.edges_of(outline.root),
        "barriers": list(added_barriers(outline)),
        "captions": list(outline.captions()),
    }


def _optional_keys(outline: Outline, box: Box, unfolding: Unfolding) -> dict[str, Any]:
    return {
        "contents": box.kind != "repeat" and contents(outline.leaves, box),
        "path": ".".join(box.scope) if box.kind == "scope" else box.kind == "stage" and title(outline.leaves, box, ()),
        "remark": outline.devices_of(box),
        "open": box in unfolding.opened,
        "chosen": box is unfolding.root,
        "shown": box in unfolding.copies and box.children.index(unfolding.copies[box]),
    }


def _series_parallel(outline: Outline) -> dict[str, Any]:
    result = decompose(outline.subject)
    with warnings.catch_warnings(record=True) as caught:  # about this view alone, so they go in its caption
        warnings.simplefilter("always", Notice)
        composed = outline.by_composition(result)
    # Compositions lie side by side, so fewer are open at first than a picture has room for.
    views = unfoldings(composed)
    nesting = _nesting(composed, views[len(views) // 2] if len(composed.leaves) > MAX_ROWS else views[-1])
    nesting["captions"] += [str(warning.message) for warning in caught]
    index = {leaf.nodes[0]: number for number, leaf in enumerate(outline.leaves)}
    witness = [str(name) for name in result.witness or ()]
    roles = []
    for position, leaf in enumerate(composed.leaves) if witness else ():
        roles += [(position, "abcd"[witness.index(name)]) for name in leaf.nodes if name in witness]
    return nesting | {"order": [index[leaf.nodes[0]] for leaf in composed.leaves], "witness": roles}


def _model(outline: Outline) -> dict[str, Any]:
    """What a plain DAG lacks: attributes, other names, costs and perhaps a plan."""
    graph, measures = outline.graph, outline.measures
    if graph is None or measures is None:
        return {"sheets": [], "sheet": [], "aliases": [], "measures": {}, "plan": None}
    nodes = {node.name: node for node in graph.nodes}
    listed = [nodes[name] for leaf in outline.leaves for name in leaf.nodes]
    # Like nodes share one sheet, which keeps the page of a deep model small.
    sheets: list[tuple[str, _Details]] = []
    numbers: dict[Hashable, int] = {}
    sheet_of = []
    for node in listed:
        counts = measures.summary.counts.get(node.name, Counts())
        operands = [graph.tensors[name].type[:3] if name else None for name in node.operands]
        output = node.outputs[0]
        planned = measures.remarks.dtypes.get(output.name), measures.remarks.collectives.get(output.name)
        key = (node.op.name, node.op, node.mapping, node.stage, node.error, counts, output.type[:3], planned, *operands)
        sheet_of.append(numbers.setdefault(key, len(sheets)))
        if sheet_of[-1] == len(sheets):
            sheets.append((node.op.title, _sheet(graph, node, counts, measures)))
    return {
        "sheets": sheets,
        "sheet": sheet_of,
        "aliases": list(_aliases(outline, graph, listed)),
        "measures": {metric: _measure(measures, metric, outline.leaves) for metric in measures.available},
        "plan": measures.plan_figures(),
    }


def _aliases(outline: Outline, graph: Graph, nodes: Sequence[Node]) -> Iterator[tuple[int, str, str]]:
    """The other names that a search finds a node by: its number, the name, and what kind of name that is."""
    at_ports = {name for leaf in outline.leaves for name in leaf.tensors}
    theirs = transformers_names(graph)
    for number, node in enumerate(nodes):
        for tensor in node.outputs:
            if tensor.name != node.name and tensor.name not in at_ports:
                yield number, tensor.name, "tensor"
        # The search itself passes over a prefix, such as "model.".
        if (stored := theirs.get(node.name)) and not stored.name.endswith(node.name):
            yield number, stored.name, "in transformers"


def _sheet(graph: Graph, node: Node, counts: Counts, measures: Measures) -> _Details:
    def described(name: str) -> str:
        tensor = graph.tensors[name].type
        dtype = measures.remarks.dtypes.get(name) or tensor.dtype or "of unknown type"
        return f"{spell_shape(tensor.shape)} {dtype}" + (f" in {tensor.parallel}" if tensor.parallel else "")

    exact = []
    for noun, amount in (("parameters", counts.parameters), ("MACs", counts.macs)):
        if (value := amount.value) != 0:
            exact.append((noun, "unknown" if value is None else f"{value:,}" if isinstance(value, int) else str(value)))
    sheet = {
        "Error": [("cause", node.error)] if node.error else [],
        "Collectives, for each microbatch going forward": measures.collectives_of(node),
        "Attributes": [(key, quote(value, MAX_VALUE)) for key, value in node.op.attrs().items()],
        "Inputs": [(node.op.operand_name(i), described(name)) for i, name in enumerate(node.operands) if name],
        "Outputs": [(f"output {i}", described(tensor.name)) for i, tensor in enumerate(node.outputs)],
        "Pipeline": [("stage", str(node.stage))] if node.stage else [],
        "Mapping": [(f"axis {i}", task_axis(axis)) for i, axis in enumerate(node.mapping)],
        "Exact counts": exact,
    }
    return {heading: rows for heading, rows in sheet.items() if rows}


def _measure(measures: Measures, metric: Metric, leaves: Sequence[Leaf]) -> dict[str, Any]:
    measure = measures.of(metric)
    words = {"meaning": measure.meaning, "unit": measure.unit, "noun": measure.noun, "proviso": measure.proviso}
    return words | {"perDevice": measure.per_device, "values": [measure.total([leaf]) for leaf in leaves]}
