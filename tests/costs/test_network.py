"""The time of collectives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffcli.costs.devices import PRESETS
from ffcli.costs.machine import preset_machine, read_machine
from ffcli.costs.network import Network, bytes_sent

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "broadcast", "reduce")
GB = 1e9


@settings(max_examples=200)
@given(
    name=st.sampled_from(list(PRESETS)),
    mesh=st.lists(st.sampled_from([1, 2, 3, 4, 8, 9, 16]), min_size=3, max_size=3),
    kind=st.sampled_from(KINDS),
    size=st.integers(0, 34).map(lambda bits: 1 << bits),
    link=st.sampled_from(["intra_node", "inter_node"]),
    better=st.sampled_from([("bandwidth", 1.1), ("bandwidth", 30), ("latency", 0.5)]),
)
def test_a_faster_link_or_a_smaller_message_never_takes_longer(name, mesh, kind, size, link, better):
    outer, devices, stride = mesh
    machine = preset_machine(f"{name}:{outer * devices * stride}")
    key, factor = better
    faster = machine.model_dump()
    faster[link][key] *= factor
    seconds = Network(machine).seconds(kind, size, devices, stride)
    assert Network(read_machine(faster)).seconds(kind, size, devices, stride) <= seconds
    assert Network(machine).seconds(kind, size / 2, devices, stride) <= seconds


@pytest.mark.parametrize("kind", KINDS)
def test_a_flat_efficiency_gives_the_textbook_time(kind):
    machine = read_machine({"preset": "h100:8", "constants": {"network_efficiency": 0.5}})
    wire = bytes_sent(kind, 100 * GB, 8) / (0.5 * 450e9)
    assert Network(machine).seconds(kind, 100 * GB, 8) == pytest.approx(wire, 1e-3)


@pytest.mark.parametrize(("devices", "stride"), [(8, 1), (16, 1), (4, 2), (4, 4), (8, 8), (2, 3), (3, 1), (6, 4)])
def test_members_in_a_domain_are_those_of_the_worst_placed_group(devices, stride):
    count = 192
    fewest = count
    for first in range(count):
        if first // stride % devices == 0:
            nodes = [(first + index * stride) // 8 for index in range(devices)]
            fewest = min(fewest, *map(nodes.count, nodes))
    assert Network(preset_machine(f"h100:{count}")).members_in_a_domain(devices, stride) == fewest


def test_a_group_with_one_device_in_each_node_has_one_network_card():
    network = Network(preset_machine("h100:64"))
    assert 40e9 < bytes_sent("all_gather", 10 * GB, 8) / network.seconds("all_gather", 10 * GB, 8, 8) < 50e9
    assert 300e9 < bytes_sent("all_gather", 10 * GB, 64) / network.seconds("all_gather", 10 * GB, 64) < 400e9


def test_a_rack_keeps_an_all_to_all_on_its_fast_links():
    rack, nodes = (Network(preset_machine(name)).seconds("all_to_all", GB, 64) for name in ("gb300:256", "b300:256"))
    assert nodes > 5 * rack


def test_a_pair_has_one_link_of_a_mesh_but_all_of_a_bridge():
    mesh = Network(preset_machine("mi300x:8"))
    assert mesh.seconds("all_gather", GB, 2) > 3 * mesh.seconds("all_gather", GB, 8)
    bridged = Network(preset_machine("h100-nvl:8"))
    assert bridged.seconds("all_gather", GB, 2, stride=2) > 4 * bridged.seconds("all_gather", GB, 2)


def test_one_device_sends_nothing():
    machine = read_machine({"preset": "h100:1", "intra_node": None, "inter_node": None})
    assert Network(machine).seconds("all_reduce", GB, 1) == 0
