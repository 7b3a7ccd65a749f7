import re

import pytest

import ffcli
from ffcli.analysis.breakdown import By, breakdown
from ffcli.analysis.summary import summarize
from ffcli.render.summary_table import summary_table
from ffcli.render.terminal import draw

LOST = {
    "nodes": [
        {"name": "x", "op": "input", "attrs": {"shape": None}},
        {"name": "known", "op": "input", "attrs": {"shape": [2, 3]}},
        {"name": "fc", "op": "linear", "inputs": ["known"], "attrs": {"out_features": 4}},
        {"name": "y", "op": "matmul", "inputs": ["x", "fc"]},
    ]
}


def test_totals_are_formulas_until_symbols_are_bound(cli):
    assert cli("summary", "gpt2").json["macs"] == "18432*batch*seq*seq + 123532032*batch*seq"
    assert cli("summary", "gpt2", "--dim", "batch=1", "--dim", "seq=1024").json["macs"] == 145_824_153_600


@pytest.mark.parametrize("by", ["scope", "node", "op"])
def test_a_graph_file_has_the_summary_of_its_model(cli, by):
    written = cli("infer-shapes", "resnet50").data
    assert cli("summary", "-", "--by", by, stdin=written).json == cli("summary", "resnet50", "--by", by).json


def test_an_unknown_total_is_null_with_its_nodes_listed(cli):
    summary = cli("summary", "-", stdin=LOST).json
    assert (summary["macs"], summary["parameters"], summary["uncounted"]) == (None, 16, ["y"])
    assert summary["causes"][0] == {"node": "y", "measure": "macs", "cause": 'the shape of "x" is unknown'}


def test_the_table_says_what_is_unknown_and_why(cli):
    table = cli("summary", "-", "--format", "table", stdin=LOST).out
    assert "unknown, at least 24" in table
    assert 'the shape of "x" is unknown' in table


def test_the_table_folds_blocks_and_takes_shared_symbols_out_of_a_column(cli):
    lines = [" ".join(line.split()) for line in cli("summary", "llama", "--format", "table").out.splitlines()]
    assert "parameters 8,030,261,248 (8.03G)" in lines
    assert "per batch*seq per batch*seq" in lines
    assert "0..31 x32 218M 218M + 8.19k*seq 872MB 389kB" in lines
    assert len(lines) < 40


@pytest.mark.parametrize(("size", "shown"), [(999, "999"), (1000, "1.00k"), (999_999, "1.00M"), (12_345_678, "12.3M")])
def test_rows_are_rounded_to_three_digits(cli, size, shown):
    graph = {"nodes": [{"name": "w", "op": "weight", "attrs": {"shape": [size]}}]}
    assert cli("summary", "-", "--format", "table", stdin=graph).out.splitlines()[-1].split()[:2] == ["w", shown]


def test_an_empty_graph_counts_nothing(cli):
    assert cli("summary", "-", stdin={"nodes": []}).json["parameters"] == 0
    assert "parameters" in cli("summary", "-", "--format", "table", stdin={"nodes": []}).out


def test_depth_keeps_the_outer_rows(cli):
    rows = cli("summary", "resnet50", "--depth", "1").json["rows"]
    assert [row["name"] for row in rows] == ["embedder", "stages", "classifier"]


def test_a_table_too_wide_for_the_window_is_drawn_as_two(monkeypatch):
    monkeypatch.setenv("COLUMNS", "64")
    summary = summarize(ffcli.load("llama", settings={"num_hidden_layers": 2}))
    text = draw(summary_table(summary, By.SCOPE, breakdown(summary, By.SCOPE)), terminal=True)
    lines = re.sub(r"\x1b\[[\d;]*m", "", text).splitlines()
    assert [line.split()[1:] for line in lines if line.startswith("scope")] == [
        ["parameters", "weights"],
        ["MACs", "activations"],
    ]
    assert max(map(len, lines)) <= 64


@pytest.mark.parametrize(
    ("model", "dims", "parameters", "macs"),
    [
        ("bert_base_ts", ["batch=1", "seq=128"], 109_482_240, 12 * 128 * (12 * 768**2 + 2 * 128 * 768) + 768**2),
        ("gpt2_ts", ["batch=1", "seq=1024"], 124_439_808 + 50257 * 768, 145_824_153_600),  # its head is a copy
        ("resnet50_ts", ["batch=1", "height=224", "width=224"], 25_530_472, 4_089_184_256),  # its norms are folded
        ("light_resnet50", [], 25_557_032, 4_089_184_256),
        ("light_vgg19", [], 143_667_240, 19_632_062_464),
    ],
)
def test_exported_models_count_as_their_architectures_do(cli, reference_data, model, dims, parameters, macs):
    summary = cli("summary", reference_data / f"onnx/models/{model}.onnx", *(f"--dim={dim}" for dim in dims)).json
    assert (summary["parameters"], summary["macs"], summary["uncounted"]) == (parameters, macs, [])


@pytest.mark.parametrize("twins", [("minilm_xenova", "minilm_xenova_int8"), ("mobilenetv2_dynamo", "mobilenetv2_qdq")])
def test_a_quantized_model_counts_as_its_float_twin(cli, reference_data, twins):
    plain, quantized = (cli("summary", reference_data / f"onnx/models/{name}.onnx").json for name in twins)
    assert (plain["parameters"], plain["macs"]) == (quantized["parameters"], quantized["macs"])
    assert plain["weight_bytes"] > 3 * quantized["weight_bytes"]


@pytest.mark.parametrize("model", ["loop_if_script", "lstm_dynamo", "minilm_ort_fused", "mobilenetv2_qdq"])
def test_an_imported_model_has_the_summary_of_its_graph_file(cli, reference_data, model):
    path = reference_data / f"onnx/models/{model}.onnx"
    assert cli("summary", "-", stdin=cli("infer-shapes", path).data).json == cli("summary", path).json
