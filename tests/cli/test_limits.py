"""Input past a limit is refused by name. `benchmarks/bench_limits.py` measures how soon."""

import io
import json

import pytest

from ffcli import Error
from ffcli.costs.machine import preset_machine
from ffcli.formats import files
from ffcli.formats.onnx.wire import header


def graph(shape, **top):
    return {"nodes": [{"name": "x", "op": "input", "attrs": {"shape": shape}}], **top}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (graph([1] * 65), "limit of 64"),
        (graph([2**63]), "64 bits"),
        (graph(["+".join(f"s{i}" for i in range(600))]), "500 terms"),
        (graph(["*".join(f"(s{i}+1)" for i in range(30))]), "500 terms"),
        (graph(["max(" * 50 + "a" + ",b)//2" * 50]), "40 levels"),
        (graph(["min(" * 41 + "a" + ",b)" * 41]), "40 levels"),
        (graph(["a" * 50_000]), "limit"),
        (graph(["n"], constraints=[" or ".join(f"n == {i}" for i in range(41))]), "limit of 40"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "16777216"),
        (graph([2], mesh=[{"name": "data", "size": 2**21}]), "1,048,576"),
    ],
)
def test_a_graph_past_a_limit_is_refused(cli, document, words):
    result = cli("infer-shapes", "-", stdin=document)
    assert result.code == 1
    assert words in result.err


def test_nesting_past_the_limit_is_refused(cli):
    assert "nested too deeply" in cli("infer-shapes", "-", stdin="[" * 100_000).err


def test_a_file_past_the_limit_is_refused_without_being_read(cli, tmp_path):
    with (path := tmp_path / "huge.json").open("wb") as file:
        file.write(b'{"nodes": [')
        file.truncate(files.MAX_TEXT_BYTES + 1)
    assert "512 MiB" in cli("infer-shapes", path).err


def test_a_stream_is_cut_off_at_the_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 2 << 20)
    stream = io.BytesIO(b"[" + b" " * (9 << 20))
    with pytest.raises(Error, match="2 MiB"):
        files.read_stream(stream)
    assert stream.tell() <= 3 << 20


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_too_many_nodes_are_refused_before_they_are_parsed(cli, encoding):
    text = '{"nodes": [' + '{"op":0},' * 1_000_001
    assert "1,000,000 nodes" in cli("infer-shapes", "-", stdin=text.encode(encoding)).err


def test_weights_that_are_left_out_count_as_nodes(cli, monkeypatch):
    monkeypatch.setattr("ffcli.formats.graph_file.MAX_NODES", 3)
    document = graph([2])
    document["nodes"].append({"name": "y", "op": "linear", "inputs": ["x"], "attrs": {"out_features": 2}})
    assert "leave out, the nodes are past the limit of 3" in cli("infer-shapes", "-", stdin=document).err


def test_too_many_onnx_nodes_are_refused_before_they_are_read(cli):
    nodes = header(1, 0) * 1_000_001
    model = b"\x08\x02" + header(7, len(nodes)) + nodes
    assert "1,000,001 nodes are past the limit" in cli("infer-shapes", "-", stdin=model).err


def test_a_bound_of_many_digits_is_given_with_an_exponent(cli, tmp_path):
    (path := tmp_path / "m.json").write_text(json.dumps(preset_machine("a100:2").model_dump() | {"flops": 1e40}))
    assert "or equal to 1e+30, found 1e+40" in cli("parallelize", "split_test", "--machine", path).err


@pytest.mark.parametrize(
    "arguments",
    [
        ["infer-shapes", "llama", "--set", "num_hidden_layers=1000000000"],
        ["infer-shapes", "transformer", "--set", "num_encoder_layers=1e9"],
        ["parallelize", "split_test", "--machine", "h100:1000000000"],
    ],
)
def test_an_option_cannot_ask_for_too_much(cli, arguments):
    result = cli(*arguments)
    assert result.code == 1
    assert "1000000000" in result.err
