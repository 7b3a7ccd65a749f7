"""Write an SP result as JSON text: one line for each key, so that its size is linear in the tree's."""

from __future__ import annotations

import json

from ffcli.sp import Associativity, Decomposition, Node, Tree, to_binary
from ffcli.sp.tree import spell


def write_sp_result(result: Decomposition, binary: Associativity | None = None) -> str:
    """With `binary`, every `series` and `parallel` has exactly two children, nested to that side."""
    tree = result.tree
    if tree is not None and binary is not None:
        tree = to_binary(tree, binary)
    fields = {
        "method": json.dumps(result.method),
        "tree": "null" if tree is None else _tree_text(tree),
        "critical_path": json.dumps(result.critical_path._asdict()),
        "work": json.dumps(result.work._asdict()),
        "witness": json.dumps(result.witness),
        "added_orderings": json.dumps([barrier._asdict() for barrier in result.added_orderings]),
    }
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in fields.items()) + "\n}\n"


def _tree_text(tree: Tree[Node]) -> str:
    return spell(tree, json.dumps, lambda node: f'{{"{node.kind}": [', "]}")
