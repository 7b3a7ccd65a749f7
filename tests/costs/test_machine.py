"""Presets and machine files."""

import json
import warnings

import pytest

from ffcli import Error
from ffcli.costs.devices import PRESETS
from ffcli.costs.kernels import Kernels
from ffcli.costs.machine import preset_machine, read_machine
from ffcli.errors import Notice

ONE_CARD = {"devices": 1, "flops": 900e12, "memory_bytes": 80e9, "memory_bandwidth": 3e12}
LINK = {"bandwidth": 1e9, "latency": 1e-5}


@pytest.mark.parametrize(
    ("text", "name", "devices"),
    [
        ("h100:8", "h100", 8),
        ("8xH100", "h100", 8),
        ("16 x H100 SXM", "h100", 16),
        ("H100x8", "h100", 8),
        ("h100-80gb:8", "h100", 8),
        ("NVIDIA H100 80GB HBM3:2", "h100", 2),
        ("NVIDIA A100-SXM4-40GB:4", "a100-40gb", 4),
        ("a100_80:4", "a100", 4),
        ("a100-40:4", "a100-40gb", 4),
        ("H100-PCIe-80GB:2", "h100-pcie", 2),
        ("4xMI300X", "mi300x", 4),
        ("2x4090", "rtx4090", 2),
        ("NVIDIA GeForce RTX 5090:1", "rtx5090", 1),
        ("gb200-nvl72:144", "gb200", 144),
    ],
)
def test_a_preset_is_found_as_people_spell_it(text, name, devices):
    assert preset_machine(text) == preset_machine(f"{name}:{devices}")
    assert (preset_machine(text).name, preset_machine(text).devices) == (name, devices)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("h100", "write h100:8"),
        ("mi300x", "write mi300x:8"),
        ("h100-40gb:8", "unknown machine"),
        ("a10:8", "did you mean"),
        ("a100-pcie:8", "unknown machine"),
        ("0xh100", "devices"),
        ("h100:1e9", "131072"),
    ],
)
def test_what_names_no_machine_is_refused(text, message):
    with pytest.raises(Error, match=message):
        preset_machine(text)


@pytest.mark.parametrize("name", PRESETS)
def test_what_is_written_reads_back_equal_and_in_silence(name):
    machine = preset_machine(f"{name}:16")
    with warnings.catch_warnings(action="error"):
        back = read_machine(json.loads(json.dumps(machine.model_dump())))
    assert {back} == {machine}


def test_presets_have_the_published_figures(reference_data):
    for device in json.loads((reference_data / "measured" / "devices.json").read_text()):
        machine = preset_machine(f"{device['key']}:1")
        fast_link = machine.bridge or machine.intra_node
        assert (machine.flops, machine.flops_8bit) == (device["bf16_flops"], device["fp8_flops"])
        assert machine.memory_bandwidth == device["memory_bandwidth"]
        assert fast_link.bandwidth == device["link_bandwidth_each_way"]
        assert device["memory_mib_reported"] in (None, machine.memory_bytes >> 20)
        assert device["devices_per_node"] in (None, machine.devices_per_node)
        if device["network_bandwidth_each_way"] is None:
            assert "inter_node" in PRESETS[device["key"]].assumed
        else:
            assert machine.inter_node.bandwidth == device["network_bandwidth_each_way"]


def test_a_file_gives_only_what_differs_from_its_preset():
    preset = preset_machine("h100:16")
    machine = read_machine({"preset": "H100", "devices": 16, "inter_node": {"bandwidth": 5e9}})
    assert machine.inter_node.bandwidth == 5e9
    assert machine.model_copy(update={"inter_node": preset.inter_node}) == preset
    assert machine.inter_node.latency == preset.inter_node.latency
    assert read_machine({"preset": "h100:16"}) == preset


def test_other_rates_follow_a_changed_16_bit_rate():
    machine = read_machine({"preset": "h100:1", "flops": 989e12 / 2})
    assert (machine.flops_8bit, machine.flops_32bit) == (1979e12 / 2, 67e12 / 2)


def test_a_file_that_names_no_device_says_whose_curves_it_borrows():
    with pytest.warns(Notice, match="borrows the curves of h100"):
        machine = read_machine(ONE_CARD)
    assert (machine.curves, machine.intra_node, machine.inter_node) == ("h100", None, None)


@pytest.mark.parametrize("naming", [{"name": "B200"}, {"curves": "b200"}])
def test_a_file_that_names_a_device_has_its_curves(naming):
    with warnings.catch_warnings(action="error"):
        assert read_machine(ONE_CARD | naming).curves == "b200"


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (ONE_CARD | {"curves": "h100", "devices": 2, "devices_per_node": 2}, '"intra_node" is missing'),
        (ONE_CARD | {"curves": "h100", "devices": 4, "devices_per_node": 2, "intra_node": LINK}, '"inter_node" is'),
        (ONE_CARD | {"flops": "fast"}, 'key "flops": expected a number'),
        (ONE_CARD | {"curves": "h10"}, 'key "curves": unknown machine "h10"'),
        (ONE_CARD | {"curves": {"kernels": {"latency": -1}}}, "kernels.latency"),
        ({"preset": "h100"}, '"devices" is missing'),
        ({"preset": 100}, 'key "preset": expected a name'),
        ({"preset": "h101:8"}, 'key "preset": unknown machine "h101"'),
        ({"preset": "h100:8", "flops": None}, 'key "flops"'),
        ({"preset": "h100:8", "memory_byte": 1}, 'did you mean "memory_bytes"'),
        ({"presets": "h100:8"}, 'did you mean "preset"'),
        ([], "expected an object"),
    ],
)
def test_a_wrong_file_is_refused_with_its_key(document, message):
    with pytest.raises(Error, match=message):
        read_machine(document)


@pytest.mark.parametrize(("devices", "domain"), [(8, 8), (72, 72), (128, 64), (144, 72), (256, 64), (76, 72)])
def test_a_job_takes_equal_shares_of_its_racks(devices, domain):
    assert preset_machine(f"gb200:{devices}").domain_size == domain


@pytest.mark.parametrize("name", [name for name, device in PRESETS.items() if device.best_matmul])
def test_a_large_product_comes_near_the_best_published_rate(name):
    seconds = Kernels(preset_machine(f"{name}:1")).matmul(8192, 8192, 8192, "bfloat16")
    assert 0.8 < 2 * 8192**3 / seconds / PRESETS[name].best_matmul <= 1
