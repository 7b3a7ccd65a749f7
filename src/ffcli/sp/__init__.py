"""Series-parallel (SP) decomposition of plain DAGs. Nothing here knows of tensors."""

from ffcli.sp.binary import Associativity, BinaryParallel, BinarySeries, to_binary
from ffcli.sp.dag import Dag, Node
from ffcli.sp.methods import decompose
from ffcli.sp.result import METHODS, Barrier, Comparison, Decomposition, Method, Witness
from ffcli.sp.transitive import transitive_closure, transitive_reduction
from ffcli.sp.tree import (
    Composition,
    Parallel,
    Series,
    Tree,
    critical_path,
    fold,
    leaves,
    map_leaves,
    spell,
    to_nary,
    walk,
)

__all__ = [
    "METHODS",
    "Associativity",
    "Barrier",
    "BinaryParallel",
    "BinarySeries",
    "Comparison",
    "Composition",
    "Dag",
    "Decomposition",
    "Method",
    "Node",
    "Parallel",
    "Series",
    "Tree",
    "Witness",
    "critical_path",
    "decompose",
    "fold",
    "leaves",
    "map_leaves",
    "spell",
    "to_binary",
    "to_nary",
    "transitive_closure",
    "transitive_reduction",
    "walk",
]
