"""The module that each node is in: from the exporter's metadata, or else from node and weight names."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise

from ffcli.formats.onnx.nodes import FileNode
from ffcli.ir.names import common_prefix

Scope = tuple[str, ...]


def node_scopes(nodes: Sequence[FileNode], weights: Collection[str]) -> list[Scope]:
    """A scope for each node. Where names say nothing, a node is placed between the weights around it."""
    found = [_recorded(node.modules) if node.modules else _from_path(node.name.rpartition("/")[0]) for node in nodes]
    if sum(map(bool, found)) * 4 < len(found):
        named = (common_prefix([weight_scope(name) for name in node.inputs if name in weights]) for node in nodes)
        return _filled([scope or by_weight for scope, by_weight in zip(found, named, strict=True)])
    return found


def weight_scope(name: str) -> Scope:
    """`encoder.0.fc.weight` and `encoder/0/fc/kernel` are in `encoder`, `0`, `fc`."""
    return tuple(filter(None, re.split("[./]", name)))[:-1] if "::" not in name else ()


@lru_cache(maxsize=1 << 12)
def _recorded(modules: str) -> Scope:
    """PyTorch lists the full name of each module that the node is in, and then the node's own."""
    names = re.findall(r"'([^']*)'", modules)[:-1]
    return tuple(filter(None, names[-1].split("."))) if names else ()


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


def _filled(scopes: list[Scope]) -> list[Scope]:
    anchors = [index for index, scope in enumerate(scopes) if scope]
    for before, after in pairwise(anchors):
        scopes[before + 1 : after] = [_between(scopes[before], scopes[after])] * (after - before - 1)
    return scopes


def _between(before: Scope, after: Scope) -> Scope:
    """What two scopes share. A numbered block lasts until the next one's first weight."""
    shared = len(common_prefix([before, after]))
    in_block = any(part.isdigit() for part in before[:shared])
    block = next((i + 1 for i in range(shared, len(before)) if before[i].isdigit()), shared)
    return before[: shared if in_block and block > shared + 1 else block]
