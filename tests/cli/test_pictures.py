import os
import subprocess
import sys

import pytest

from ffcli.builder.builtin import built_in_models
from tests.render.picture.samples import groups, texts

DIAMOND = {
    "nodes": [{"id": name} for name in "abcd"],
    "edges": [{"source": source, "target": target} for source, target in ("ab", "ac", "bd", "cd")],
}


@pytest.mark.slow
@pytest.mark.parametrize("model", built_in_models())
def test_a_built_in_is_drawn_in_at_most_60_nodes(cli, model):
    result = cli("export-svg", model)
    assert (result.code, result.err) == (0, "")
    assert 2 <= len(groups(result.out, "node")) <= 60


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_base_ts", "minilm_xenova"])
def test_an_export_of_bert_is_drawn_in_at_most_120_nodes(cli, reference_data, name):
    assert 15 < len(groups(cli("export-svg", reference_data / "onnx" / "models" / f"{name}.onnx").out, "node")) <= 120


def test_expand_shows_every_node_of_an_onnx_model(cli, reference_data):
    path = reference_data / "onnx" / "small" / "shape_arithmetic.onnx"
    everything = len(cli("export-json", path).json["nodes"])
    assert len(groups(cli("export-svg", path, "--expand").out, "node")) == everything
    assert len(groups(cli("export-svg", path).out, "node")) < everything


@pytest.mark.parametrize(
    ("kind", "start"),
    [("dot", b"digraph"), ("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("html", b"<!doctype html>")],
)
def test_each_format_takes_the_options_of_the_view(cli, tmp_path, kind, start):
    path = tmp_path / f"picture.{kind}"
    result = cli(f"export-{kind}", "bert", "--depth", "1", "--focus", "mlp", "--color-by", "MACs", "-o", path)
    assert (result.code, result.err) == (0, "")
    assert path.read_bytes().startswith(start)


def test_the_sp_structure_is_nested_boxes_or_a_tree(cli):
    boxes = cli("export-svg", "-", "--sp-decomposition", stdin=DIAMOND).out
    assert [lines for lines in groups(boxes, "cluster") if lines] == [["series"], ["parallel"]]
    tree = cli("export-svg", "-", "--tree", stdin=DIAMOND).out
    assert sorted(lines[0] for lines in groups(tree, "node")) == [*"abcd", "parallel", "series"]


def test_the_sp_structure_of_a_model_folds_too(cli):
    assert {"x 12", "series"} <= set(texts(cli("export-svg", "bert", "--sp-decomposition").out))


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--expand", "--depth", "1"], 2, "only one"),
        (["--depth", "-1"], 2, "--depth"),
        (["--focus", "nothing"], 1, 'bert: unknown scope or node "nothing"'),
        (["--color-by", "time"], 1, "ffcli parallelize"),
        (["--expand", "--time-limit", "0.001"], 1, "--focus"),
    ],
)
def test_a_refusal_leaves_the_file_as_it_was(cli, tmp_path, arguments, code, words):
    path = tmp_path / "picture.svg"
    path.write_text("old")
    result = cli("export-svg", "bert", *arguments, "-o", path)
    assert (result.code, path.read_text()) == (code, "old")
    assert words in result.err


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_hash_seed():
    script = "import ffcli, ffcli.render.picture.export as e; g = ffcli.load('gpt2'); print(e.to_dot(g), e.to_html(g))"
    runs = (
        subprocess.check_output([sys.executable, "-Xutf8", "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert len(set(runs)) == 1
