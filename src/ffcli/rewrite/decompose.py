"""Breaking compound operators down into primitives."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from ffcli.errors import Error, Notice
from ffcli.ir.graph import Graph
from ffcli.ir.op import find_operator
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from ffcli.text import listing, quote


def decompose_ops(graph: Graph, only: Iterable[str] = (), keep: Iterable[str] = ()) -> Graph:
    """Decompose every compound operator, or `only` some, but for those to `keep`.

    A node that cannot be decomposed, such as one whose shape is unknown, is left with a `Notice`.
    """
    chosen, kept = _operators(only), _operators(keep)
    for name in chosen:
        if name not in DECOMPOSITIONS:
            hint = f"these can be: {listing(sorted(DECOMPOSITIONS), 40)}"
            raise Error(f"{name} is a primitive, and cannot be decomposed", hint=hint)
        if name in kept:
            raise Error(f"{name} cannot be both decomposed and kept", hint="leave it out of --only or of --keep")
    rules = {name: DECOMPOSITIONS[name] for name in chosen or DECOMPOSITIONS if name not in kept}
    engine = Engine(Draft(graph), rules.values())
    engine.run()
    result = engine.draft.result()
    left: dict[tuple[str, str], list[str]] = {}
    for node in result.nodes:
        if node.op.name in rules:
            left.setdefault((node.op.name, engine.reasons[node.name]), []).append(quote(node.name))
    for (name, reason), nodes in left.items():
        warnings.warn(f"{name} is left whole in {listing(nodes, 3)}: {reason}", Notice, 2)
    return result


def _operators(names: Iterable[str]) -> list[str]:
    return [find_operator(name).name for name in ([names] if isinstance(names, str) else names)]
