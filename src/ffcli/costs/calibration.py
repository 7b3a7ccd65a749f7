"""Measuring a local device with PyTorch, and fitting a machine's curves to the timings.

Sizes are scaled to the device, so the same code serves a GPU of any speed, and the CPU. Each kernel is launched again
and again for its share of the time allowed, which keeps the device as hot, and so as throttled, as in training.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

from ffcli.costs import fitting
from ffcli.costs.curves import AttentionCurve, Curves, KernelCurves, MatmulCurve, preset_curves
from ffcli.costs.devices import PRESETS
from ffcli.costs.fitting import AttentionTiming, KernelTiming, MatmulTiming, MemoryTiming
from ffcli.costs.kernels import Kernels
from ffcli.costs.machine import Machine, match_preset, read_machine
from ffcli.errors import Error
from ffcli.lazy import Array, F, torch
from ffcli.text import quote

#: A device that is no preset has no maker's figures here, so its peaks are taken as this much above the best measured.
_HEADROOM = 1.15
_PRODUCTS = 28


class Calibration(NamedTuple):
    machine: Machine
    #: The preset whose peak figures and links the machine has, if the device is one.
    preset: str | None
    timings: Sequence[KernelTiming]
    #: The mean relative error on timings that were left out of the fit.
    error: float


def calibrate(
    device: str | None, seconds: float, preset: str | None, progress: Callable[[int, int], None]
) -> Calibration:
    """Time kernels on a device (by default the accelerator) for about `seconds`, and describe the local machine."""
    bench = _Bench(_find_device(device))
    preset = preset or match_preset(bench.title)
    try:
        with torch.inference_mode():
            experiments = bench.experiments()
            share = seconds / (len(experiments) + 1)
            timings = []
            for done, experiment in enumerate(experiments):
                progress(done, len(experiments))
                timings.append(experiment(share))
            half = bench.side // 2
            float32 = bench.product("float32", half, half, half, share)
            link = bench.link(share) if preset is None and bench.count > 1 else None
    except RuntimeError as error:  # PyTorch's class for a device that is full, busy or broken
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"cannot measure {bench.device}: {cause}", hint="is another program using it?") from None

    fields: dict[str, Any] = {"devices": bench.count, "intra_node": link} if link else {"devices": bench.count}
    if preset is None:
        fields |= {"name": bench.title, "devices_per_node": bench.count} | _peaks(timings, float32)
        curves = _first_guess(fields["flops"])
    else:
        fields["preset"] = preset
        curves = preset_curves(preset)
    # PyTorch sees a little less than `nvidia-smi`, and a plan's reserve allows for that.
    if preset is None or abs(bench.memory / (PRESETS[preset].memory_mib << 20) - 1) > 0.05:
        fields["memory_bytes"] = bench.memory
    start = read_machine(fields | {"curves": curves.model_dump()})
    if start.flops_8bit is None:
        timings = [t for t in timings if not (isinstance(t, MatmulTiming) and t.dtype == "float8")]

    machine = fitting.fit_kernels(start, timings)
    # Float32 shares the 16-bit curve, so its peak is set to what makes that curve agree with the measurement.
    rate = machine.flops_32bit * float32.estimate(Kernels(machine)) / float32.seconds
    held_out = fitting.held_out_errors(start, timings, fitting.fit_kernels, fitting.kernel_errors)
    machine = machine.model_copy(update={"flops_32bit": _rounded(rate)})
    return Calibration(machine, preset, timings, mean(abs(error) for _, error in held_out))


def _find_device(name: str | None) -> Any:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        if accelerator is None:
            raise Error("PyTorch finds no GPU here", hint="run this on the machine that will train, or use a preset")
        return accelerator
    try:
        device = torch.device(name.strip().lower())
    except RuntimeError:
        raise Error(f"--device: expected a device such as cuda:0 or cpu, found {quote(name)}") from None
    is_accelerator = accelerator is not None and device.type == accelerator.type
    if device.type != "cpu" and not (is_accelerator and (device.index or 0) < torch.accelerator.device_count()):
        raise Error(f"--device: PyTorch finds no {device} here")
    return device


def _peaks(timings: Sequence[KernelTiming], float32: MatmulTiming) -> dict[str, float | None]:
    """Stand-ins for the maker's figures."""

    def flops(dtype: str) -> float:
        products = [t for t in (*timings, float32) if isinstance(t, MatmulTiming) and t.dtype == dtype]
        return max((2 * t.rows * t.columns * t.inner / t.seconds for t in products), default=0)

    # Smaller tensors may sit in a cache.
    largest = max((t for t in timings if isinstance(t, MemoryTiming)), key=lambda t: t.bytes)
    attention = max(t.flops / t.seconds for t in timings if isinstance(t, AttentionTiming))
    flops_16bit = _HEADROOM * max(flops("bfloat16"), flops("float16"), attention)
    return {
        "flops": _rounded(flops_16bit),
        "flops_8bit": _rounded(_HEADROOM * flops("float8")) if flops("float8") > flops_16bit else None,
        "flops_32bit": _rounded(_HEADROOM * flops("float32")),
        "memory_bandwidth": _rounded(_HEADROOM * largest.bytes / largest.seconds),
    }


def _first_guess(flops: float) -> Curves:
    """Where the fit starts for a device of unknown kind. A slower one has less to keep busy."""
    size = flops / PRESETS["a100"].flops
    matmul = MatmulCurve(idle_outputs=size * MatmulCurve().idle_outputs)
    attention = AttentionCurve(idle_queries=size * AttentionCurve().idle_queries)
    kernels = KernelCurves(matmul=matmul, matmul_8bit=matmul, attention=attention)
    return Curves(kernels=kernels, collectives=preset_curves("a100").collectives)


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


class _Bench:
    """The kernels to time on one device."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.dtype = "bfloat16"
        module = torch.get_device_module(device)
        if hasattr(module, "get_device_properties"):
            properties = module.get_device_properties(device)
            self.title, self.memory, self.count = properties.name, properties.total_memory, module.device_count()
            if device.type == "cuda" and properties.major < 8:  # before Ampere, bfloat16 is emulated
                self.dtype = "float16"
        else:  # the CPU, or a device that shares its memory
            self.title, self.count = device.type, 1
            self.memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        #: The largest size of a product, found by `experiments`.
        self.side = 256

    def experiments(self) -> list[Callable[[float], KernelTiming]]:
        """Functions that each time one kernel for a given number of seconds."""
        # Double the size until a product takes milliseconds, while its operands leave most of the memory free.
        while 256 * self.side**2 < self.memory:
            if self.product(self.dtype, self.side, self.side, self.side, 0).seconds >= 2e-3:
                break
            self.side *= 2
        side = self.side
        draw = random.Random(0)
        sizes = [max(side // part, 16) for part in (1, 1, 2, 2, 4, 8, 16, 64)]
        shapes = [(side, side, side), (16, side, side), (sizes[-1], side, side), (16, 16, 16)]
        shapes += [(draw.choice(sizes), draw.choice(sizes), draw.choice(sizes)) for _ in range(_PRODUCTS - len(shapes))]
        experiments: list[Callable[[float], KernelTiming]] = [partial(self.product, self.dtype, *s) for s in shapes]
        if self._has_float8():
            experiments += [partial(self.product, "float8", *shape) for shape in shapes[:16]]
        for length in (side, side // 2, side // 8, side // 16):
            full = side // length
            # The first two leave much of the device idle.
            for batch, heads, head_size in ((1, 1, 128), (1, 4, 128), (full, 16, 128), (full, 16, 64)):
                experiments.append(partial(self.attention, batch, heads, length, head_size))
        elements = min(max(side**2, 1 << 25), self.memory // 64)
        return experiments + [partial(self.addition, count) for count in (64, 1024, elements // 2, elements)]

    def product(self, dtype: str, rows: int, columns: int, inner: int, seconds: float) -> MatmulTiming:
        left, right = self._random(rows, inner), self._random(columns, inner)
        if dtype == "float8":
            one = torch.ones((), device=self.device)
            left, right = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
            kernel = partial(torch._scaled_mm, left, right.t(), one, one, out_dtype=torch.bfloat16)
        else:
            kernel = partial(F.linear, left.to(getattr(torch, dtype)), right.to(getattr(torch, dtype)))
        return MatmulTiming(dtype, rows, columns, inner, self._time(kernel, seconds))

    def attention(self, batch: int, heads: int, length: int, head_size: int, seconds: float) -> AttentionTiming:
        operands = [self._random(batch, heads, length, head_size) for _ in range(3)]
        kernel = partial(F.scaled_dot_product_attention, *operands, is_causal=True)
        return AttentionTiming(batch, heads, length, head_size, self._time(kernel, seconds))

    def addition(self, elements: int, seconds: float) -> MemoryTiming:
        left, right = self._random(elements), self._random(elements)
        kernel = partial(torch.add, left, right, out=torch.empty_like(left))
        return MemoryTiming(3 * left.nbytes, self._time(kernel, seconds))

    def link(self, seconds: float) -> dict[str, float]:
        """The link to the next device, from a large copy and a tiny one."""
        peer = torch.device(self.device.type, ((self.device.index or 0) + 1) % self.count)
        large, tiny = self._random(min(1 << 27, self.memory // 64)), self._random(1)
        long, short = (self._time(partial(x.to(peer).copy_, x), seconds / 2) for x in (large, tiny))
        return {"bandwidth": _rounded(large.nbytes / long), "latency": _rounded(short)}

    def _has_float8(self) -> bool:
        try:
            self.product("float8", 16, 16, 16, 0)
        except (RuntimeError, TypeError):
            return False
        return True

    def _random(self, *shape: int) -> Array:
        """Real data draws more power than zeros do, and runs slower."""
        return torch.randn(shape, device=self.device, dtype=getattr(torch, self.dtype))

    def _time(self, kernel: Callable[[], object], seconds: float) -> float:
        """The mean time of a kernel, over enough launches to fill about `seconds`."""

        def launch(times: int) -> float:
            start = time.perf_counter()
            for _ in range(times):
                kernel()
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
            return (time.perf_counter() - start) / times

        launch(1)  # the first call chooses and loads the kernel, and waits for its operands
        return launch(max(int(seconds / launch(2)), 1))
