"""Series-parallel (SP) decomposition of plain DAGs. Nothing here knows of tensors.

`__all__` is public. The other names here are the types in its signatures.
"""

from ffcli.sp.binary import Associativity as Associativity
from ffcli.sp.binary import BinaryParallel, BinarySeries, to_binary
from ffcli.sp.dag import Dag
from ffcli.sp.dag import Node as Node
from ffcli.sp.methods import decompose
from ffcli.sp.result import Comparison as Comparison
from ffcli.sp.result import Decomposition
from ffcli.sp.result import Method as Method
from ffcli.sp.transitive import transitive_closure, transitive_reduction
from ffcli.sp.tree import Composition as Composition
from ffcli.sp.tree import Parallel, Series, Tree, fold, leaves, to_nary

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
