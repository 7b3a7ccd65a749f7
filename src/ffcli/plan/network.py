"""How long collectives take on a machine whose devices are numbered row-major over a mesh."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache

from ffcli.plan.machine import Machine


def bytes_sent(kind: str, size: float, devices: int) -> float:
    """What each device sends, where `size` is the larger of what it holds before and after."""
    if kind in ("send", "broadcast", "reduce"):
        return size
    return (2 if kind == "all_reduce" else 1) * size * (devices - 1) / devices


class Network:
    def __init__(self, machine: Machine, sizes: Mapping[str, int]) -> None:
        self.machine, self.sizes = machine, sizes
        self.latency = cache(self._latency)
        self._local: dict[str, int] = {}
        stride = 1
        for axis, size in reversed(list(sizes.items())):
            self._local[axis] = self._members_in_a_node(size, stride)
            stride *= size

    def seconds(self, kind: str, axis: str, size: float) -> float:
        """The time on the wire. `latency` is the rest."""
        devices, local = self.sizes[axis], self._local[axis]
        inside, outside = self.machine.intra_node.bandwidth, self.machine.inter_node.bandwidth
        if local == devices:
            ideal = bytes_sent(kind, size, devices) / inside
        elif kind == "all_to_all":
            ideal = size / devices * max((devices - local) / outside, (local - 1) / inside)
        else:
            # There is a ring for each of the group's links out of a node. A send has only its own.
            ideal = bytes_sent(kind, size, devices) / min(inside, outside * (1 if kind == "send" else local))
        return ideal / self.machine.constants.network_efficiency

    def _latency(self, kind: str, axis: str) -> float:
        """Small messages go by a tree: a hop for each level, and there and back for an all-reduce."""
        devices, local = self.sizes[axis], self._local[axis]
        inside, outside = self.machine.intra_node.latency, self.machine.inter_node.latency
        if kind == "send":
            return inside if local == devices else outside
        hops = math.ceil(math.log2(local)) * inside + math.ceil(math.log2(devices / local)) * outside
        return hops * (2 if kind == "all_reduce" else 1)

    def _members_in_a_node(self, size: int, stride: int) -> int:
        """How many of a group's devices share a node, in the group that is worst off."""
        node = self.machine.devices_per_node
        if self.machine.devices <= node or node % (size * stride) == 0:
            return size
        return math.gcd(size, node // stride) if node % stride == 0 else 1
