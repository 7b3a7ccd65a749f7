import pytest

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
