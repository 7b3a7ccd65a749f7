"""A machine under a software stack: how long each instruction of a step takes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Annotated

from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from ffcli.costs.devices import PRESETS
from ffcli.costs.kernels import Kernels
from ffcli.costs.machine import Machine
from ffcli.costs.network import Network
from ffcli.errors import Error
from ffcli.step.instructions import Collective, FlashAttention, Kernel, Matmul
from ffcli.step.mesh import DeviceMesh, Group
from ffcli.step.stacks import Stack
from ffcli.text import quote

#: Kernels are timed in bursts, but a long run is held back by the device's power limit. This is the share of a burst's
#: speed that products keep up, by the device that the kernels were timed on. docs/cost-model.md has the fit.
SUSTAINED = {"a100": 0.95, "h100": 0.99, "b200": 0.645}
#: Assumed for the devices with no measured run: the mean of those.
_USUALLY_SUSTAINED = 0.86

#: The share of allocated memory that PyTorch's caching allocator holds besides: the most seen in measured runs.
FRAGMENTATION = 0.09
#: Assumed: the CUDA context with its libraries' workspaces, and NCCL's buffers.
DRIVER_BYTES = 1 << 30
NCCL_BYTES = 1 << 30


def to_headroom(value: object) -> int | None:
    """Bytes as a user gives them: a number, or one with a unit such as `4GiB`."""
    if value is None:
        return None
    try:
        return int(TypeAdapter(Annotated[float | ByteSize, Field(ge=0, le=2**63)]).validate_python(value))
    except ValidationError:
        raise Error(f"expected a number of bytes, such as 0, 2e9 or 4GiB, found {quote(value)}") from None


class Hardware:
    """The device's curves, scaled by the stack's constants. A machine's own `constants` replace what they name."""

    def __init__(
        self, machine: Machine, stack: Stack, headroom: int | None = None, sustained: Mapping[str, float] = SUSTAINED
    ) -> None:
        self.machine, self.stack, self.headroom = machine, stack, headroom
        self.kernels, self.network = Kernels(machine), Network(machine)
        given, fitted = machine.constants, stack.constants
        measured_on = PRESETS[machine.curves].kernels_from if isinstance(machine.curves, str) else ""
        speed = sustained.get(measured_on, _USUALLY_SUSTAINED)
        self._matmul_speed = speed if given.matmul_efficiency is None else 1.0
        self._attention_speed = fitted.attention_speed if given.attention_efficiency is None else 1.0
        self._weight_overlap = fitted.weight_overlap if given.overlap is None else given.overlap
        self._activation_overlap = fitted.activation_overlap if given.overlap is None else given.overlap
        self.launch_seconds = fitted.launch_seconds if given.kernel_latency is None else 0.0
        self.routing_seconds = fitted.routing_seconds if given.kernel_latency is None else 0.0
        self.step_seconds = fitted.step_seconds if given.kernel_latency is None else 0.0
        self._work_seconds = cache(self._time_work)

    def kernel_seconds(self, kernel: Kernel) -> float:
        """No kernel is faster than its memory traffic."""
        moving = self.kernels.memory(kernel.traffic)
        return moving if kernel.work is None else max(moving, self._work_seconds(kernel.work))

    def collective_seconds(self, collective: Collective, mesh: DeviceMesh) -> float:
        """The whole time of a collective, hidden or not."""
        group, size = mesh.group(collective.axes), collective.bytes
        if collective.experts_per_token and self.stack.dispatches_by_node:
            return self._dispatch_seconds(size, collective.experts_per_token, group)
        return self.network.seconds(collective.kind, size, *group)

    def exposed(self, traffic: float, computing: float) -> float:
        """The seconds that computation does not hide of traffic that is sent ahead: weights, gradients and sends."""
        return traffic - self._weight_overlap * min(traffic, computing)

    def exposed_within(self, traffic: float, computing: float) -> float:
        """The same for activations, which travel while the kernels that need them are running."""
        return traffic - self._activation_overlap * min(traffic, computing)

    def reserve(self, peak_bytes: float) -> int:
        """What a device needs besides its tensors."""
        if self.headroom is not None:
            return self.headroom
        return DRIVER_BYTES + (NCCL_BYTES if self.machine.devices > 1 else 0) + round(FRAGMENTATION * peak_bytes)

    @property
    def room(self) -> float:
        """The most bytes of tensors that fit on a device, to within rounding."""
        growth = 1 + FRAGMENTATION if self.headroom is None else 1
        return (self.machine.memory_bytes - self.reserve(0)) / growth + 1

    def fits(self, peak_bytes: float) -> bool:
        """Whether tensors of this size fit on a device, with the reserve."""
        return round(peak_bytes) + self.reserve(peak_bytes) <= self.machine.memory_bytes

    def _time_work(self, work: Matmul | FlashAttention) -> float:
        if isinstance(work, Matmul):
            return self.kernels.matmul(*work) / self._matmul_speed
        return self.kernels.attention(*work) / self._attention_speed

    def _dispatch_seconds(self, size: float, experts_per_token: int, group: Group) -> float:
        """A token goes once to each node that has one of its experts, and meanwhile from there to their devices."""
        local = self.network.members_in_a_domain(*group)
        nodes = group.devices // local
        within = self.network.seconds("all_to_all", size, local, group.stride)
        if nodes == 1:
            return within
        reached = nodes * (1 - (1 - 1 / nodes) ** experts_per_token)
        crossing = size * reached / experts_per_token
        return max(within, self.network.seconds("all_to_all", crossing, nodes, group.stride * local))
