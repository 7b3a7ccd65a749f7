"""Leaving the graph that a person would have drawn, and the least graph that computes the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from ffcli.ir.dim import symbols
from ffcli.ir.graph import Graph
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine
from ffcli.rewrite.merging import merge_duplicates
from ffcli.rewrite.rebuilding import inline_decided
from ffcli.rewrite.rule import Rule, lines_of
from ffcli.rewrite.rules import cleanup, folding, fusion
from ffcli.rewrite.rules.recognition import LAYER_NORM, RMS_NORM
from ffcli.rewrite.subgraphs import fold_in_subgraphs


def _on_last_axes(rules: Sequence[Rule]) -> list[Rule]:
    """ONNX's norms take no other axes, and work in single precision."""
    conditions = ["from_front(axes, x.rank) == order(x.rank)[-len(axes):]", "x.dtype != 'float64'"]
    narrowed = []
    for rule in rules:
        has_axes = any("axes=axes" in line for line in lines_of(rule.match))
        narrowed.append(replace(rule, where=[*lines_of(rule.where), *conditions]) if has_axes else rule)
    return narrowed


#: The first opset with RMSNormalization.
_RMS_NORM_OPSET = 23
#: In this order a layer norm is found before the RMS norm that is part of it.
_NORMS = _on_last_axes([*LAYER_NORM, *RMS_NORM])


def simplify(graph: Graph, *, for_training: bool = False) -> Graph:
    """Fold constants and sizes, drop what does nothing, merge what is repeated, and fold batch norms into weights.

    With `for_training`, no layer is folded into another or merged. Inputs, outputs and constraints always stay.
    """
    if for_training:
        return tidy(graph)
    return _until_settled(fold_in_subgraphs(inline_decided(graph)), _fold_and_merge)


def tidy(graph: Graph) -> Graph:
    """Fold shape arithmetic and constants, and drop no-ops, dead nodes and branches not taken. Every layer stays."""
    return _until_settled(inline_decided(graph), clean)


def _until_settled(graph: Graph, rewrite: Callable[[Draft], None]) -> Graph:
    """A round that settles a size which depended on data may leave more to fold."""
    while True:
        draft = Draft(graph)
        rewrite(draft)
        graph = draft.result()
        if not draft.is_stale():
            return graph


def _fold_and_merge(draft: Draft) -> None:
    clean(draft)
    # Merging comes first, since it shows which results have a single reader after all.
    merge_duplicates(draft)
    if draft.found:
        return  # the shapes must be brought up to date before a rule reads them
    engine = Engine(draft, [*cleanup.RULES, *_fusing(draft.graph), *fusion.RULES, *folding.RULES])
    engine.run()
    while merge_duplicates(draft) and not draft.found:
        engine.run()


def _fusing(graph: Graph) -> Sequence[Rule]:
    """The rules that make one node of a written-out norm, where the model's opset has both kinds.

    Libraries write their own RMS norms, so exporters miss them. Nothing else is fused, since a fused kernel rounds
    differently, and a model that takes the phase of a spectrum turns that into another waveform.
    """
    opset = graph.metadata.get("opset")
    return _NORMS if isinstance(opset, int) and opset >= _RMS_NORM_OPSET else []


def clean(draft: Draft) -> None:
    """Tidy a draft in place."""
    _drop_settled_inputs(draft)
    draft.collect(list(draft.nodes))
    Engine(draft, cleanup.RULES).run()


def _drop_settled_inputs(draft: Draft) -> None:
    """A size that depends on data is a true dependence, so a node keeps an edge to where that size first appears."""
    origins: dict[str, str] = {}
    for node in draft.in_order():
        if len(node.operands) < len(node.inputs):
            shapes = (draft.tensors[name].type.shape or () for name in node.operands if name)
            needed = sorted(node.op.symbols() - draft.given_symbols - symbols(chain.from_iterable(shapes)))
            sources = list(dict.fromkeys(origins.get(name, "") for name in needed))
            if all(sources) and len(sources) <= node.op.folded_inputs:
                draft.rewire(node, [*node.operands, *sources])
        for tensor in node.outputs:
            for name in symbols(tensor.type.shape or ()):
                origins.setdefault(name, tensor.name)
