"""Calibration: on the CPU, and on a simulated GPU whose curves are known."""

import json
import random

import pytest

from ffcli import Error
from ffcli.costs import calibration
from ffcli.costs.fitting import AttentionTiming, MatmulTiming, MemoryTiming
from ffcli.costs.kernels import Kernels
from ffcli.costs.machine import read_machine
from ffcli.formats.machine_list import machine_json

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def calibrate(device="cpu", seconds=0.1, preset=None):
    return calibration.calibrate(device, seconds, preset, lambda done, total: None)


def simulate(monkeypatch, title, truth):
    """Answer each timing from the curves of `truth`, with 3% of noise."""
    kernels, noise = Kernels(truth), random.Random(0)

    def answer(timing):
        return timing._replace(seconds=timing.estimate(kernels) * noise.gauss(1, 0.03))

    class Simulated(calibration._Bench):
        def __init__(self, device):
            super().__init__(device)
            self.title, self.memory, self.count = title, truth.memory_bytes - (500 << 20), truth.devices

        def product(self, dtype, rows, columns, inner, seconds):
            return answer(MatmulTiming(dtype, rows, columns, inner, 0))

        def attention(self, batch, heads, length, head_size, seconds):
            return answer(AttentionTiming(batch, heads, length, head_size, 0))

        def addition(self, elements, seconds):
            return answer(MemoryTiming(6 * elements, 0))

        def link(self, seconds):
            return truth.intra_node.model_dump()

    monkeypatch.setattr(calibration, "_Bench", Simulated)


def times(machine):
    kernels = Kernels(machine)
    products = [kernels.matmul(4096, 14336, 4096, dtype) for dtype in ("bfloat16", "float8", "float32")]
    attention = kernels.attention(2 * 32 * 4096**2 * 128, 1, 32, 4096, 2048, 128, "bfloat16")
    return [*products, kernels.matmul(512, 768, 768, "bfloat16"), attention, kernels.memory(1e8)]


@pytest.mark.parametrize(
    ("title", "truth", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", {"preset": "h100:8", "curves": "l40s"}, "h100"),
        ("A new card", {"preset": "a10g:2"}, None),
        ("A newer card", {"preset": "b300:4"}, None),
    ],
)
def test_a_devices_times_are_recovered_from_noisy_timings(monkeypatch, title, truth, preset):
    truth = read_machine(truth)
    simulate(monkeypatch, title, truth)
    result = calibrate()
    machine = read_machine(json.loads(machine_json(result.machine)))
    assert (result.preset, machine.devices, machine.intra_node) == (preset, truth.devices, truth.intra_node)
    assert (machine.flops_8bit is None) == (truth.flops_8bit is None)
    assert times(machine) == pytest.approx(times(truth), rel=0.1)
    assert result.error < 0.05


def test_the_cpu_gives_a_machine_file_that_reads_back():
    result = calibrate()
    assert read_machine(json.loads(machine_json(result.machine))) == result.machine
    assert {type(timing) for timing in result.timings} == {MatmulTiming, AttentionTiming, MemoryTiming}


def test_a_link_is_measured_by_copies():
    link = calibration._Bench(torch.device("cpu")).link(0.01)
    assert link["bandwidth"] > 0 < link["latency"]


@pytest.mark.parametrize(("device", "message"), [("gpu0", "such as cuda:0"), ("cuda:99", "no cuda:99"), ("meta", "no")])
def test_a_device_that_is_not_here_is_refused(device, message):
    with pytest.raises(Error, match=message):
        calibrate(device)
