"""How long one kernel takes on one device: a roofline with rounded corners.

    seconds = launch latency + smooth maximum(arithmetic, memory traffic)

Memory traffic is the bytes read and written, over the bandwidth that the device reaches. Arithmetic is the useful
operations over the rate that a very large kernel reaches, lengthened by the two losses of a tiled kernel:

- each tile takes time to start and to store, which matters when the dimension that it sums over is short;
- the last wave of tiles leaves part of the device idle, which matters when the output is small.

The formulas are smooth and never fall as a size grows. Real kernels scatter about them as tiles and waves happen to
divide; docs/machines.md gives by how much. A search calls these methods very often, so they read only plain floats.
"""

from __future__ import annotations

from typing import NamedTuple

from ffcli.costs.curves import MatmulCurve
from ffcli.costs.machine import Machine

#: The backward pass of flash attention has five products to the forward's two, at 87% of its rate: 561 against 648
#: TFLOP/s in Shah et al. 2024, *FlashAttention-3*, where cuDNN and FlashAttention-2 show the same ratio.
ATTENTION_BACKWARD = 2.5 / 0.87
#: The head size at which `AttentionCurve.efficiency` is stated.
_USUAL_HEAD = 128


class _Product(NamedTuple):
    """What the time of a matrix product in one type depends on."""

    rate: float
    tile_overhead: float
    idle_outputs: float
    #: The time to move an element of an operand, and of the output.
    operand_seconds: float
    output_seconds: float


def _roofline(arithmetic: float, traffic: float) -> float:
    """The longer of two times, and up to 19% more where they are alike, since they never overlap perfectly."""
    return float((arithmetic**4 + traffic**4) ** 0.25)


class Kernels:
    """The time of kernels on one device of a machine, in seconds. Every time includes its launch."""

    def __init__(self, machine: Machine) -> None:
        curves, given = machine.resolved_curves.kernels, machine.constants
        #: Seconds that a kernel takes, however small.
        self.latency = curves.latency if given.kernel_latency is None else given.kernel_latency
        self._bandwidth = machine.memory_bandwidth * (given.memory_efficiency or curves.memory_efficiency)

        def product(peak: float, curve: MatmulCurve, width: int) -> _Product:
            bandwidth = machine.memory_bandwidth * (given.memory_efficiency or curve.memory_efficiency)
            traffic = (width / bandwidth, max(width, 2) / bandwidth)
            if given.matmul_efficiency is not None:
                return _Product(peak * given.matmul_efficiency, 0.0, 0.0, *traffic)
            return _Product(peak * curve.efficiency, curve.tile_overhead, curve.idle_outputs, *traffic)

        self._products = {
            "bfloat16": product(machine.flops, curves.matmul, 2),
            "float16": product(machine.flops, curves.matmul, 2),
            "float8": product(machine.flops, curves.matmul, 2),
            "float32": product(machine.flops_32bit, curves.matmul, 4),
        }
        if machine.flops_8bit is not None:
            self._products["float8"] = product(machine.flops_8bit, curves.matmul_8bit, 1)

        attention = curves.attention
        efficiency = given.attention_efficiency or attention.efficiency
        self._attention_rate = machine.flops * efficiency
        self._attention_rate_32bit = machine.flops_32bit * efficiency
        self._attention_latency = attention.latency if given.kernel_latency is None else given.kernel_latency
        self._attention_losses = (attention.tile_overhead, attention.idle_queries, attention.softmax_features)
        if given.attention_efficiency is not None:
            self._attention_losses = (0.0, 0.0, 0.0)

    def memory(self, bytes: float) -> float:
        """A kernel that is bound by bandwidth, and reads and writes `bytes` in all."""
        return self.latency + bytes / self._bandwidth

    def matmul(self, rows: float, columns: float, inner: float, dtype: str, count: float = 1) -> float:
        """`count` products of `[rows, inner]` by `[inner, columns]` in one launch.

        With "float8" the operands are already in 8 bits and the output is in 16: casting is a `memory` kernel
        of its own. A device with no 8-bit arithmetic takes as long as in 16 bits.
        """
        outputs = count * rows * columns
        if not outputs:
            return self.latency
        rate, tile_overhead, idle_outputs, operand_seconds, output_seconds = self._products[dtype]
        # With few outputs and a long inner dimension, libraries split the sum to fill the device.
        idle = idle_outputs * outputs / (outputs + idle_outputs)
        arithmetic = 2 * (outputs + idle) * (inner + tile_overhead) / rate
        traffic = count * (rows + columns) * inner * operand_seconds + outputs * output_seconds
        return self.latency + _roofline(arithmetic, traffic)

    def attention(
        self,
        flops: float,
        batch: float,
        heads: float,
        queries: float,
        keys: float,
        head_size: float,
        dtype: str,
        backward: bool = False,
    ) -> float:
        """Flash attention, or its backward pass. It runs in 16 bits unless `dtype` is "float32".

        `flops` is the useful operations of the forward pass, after what a causal mask or a window saves, and
        `keys` is the mean number of keys that a query sees.
        """
        rows = batch * heads * queries
        if not (rows and keys and head_size):
            return self._attention_latency
        tile_overhead, idle_queries, softmax_features = self._attention_losses
        wide = dtype == "float32"
        arithmetic = flops / (self._attention_rate_32bit if wide else self._attention_rate)
        arithmetic *= 1 + tile_overhead / keys
        # Even a single block of queries keeps some of the device busy, taken as a sixteenth.
        arithmetic *= 1 + idle_queries / (rows + idle_queries / 16)
        arithmetic *= (1 + softmax_features / head_size) / (1 + softmax_features / _USUAL_HEAD)
        # The queries, keys, values and outputs, each once. Heads that share keys find them in the cache.
        traffic = 2 * (rows + batch * keys) * head_size * (4 if wide else 2) / self._bandwidth
        seconds = self._attention_latency + _roofline(arithmetic, traffic)
        return seconds * ATTENTION_BACKWARD if backward else seconds
