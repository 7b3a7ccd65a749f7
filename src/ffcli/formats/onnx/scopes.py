"""The module that each node is in: from the exporter's metadata, or else from node and weight names.

Where only weights have telling names, a node that reads one is an anchor, and the other nodes are placed by the
anchors around them. That needs care for a node whose weight has no name, such as the transposed matrix that
PyTorch calls `onnx::MatMul_797` or `val_75`, since its parameters are charged to wherever it is put.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from ffcli.formats.onnx.nodes import FileNode
from ffcli.ir.names import common_prefix

Scope = tuple[str, ...]

#: What may stand between a product and the addition of its bias, in a quantized model too.
_BEFORE_BIAS = ("Cast", "Mul", "Reshape", "QuantizeLinear", "DequantizeLinear")
_PASS_SUFFIX = re.compile(r"(/+\w+(Fusion|Transformer))+/(_token_\d+)?$")
_PASS_ON_WEIGHTS = ("Identity", "Cast", "Transpose", "DequantizeLinear")


def node_scopes(nodes: Sequence[FileNode], weights: Mapping[str, str]) -> list[Scope]:
    """A scope for each node. `weights` gives the best name that is known for each weight."""
    found = [_recorded(node.modules) if node.modules else _from_path(_folder(node.name)) for node in nodes]
    if sum(map(bool, found)) * 4 >= len(found) or not any(map(weight_scope, weights.values())):
        return found
    return _Anchors(nodes, weights).scopes(found)


@lru_cache(maxsize=1 << 12)
def weight_scope(name: str) -> Scope:
    """`encoder.0.fc.weight` and `encoder/0/fc/kernel` are in `encoder`, `0`, `fc`."""
    return tuple(filter(None, re.split("[./]", name)))[:-1] if "::" not in name else ()


@lru_cache(maxsize=1 << 12)
def _recorded(modules: str) -> Scope:
    """PyTorch lists the full name of each module that the node is in, and then the node's own."""
    names = re.findall(r"'([^']*)'", modules)[:-1]
    return tuple(filter(None, names[-1].split("."))) if names else ()


def _folder(name: str) -> str:
    """A node's name up to its last part. onnxruntime's optimizer adds the name of a pass to the nodes that it fuses."""
    folder = name.rpartition("/")[0]
    return _PASS_SUFFIX.sub("", name).rpartition("/")[0] if "Fusion" in name or "Transformer/" in name else folder


@lru_cache(maxsize=1 << 12)
def _from_path(path: str) -> Scope:
    """TorchScript repeats a container's name before an index, as in `/down.3/down.3.0/Conv`."""
    scope: list[str] = []
    previous: list[str] = []
    for step in filter(None, path.split("/")):
        parts = list(filter(None, step.split(".")))
        repeats = len(parts) > len(previous) and parts[: len(previous)] == previous and parts[-1].isdigit()
        scope += parts[len(previous) :] if repeats else parts
        previous = parts
    return tuple(scope)


class _Anchors:
    """Places nodes by the names of the weights that they, and the nodes around them, read."""

    def __init__(self, nodes: Sequence[FileNode], weights: Mapping[str, str]) -> None:
        self.nodes = nodes
        self.weights = dict(weights)
        self.made_at: dict[str, int] = {}
        self.read_at: dict[str, list[int]] = {}
        for index, node in enumerate(nodes):
            if node.op.type in _PASS_ON_WEIGHTS and node.inputs and node.inputs[0] in self.weights:
                self.weights.setdefault(node.outputs[0], self.weights[node.inputs[0]])
            for name in node.inputs:
                self.read_at.setdefault(name, []).append(index)
            for name in node.outputs:
                self.made_at[name] = index

    def scopes(self, given: Sequence[Scope]) -> list[Scope]:
        """The given scopes, with the empty ones filled in."""
        scopes = list(given)
        nameless = set()
        for index, node in enumerate(self.nodes):
            if scopes[index] or self.weights.keys().isdisjoint(node.inputs):
                continue
            if named := list(filter(None, map(weight_scope, self._weights_of(node)))):
                scopes[index] = common_prefix(named)
            elif by_bias := self._scope_of_bias(node):
                scopes[index] = by_bias
            elif node.outputs[0] not in self.weights:
                nameless.add(index)

        anchors = [index for index, scope in enumerate(scopes) if scope]
        for earlier, (start, end) in zip([-1, *anchors], pairwise(anchors), strict=False):
            before, after = scopes[start], scopes[end]
            scopes[start + 1 : end] = [_between(before, after)] * (end - start - 1)
            if nameless.isdisjoint(range(start, end)):
                continue
            # A block takes in a nameless weight only where a skip connection shows that the block is still going on.
            closed = self._last_sum(start, end, skips_from=range(earlier, start))
            outside = [index for index in range(closed + 1, end) if index in nameless]
            if outside and scopes[outside[0]] != common_prefix([before, after]):
                in_next = self._last_sum(outside[0], end, skips_from=range(start, outside[0])) > outside[0]
                scope = _next_block(before, after) if in_next else common_prefix([before, after])
                scopes[outside[0] : end] = [scope] * (end - outside[0])
        return scopes

    def _weights_of(self, node: FileNode) -> list[str]:
        return [self.weights[name] for name in node.inputs if name in self.weights]

    def _scope_of_bias(self, node: FileNode) -> Scope:
        """The scope of the bias that is added to a node's result, if there is one."""
        for _ in _BEFORE_BIAS:
            readers = [self.nodes[index] for index in self.read_at.get(node.outputs[0], ())]
            if len(readers) != 1:
                break
            (node,) = readers
            if node.op.type not in _BEFORE_BIAS:
                biases = [name for name in self._weights_of(node) if "bias" in name.rpartition(".")[2]]
                return weight_scope(biases[0]) if biases and node.op.type in ("Add", "BiasGelu", "FastGelu") else ()
        return ()

    def _last_sum(self, start: int, end: int, skips_from: range) -> int:
        """The last Add between two nodes that ends a skip connection from one of `skips_from`; or else `start`."""
        for index in range(end - 1, start, -1):
            node = self.nodes[index]
            if node.op.type == "Add" and any(
                self.made_at.get(name, -1) in skips_from
                and name not in self.weights
                and self.read_at[name][-1] == index
                for name in node.inputs
            ):
                return index
        return start


def _between(before: Scope, after: Scope) -> Scope:
    """What two scopes share. A numbered block lasts until the next one's first weight."""
    shared = len(common_prefix([before, after]))
    in_block = any(part.isdigit() for part in before[:shared])
    block = next((i + 1 for i in range(shared, len(before)) if before[i].isdigit()), shared)
    return before[: shared if in_block and block > shared + 1 else block]


def _next_block(before: Scope, after: Scope) -> Scope:
    """The block that `after` is in, if it is the very next in the same list; or else what the two share."""
    shared = common_prefix([before, after])
    numbers = [scope[len(shared)] for scope in (before, after) if len(scope) > len(shared)]
    follows = len(numbers) == 2 and all(map(str.isdecimal, numbers)) and int(numbers[0][:9]) + 1 == int(numbers[1][:9])
    return after[: len(shared) + 1] if follows else shared
