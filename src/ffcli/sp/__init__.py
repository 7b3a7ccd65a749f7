"""Series-parallel (SP) decomposition of plain DAGs. Nothing here knows of tensors.

`__all__` is public. The other names here are the types in its signatures.
"""

from ffcli.sp.dag import Dag
from ffcli.sp.dag import Node as Node
from ffcli.sp.methods import Comparison as Comparison
from ffcli.sp.methods import Decomposition, decompose
from ffcli.sp.methods import Method as Method
from ffcli.sp.transitive import transitive_closure, transitive_reduction
from ffcli.sp.tree import Associativity as Associativity
from ffcli.sp.tree import BinaryParallel, BinarySeries, Parallel, Series, Tree, fold, leaves, to_binary, to_nary
from ffcli.sp.tree import Composition as Composition

__all__ = [
    "BinaryParallel",
    "BinarySeries",
    "Dag",
    "Decomposition",
    "Parallel",
    "Series",
    "Tree",
    "decompose",
    "fold",
    "leaves",
    "to_binary",
    "to_nary",
    "transitive_closure",
    "transitive_reduction",
]
