"""The fewest devices that fit, and the smallest changes that would."""

import re

import pytest

import ffcli
from ffcli.costs.machine import preset_machine, read_machine
from ffcli.search import planner
from ffcli.search.capacity import Capacity, smallest_changes
from ffcli.step.choices import Pins
from ffcli.step.workload import Workload


def fewest(monkeypatch, fits, machine="h100:1", pins=None, **limits):
    """The count that is found, and those that were tried, where `fits` says which counts fit."""
    monkeypatch.setattr(Capacity, "fitting", lambda self, machine, *_: fits(machine.devices) or None)
    machine, tried = preset_machine(machine) if isinstance(machine, str) else machine, []
    found = Capacity(None, None).fewest_devices(machine, Workload(), Pins.of(pins or {}), trying=tried.append, **limits)
    return found and found[0].devices, tried


@pytest.mark.parametrize(
    ("needed", "found"), [(1, 1), (3, 3), (7, 7), (9, 16), (17, 24), (100, 104), (129, 144), (10**6, None)]
)
def test_counts_are_any_within_a_node_and_whole_nodes_beyond(monkeypatch, needed, found):
    count, tried = fewest(monkeypatch, lambda devices: devices >= needed)
    assert count == found
    assert len(set(tried)) == len(tried) <= 18


def test_a_count_that_has_no_good_mesh_is_passed_over(monkeypatch):
    assert fewest(monkeypatch, lambda devices: devices in (48, 64))[0] == 48


def test_only_counts_that_the_pins_divide_are_tried(monkeypatch):
    count, tried = fewest(monkeypatch, lambda devices: devices >= 50, pins={"tp": 2, "pp": 3})
    assert (count, tried) == (72, [6, 12, 24, 48, 96, 72])
    assert fewest(monkeypatch, lambda devices: False, pins={"dp": 2, "cp": 1, "tp": 2, "pp": 3}) == (None, [12])


def test_a_machine_does_not_grow_past_its_links(monkeypatch):
    box = read_machine({"preset": "l4:2", "devices_per_node": 6, "inter_node": None})
    assert fewest(monkeypatch, lambda devices: devices >= 6, box, more_than=2)[0] == 6
    assert fewest(monkeypatch, lambda devices: devices >= 7, box, more_than=2)[0] is None


@pytest.mark.slow
def test_every_change_that_is_named_fits_when_it_is_made():
    settings = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    graph = ffcli.load(
        "llama", settings=settings | {"num_hidden_layers": 2, "vocab_size": 8192}, dims={"batch": 2, "seq": 2048}
    )
    pins = Pins(recompute="none")

    def plan(machine, pins, **changes):
        return planner.parallelize(graph, machine, Workload().changed(changes), pins, 0, headroom=0, ignore_memory=True)

    least = plan(read_machine({"preset": "h100:1", "memory_bytes": 1}), pins).plan.plan["peak_bytes"]
    machine = read_machine({"preset": "h100:1", "memory_bytes": least - 1})
    changes = [re.split(r"\s{2,}", line)[0] for line in smallest_changes(graph, machine, Workload(), pins, 0)]
    assert changes == ["no --pin", "2 devices", "--loss chunked", "--optimizer adam8bit", "--lora 16"]
    for outcome in (
        plan(machine, Pins()),
        plan(machine.model_copy(update={"devices": 2}), pins),
        plan(machine, pins, loss="chunked"),
        plan(machine, pins, optimizer="adam8bit"),
        plan(machine, pins, lora=16),
    ):
        assert outcome.plan.plan["fits"]


def test_advice_names_no_count_that_cannot_launch_and_no_change_that_is_not_needed():
    settings = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_hidden_layers": 2}
    model = ffcli.load("llama", settings=settings, dims={"batch": 8, "seq": 16384})
    with pytest.raises(ffcli.Error) as raised:
        ffcli.parallelize(model, "l4:1", headroom=12 << 30)
    changes = [line.strip().split("  ")[0] for line in raised.value.hint.splitlines()[1:]]
    assert changes == ["4 devices", "--loss chunked"]  # three would fit, but only with heads that 3 does not divide
