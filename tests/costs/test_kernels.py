"""The time of single kernels."""

from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffcli.costs import fitting
from ffcli.costs.devices import PRESETS
from ffcli.costs.kernels import Kernels
from ffcli.costs.machine import preset_machine, read_machine

MACHINES = st.sampled_from(list(PRESETS)).map(lambda name: preset_machine(f"{name}:1"))
SIZES = st.integers(0, 17).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


@given(MACHINES, st.lists(SIZES, min_size=4, max_size=4), st.integers(0, 3))
def test_a_product_never_beats_the_peaks_nor_a_smaller_product(machine, sizes, grown):
    kernels = Kernels(machine)
    rows, columns, inner, count = sizes
    seconds = kernels.matmul(rows, columns, inner, "bfloat16", count)
    assert seconds > 2 * count * rows * columns * inner / machine.flops
    assert seconds > 2 * count * (rows * inner + inner * columns + rows * columns) / machine.memory_bandwidth
    sizes[grown] *= 2
    assert kernels.matmul(*sizes[:3], "bfloat16", sizes[3]) > seconds


@given(MACHINES, st.lists(SIZES, min_size=5, max_size=5), st.integers(0, 4))
def test_attention_never_beats_a_smaller_one(machine, sizes, grown):
    def seconds(batch, heads, queries, keys, head_size):
        flops = 4 * batch * heads * queries * keys * head_size
        return Kernels(machine).attention(flops, batch, heads, queries, keys, head_size, "bfloat16")

    before = seconds(*sizes)
    sizes[grown] *= 2
    assert seconds(*sizes) >= before


def test_8_bits_are_faster_only_on_a_device_that_has_them():
    def speedup(name):
        kernels = Kernels(preset_machine(f"{name}:1"))
        return kernels.matmul(8192, 8192, 8192, "bfloat16") / kernels.matmul(8192, 8192, 8192, "float8")

    assert speedup("a100") == 1
    assert 1.4 < speedup("h100") < 2


def test_an_empty_kernel_takes_its_launch():
    kernels = Kernels(preset_machine("h100:1"))
    assert kernels.matmul(0, 8, 8, "float32") == kernels.memory(0) == kernels.latency
    assert 0 < kernels.attention(0, 1, 1, 0, 0, 64, "bfloat16") < 1e-4


@pytest.mark.parametrize(
    ("constant", "changed"),
    [("matmul_efficiency", {"matmul"}), ("attention_efficiency", {"attention"}), ("memory_efficiency", {"memory"})],
)
def test_a_constant_is_the_share_of_the_peak_for_what_it_names_and_nothing_else(constant, changed):
    def shares(machine):
        kernels, side = Kernels(machine), 1 << 16
        flops = 4 * 64 * side * side * 128
        return {
            "matmul": 2 * side**3 / kernels.matmul(side, side, side, "bfloat16") / machine.flops,
            "attention": flops / kernels.attention(flops, 1, 64, side, side, 128, "bfloat16") / machine.flops,
            "memory": 1e12 / kernels.memory(1e12) / machine.memory_bandwidth,
        }

    expected = shares(preset_machine("h100:1")) | dict.fromkeys(changed, 0.25)
    assert shares(read_machine({"preset": "h100:1", "constants": {constant: 0.25}})) == pytest.approx(expected, 1e-3)


def test_a_kernel_latency_of_zero_is_taken():
    assert Kernels(read_machine({"preset": "h100:1", "constants": {"kernel_latency": 0}})).memory(0) == 0


def test_the_presets_curves_are_close_to_the_measurements(reference_data):
    from benchmarks.fit_kernels import collective_timings, kernel_timings

    for device, timings in kernel_timings().items():
        assert mean(map(abs, fitting.kernel_errors(preset_machine(f"{device}:1"), timings))) < 0.14
    for device, timings in collective_timings().items():
        assert mean(map(abs, fitting.collective_errors(preset_machine(f"{device}:1"), timings))) < 0.12
