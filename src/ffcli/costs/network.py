"""How long a collective takes, after the algorithms of NCCL.

Devices are numbered so that consecutive ones share a *domain* of fast links: a node, or an NVL72 rack. A group is
`devices` of them, `stride` apart, as along one axis of a row-major mesh. An algorithm takes

    launch + latency of its steps + wire + sqrt(ramp x wire)

where `wire` is the bytes that cross its slowest link, over the bandwidth that the link reaches. The last term is the
slow approach to that bandwidth as messages grow.

- All-gather, reduce-scatter, broadcast and reduce go round a ring. A group that leaves its domain runs as many rings
  as it has devices in each, since every device has its own link to the network.
- An all-reduce takes the fastest of the ring, a tree (few steps, half the bandwidth) and, where the switch can add,
  a sum in the switch with a ring between domains.
- An all-to-all and a send go straight to their peers.

Every term falls or stays as a link gets faster, so the time does too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ffcli.costs.machine import Link, Machine

_NO_LINK = Link.model_construct(bandwidth=math.inf, latency=0.0)


def bytes_sent(kind: str, size: float, devices: int) -> float:
    """What each device sends, where `size` is the larger of what it holds before and after."""
    if kind in ("send", "broadcast", "reduce"):
        return size
    return (2 if kind == "all_reduce" else 1) * size * (devices - 1) / devices


class _Algorithm(NamedTuple):
    latency: float
    seconds_per_byte: float


class Network:
    """The time of collectives on a machine, in seconds."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._domain = machine.domain_size
        self._curves = machine.resolved_curves.collectives
        if (flat := machine.constants.network_efficiency) is not None:
            shares = dict.fromkeys(("efficiency", "inter_node_efficiency", "all_to_all_efficiency"), flat)
            losses = {"switch_efficiency": None, "small_group_loss": 0.0, "ramp": 0.0}
            self._curves = self._curves.model_copy(update=shares | losses)
        if machine.constants.kernel_latency is not None:
            self._curves = self._curves.model_copy(update={"launch": machine.constants.kernel_latency})
        self._ramp = self._curves.ramp
        self._algorithms: dict[tuple[str, int, int], list[_Algorithm]] = {}

    def seconds(self, kind: str, size: float, devices: int, stride: int = 1) -> float:
        """One collective, with its latency, in the group that is worst placed.

        `size` is the larger of the bytes that a device holds before and after. In a "send", each device of the
        group sends that much to the next.
        """
        if devices == 1:
            return 0.0
        algorithms = self._algorithms.get((kind, devices, stride))
        if algorithms is None:
            algorithms = self._algorithms[kind, devices, stride] = self._algorithms_for(kind, devices, stride)
        best = math.inf
        for latency, seconds_per_byte in algorithms:
            wire = size * seconds_per_byte
            best = min(best, latency + wire + math.sqrt(self._ramp * wire))
        return best

    def members_in_a_domain(self, devices: int, stride: int = 1) -> int:
        """How many of a group's devices share fast links, in the group that is worst placed."""
        if self._machine.devices <= self._domain or self._domain % (devices * stride) == 0:
            return devices
        return math.gcd(devices, self._domain // stride) if self._domain % stride == 0 else 1

    def _algorithms_for(self, kind: str, devices: int, stride: int) -> list[_Algorithm]:
        machine, curves = self._machine, self._curves
        local = self.members_in_a_domain(devices, stride)
        domains = devices // local
        # A link that the group does not use limits nothing.
        inside = (machine.intra_node if local > 1 else None) or _NO_LINK
        outside = (machine.inter_node if domains > 1 else None) or _NO_LINK
        if machine.bridge is not None and local == 2 and stride == 1:
            inside = machine.bridge
        fast = inside.bandwidth * (1 - curves.small_group_loss / max(local, 2))
        if machine.full_mesh and local > 1:
            peers = 1 if kind == "send" else local - 1
            fast *= peers / max(peers, (machine.link_domain or machine.devices_per_node) - 1)
        slow = outside.bandwidth * curves.inter_node_efficiency
        first = curves.launch + max(inside.latency, outside.latency)

        if kind == "send":
            return [_Algorithm(first, 1 / min(fast * curves.all_to_all_efficiency, slow))]
        if kind == "all_to_all":
            near = (local - 1) / devices / (fast * curves.all_to_all_efficiency)
            far = (devices - local) / devices / slow
            latency = first + curves.step * math.log2(devices) * max(inside.latency, outside.latency)
            return [_Algorithm(latency, max(near, far))]

        passes = 2 if kind == "all_reduce" else 1
        ring_steps = passes * ((devices - domains) * inside.latency + (domains - 1) * outside.latency)
        ring_bandwidth = min(fast * curves.efficiency, slow * local)
        ring = _Algorithm(first + curves.step * ring_steps, bytes_sent(kind, 1, devices) / ring_bandwidth)
        if kind != "all_reduce":
            return [ring]

        tree_steps = passes * (curves.step * (local - 1) * inside.latency + math.log2(domains) * outside.latency)
        algorithms = [ring, _Algorithm(first + tree_steps, 2 * ring.seconds_per_byte)]
        if curves.switch_efficiency is not None and local > 2:
            within = (1 + 1 / local) / (fast * curves.switch_efficiency)
            between = bytes_sent(kind, 1, domains) / (slow * local)
            algorithms.append(_Algorithm(ring.latency, max(within, between)))
        return algorithms
