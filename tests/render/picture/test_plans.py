"""The picture of a plan: its stages, its collectives and its figures."""

import json
from dataclasses import replace

import pytest

import ffcli
from ffcli.ir.frozen import FrozenMap
from ffcli.render.picture.export import to_svg
from ffcli.units import spell_bytes, spell_seconds
from tests.render.picture.samples import groups, texts


@pytest.fixture
def plan(cli, tmp_path):
    """A mixture of experts in two stages of two layers, with its experts on four devices."""
    model = ("mixtral", "--set", "num_hidden_layers=4", "--dim", "batch=8", "--dim", "seq=512")
    pins = [f"--pin={pin}" for pin in ("pipeline=2", "data=4", "expert=4", "interleave=1", "microbatch=1")]
    assert cli("parallelize", *model, *pins, "--machine", "h100:8", "-o", tmp_path / "plan.json").code == 0
    return tmp_path / "plan.json"


def test_a_layer_is_drawn_once_with_its_collectives_by_name_and_size(plan):
    svg = to_svg(ffcli.load(plan))
    titles = [lines[0] for lines in groups(svg, "node") if lines]
    assert titles.count("experts") == titles.count("attention") == 1
    # Each of 512 tokens goes to 2 experts, as 4,096 numbers of 2 bytes; and comes back.
    assert titles.count(f"all-to-all over data ({spell_bytes(512 * 2 * 4096 * 2)})") == 2
    assert {"experts split 4 ways", "devices 0\N{EN DASH}3", "devices 4\N{EN DASH}7"} <= set(texts(svg))


def test_the_caption_has_the_plans_figures_and_says_when_the_files_are_out_of_date(plan):
    record, graph = json.loads(plan.read_text())["plan"], ffcli.load(plan)
    caption = f"estimated: {spell_seconds(record['step_seconds'])} a step, {spell_bytes(record['peak_bytes'])}"
    svg = to_svg(graph, depth=0)
    assert caption in svg
    assert "ffcli cost" not in svg
    svg = to_svg(replace(graph, plan=FrozenMap({**graph.plan, "step_seconds": 99.0})), depth=0)
    assert caption in svg
    assert "says 99.0 s a step" in svg
