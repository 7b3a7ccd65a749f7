"""Breaking compound operators down into primitives."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ffcli.errors import Error, Notice
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import find_operator
from ffcli.ops.foreign import Onnx
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from ffcli.rewrite.rules.onnx_formulas import FORMULA_NAMES, FORMULAS, formulas_rule
from ffcli.text import listing, quote

#: What tells a compound operator of another library, for which there may be no formula, from a primitive.
_COMPOUND = re.compile(r"(?<!string)norm(?!al(?!iz))|softmax|attention|rotary|gelu|^lrn$", re.IGNORECASE)


def decompose_ops(graph: Graph, only: Iterable[str] = (), keep: Iterable[str] = ()) -> Graph:
    """Decompose every compound operator, or `only` some, but for those to `keep`.

    A node that cannot be decomposed, such as one whose shape is unknown, is left with a `Notice`.
    """
    compound = list(dict.fromkeys([*DECOMPOSITIONS, *FORMULA_NAMES]))
    chosen, kept = _operators(only), _operators(keep)
    for name in chosen:
        if name not in compound:
            hint = f"these can be: {listing(sorted(compound), 40)}"
            raise Error(f"{name} is a primitive, and cannot be decomposed", hint=hint)
        if name in kept:
            raise Error(f"{name} cannot be both decomposed and kept", hint="leave it out of --only or of --keep")
    names = [name for name in chosen or compound if name not in kept]
    rules = [DECOMPOSITIONS[name] for name in names if name in DECOMPOSITIONS]
    engine = Engine(Draft(graph), [*rules, formulas_rule(names)])
    engine.run()
    result = engine.draft.result()
    left: dict[tuple[str, str], list[str]] = {}
    for node in result.nodes:
        for title, reason in _left_whole(node, names, engine.reasons, everything=not chosen):
            left.setdefault((title, reason), []).append(quote(node.name))
    for (title, reason), nodes in left.items():
        warnings.warn(f"{title} is left whole in {listing(dict.fromkeys(nodes), 3)}: {reason}", Notice, 2)
    return result


def _operators(names: Iterable[str]) -> list[str]:
    """Our operators by any of their spellings, and ONNX's by their types."""
    by_type = {kind.rpartition(".")[2].lower(): formula.called for kind, formula in FORMULAS.items()}
    given = [names] if isinstance(names, str) else names
    return [by_type.get(name.lower()) or find_operator(name).name for name in given]


def _left_whole(
    node: Node, names: Collection[str], reasons: Mapping[str, str], *, everything: bool
) -> Iterator[tuple[str, str]]:
    """What should have been decomposed at a node, and why it was not."""
    op = node.op
    if op.name in names or (isinstance(op, Onnx) and op.kind in FORMULAS and FORMULAS[op.kind].called in names):
        yield op.title, reasons[node.name]
    elif isinstance(op, Onnx) and op.kind in FORMULAS:
        return
    elif everything and op.family == "foreign" and _COMPOUND.search(op.title):
        yield op.title, "there is no formula for it"
    elif isinstance(op, Onnx):
        for title in _nested_types(op.attributes):
            if _COMPOUND.search(title) and (everything or not set(names).isdisjoint(_called(title))):
                yield title, f"it is inside a subgraph of {op.type}"


def _called(title: str) -> list[str]:
    try:
        return _operators(title)
    except Error:
        return []


def _nested_types(attributes: Mapping[str, Any]) -> Iterator[str]:
    for value in attributes.values():
        if isinstance(value, FrozenMap) and "graph" in value:
            for inner in value["graph"]["nodes"]:
                yield inner["type"]
                yield from _nested_types(inner.get("attributes", {}))
