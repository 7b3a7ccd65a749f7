"""Mending an imported model's scopes, which exporters and optimizers leave ragged.

A scope is drawn as one box only if no path leaves it and comes back, and like blocks fold only if they hold the same
leaves. So one node in the wrong scope can spoil a whole picture. These functions change scopes, and never an edge.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ffcli.ir.names import common_prefix
from ffcli.render.picture.folding.boxes import MAX_NESTING
from ffcli.render.picture.leaves.leaf import Appearance, Leaf

#: An outermost scope with this share of the layers only wraps the model.
_WRAPPED_SHARE = 0.8


def mend_scopes(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Moves into a scope each leaf beside it that lies on a path out of that scope and back.

    An optimizer leaves the nodes that it makes with no scope, and each would cut the scopes around it in two.
    """
    leaves = _without_common_first_steps(leaves)
    scopes = _with_one_in_each_block(leaves)
    for depth in range(min(max(map(len, scopes), default=0), MAX_NESTING)):
        # For each leaf that has no scope at this depth, the scopes that reach it, and that it reaches, through such.
        loose = [index for index, scope in enumerate(scopes) if len(scope) == depth]
        after: dict[int, set[tuple[str, ...]]] = {index: set() for index in loose}
        before: dict[int, set[tuple[str, ...]]] = {index: set() for index in loose}
        for index in loose:
            for source, _ in leaves[index].reads:
                after[index] |= after.get(source, {scopes[source][: depth + 1]})
        for index in reversed(range(len(leaves))) if loose else ():
            for source, _ in leaves[index].reads:
                if source in before:
                    before[source] |= before.get(index, {scopes[index][: depth + 1]})
        for index in loose:
            around = [scope for scope in after[index] & before[index] if scope and scope[:-1] == scopes[index]]
            scopes[index] = min(around, default=scopes[index])
    return [leaf._replace(scope=scope) for leaf, scope in zip(leaves, scopes, strict=True)]


def _without_common_first_steps(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Moves out of a numbered block a first step with no weights that its sibling blocks read too.

    Where parallel blocks all start with the same activation of the same tensor, an exporter keeps only the first
    block's. Left there, it would show that block as feeding the others.
    """
    result, readers = list(leaves), _readers(leaves)
    for index, leaf in enumerate(leaves):
        if len(readers[index]) < 2 or leaf.appearance.notes or not leaf.reads:
            continue
        scopes = [leaves[reader].scope for reader in readers[index]]
        block = leaf.scope[: len(common_prefix([leaf.scope, *scopes])) + 1]
        is_first = all(result[source].scope[: len(block)] != block for source, _ in leaf.reads)
        blocks = {scope[: len(block)] for scope in scopes}
        if block and block[-1].isdigit() and is_first and block in blocks and len(blocks) > 1:
            result[index] = moved_out(leaf, block)
    return result


def _readers(leaves: Sequence[Leaf]) -> list[list[int]]:
    readers: list[list[int]] = [[] for _ in leaves]
    for index, leaf in enumerate(leaves):
        for source, _ in leaf.reads:
            readers[source].append(index)
    return readers


def _with_one_in_each_block(leaves: Sequence[Leaf]) -> list[tuple[str, ...]]:
    """The leaves' scopes, after like leaves that each feed one numbered block of a list have joined those blocks.

    onnxruntime's fused Attention nodes have no scope, and the first lies before `layer.0` rather than inside it.
    """
    scopes, readers = [leaf.scope for leaf in leaves], _readers(leaves)
    alike: dict[tuple[Appearance, tuple[str, ...]], list[int]] = {}
    for index, leaf in enumerate(leaves):
        if leaf.appearance.family == "attention" and readers[index]:
            alike.setdefault((leaf.appearance, leaf.scope), []).append(index)
    for (_, outer), indices in alike.items():
        blocks = []
        for index in indices:
            blocks.append(_numbered_block(common_prefix([leaves[reader].scope for reader in readers[index]]), outer))
        if all(blocks) and 1 < len(indices) == len(set(blocks)) and len({block[:-1] for block in blocks}) == 1:
            for index, block in zip(indices, blocks, strict=True):
                scopes[index] = block
    return scopes


def _numbered_block(scope: tuple[str, ...], outer: tuple[str, ...]) -> tuple[str, ...]:
    """A scope up to its first number below `outer`, such as `encoder.layer.3`; or nothing."""
    if scope[: len(outer)] == outer:
        for depth in range(len(outer), len(scope)):
            if scope[depth].isdigit():
                return scope[: depth + 1]
    return ()


def moved_out(leaf: Leaf, block: tuple[str, ...]) -> Leaf:
    """A leaf outside a block, and outside its list of blocks, which would else need a frame around the repeat's."""
    is_titled_by_scope = leaf.title == ".".join(leaf.scope) and not leaf.appearance.is_layer
    scope = block[:-2] if block[-1].isdigit() else block[:-1]
    return leaf._replace(scope=scope, title=leaf.appearance.operator if is_titled_by_scope else leaf.title)


def without_wrappers(leaves: Sequence[Leaf]) -> Sequence[Leaf]:
    """Leaves out the scopes around nearly everything: a module that wrapped the model to export it, and `model`."""
    while True:
        layers = [leaf.scope[:1] for leaf in leaves if leaf.appearance.is_layer and not leaf.appearance.is_input]
        outermost = Counter(filter(None, layers))
        if not outermost:
            return leaves
        [(wrapper, count)] = outermost.most_common(1)
        is_a_list = any(leaf.scope[:2] == (*wrapper, "0") for leaf in leaves)
        if is_a_list or count < _WRAPPED_SHARE * len(layers) or (len(outermost) > 1 and wrapper != ("model",)):
            return leaves
        unwrapped = []
        for leaf in leaves:
            scope = leaf.scope[1:] if leaf.scope[:1] == wrapper else leaf.scope
            unwrapped.append(leaf._replace(scope=scope, title=leaf.title.removeprefix(f"{wrapper[0]}.")))
        leaves = unwrapped
