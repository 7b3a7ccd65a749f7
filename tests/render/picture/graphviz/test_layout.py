import json

import pytest

from ffcli import Error
from ffcli.render.picture.export import to_png, to_svg
from ffcli.render.picture.graphviz.dot import frames_named_on_the_right
from ffcli.render.picture.graphviz.layout import Graphviz
from tests.render.picture.samples import AWKWARD_NAMES, awkward, texts


@pytest.fixture
def system_dot(tmp_path, monkeypatch):
    """Leave no Graphviz on the PATH but a shell script."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "dot").chmod(0o755)

    return install


def test_svg_and_png_need_no_graphviz_on_the_machine(system_dot):
    assert set(AWKWARD_NAMES) <= set(texts(to_svg(awkward())))
    assert to_png(awkward(), depth=0).startswith(b"\x89PNG")


def test_the_systems_graphviz_is_preferred(system_dot):
    system_dot('echo "$1"')
    assert Graphviz(60).lay_out("digraph {}", "svg") == b"-Tsvg\n"


def test_the_bundled_graphviz_takes_over_from_one_that_fails(system_dot):
    system_dot("exit 1")
    assert texts(Graphviz(60).lay_out("digraph { a }", "svg")) == ["a"]


def test_a_layout_past_its_limit_is_stopped_with_advice_on_folding(system_dot):
    system_dot("exec /bin/sleep 600")
    with pytest.raises(Error, match=r"(?s)stopped at its time limit of 0\.05 s.*--depth.*--focus"):
        to_svg(awkward(), time_limit=0.05)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_a_limit_must_be_a_positive_time(seconds):
    with pytest.raises(Error, match="the time limit must be"):
        Graphviz(seconds)


@pytest.mark.parametrize(("x", "on_the_right"), [(20, {"cluster_a"}), (280, set()), (400, set())])
def test_a_name_moves_right_only_if_an_edge_crosses_it_on_the_left(x, on_the_right):
    frame = {"name": "cluster_a", "bb": "0,0,300,100", "lp": "72,90", "lwidth": "2"}
    edge = {"pos": f"e,{x},40 {x},200 {x},150 {x},100 {x},50"}
    assert frames_named_on_the_right(json.dumps({"objects": [frame], "edges": [edge]}).encode()) == on_the_right
