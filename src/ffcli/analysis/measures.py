"""A node's multiply-accumulates and a tensor's bytes. Each raises `Error`, with the cause, where it cannot be known."""

from __future__ import annotations

from ffcli.errors import Error
from ffcli.ir.dim import Dim, product
from ffcli.ir.dtype import BITS, byte_count
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op
from ffcli.ir.tensor import Tensor, TensorType
from ffcli.text import quote


def node_macs(graph: Graph, node: Node) -> Dim:
    """The multiply-accumulates of a node's forward pass, over all of its pieces."""
    if type(node.op).macs is Op.macs:
        return 0
    if node.op.family == "foreign":  # it may know that it has no products, whatever the shapes
        output = node.outputs[0].type.shape if node.outputs else None
        return node.op.macs(output, *(operand.shape for operand in graph.operand_types(node)))
    shapes = [graph.tensors[name].shape for name in node.operands if name]
    return node.op.macs(node.outputs[0].shape, *shapes)


def tensor_bytes(tensor: Tensor | TensorType) -> Dim:
    """The bytes of a whole tensor, or of the items in a sequence."""
    if isinstance(tensor, TensorType):
        tensor = Tensor("a tensor", tensor)
    if held := tensor.type.contents:
        if held.length is not None and held.shape is not None and None not in held.shape:
            stacked = (held.length, *(size for size in held.shape if size is not None))
            tensor = Tensor(tensor.name, TensorType(stacked, held.dtype))
        elif held.length == 0:
            return 0
    if tensor.type.dtype and BITS[tensor.dtype] is None:
        raise Error(f"{quote(tensor.name)} has the type {tensor.dtype}, whose size is not fixed")
    return byte_count(product(tensor.shape), tensor.dtype)
