"""Reading an archive, with no PyTorch."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest

import ffcli
from ffcli.errors import Notice
from ffcli.formats.pytorch import archive
from ffcli.formats.pytorch.formulas import parse_formula
from ffcli.ir.dim_syntax import to_dim
from tests.formats.pytorch.archives import PROGRAM, SAMPLE, WEIGHTS, members, zipped
from tests.run.evaluation import evaluate


def weights_of(graph):
    return {node.name: node.op.trainable for node in graph.nodes if node.op.name == "weight" and not node.op.statistic}


def instruction(files, target):
    return next(node for node in files[PROGRAM]["graph_module"]["graph"]["nodes"] if target in node["target"])


def test_it_computes_what_the_module_did_at_other_sizes():
    expected = members()["extra/expected.json"]
    batch, seq = map(str, ffcli.load(SAMPLE).tensors["ids"].shape)
    graph = ffcli.load(SAMPLE, dims={batch: 2, seq: 7})
    found = evaluate(graph, {**graph.values, "ids": np.array(expected["ids"])})
    for name, wanted in zip(graph.outputs, expected["outputs"], strict=True):
        np.testing.assert_allclose(found[name], wanted, rtol=1e-4, atol=1e-5)


def test_a_tied_parameter_is_one_weight_and_an_unused_one_is_kept():
    layers = [f"blocks.0.{layer}.{name}" for layer in (0, 1) for name in ("weight", "bias")]
    expected = dict.fromkeys(["tokens.weight", *layers, "spare"], True) | {"head.bias": False}
    assert weights_of(ffcli.load(SAMPLE)) == expected


def test_scopes_are_the_modules_paths():
    scopes = {node.op.name: node.scope for node in ffcli.load(SAMPLE).nodes}
    assert (scopes["conv"], scopes["linear"], scopes["attention"]) == (("blocks", "0", "0"), ("head",), ())


def test_values_keep_their_type_and_follow_their_strides():
    values = archive.archive_values(SAMPLE)
    stored = np.frombuffer(max((data for name, data in members().items() if "/tensor_" in name), key=len), np.float32)
    assert (values["spare"].dtype.name, values["spare"].tolist()) == ("bfloat16", [1, 1, 1])
    np.testing.assert_array_equal(values["positions"], stored.reshape(4, 300).T)


def test_no_gradient_flows_out_of_a_no_grad_region():
    graph = ffcli.load(SAMPLE)
    assert [graph.producers[name].op.name for name, tensor in graph.tensors.items() if not tensor.create_grad] == [
        "identity"
    ]


def test_a_size_past_the_exported_range_is_refused():
    seq = str(ffcli.load(SAMPLE).tensors["ids"].shape[1])
    with pytest.raises(ffcli.Error, match=f"300 >= {seq}"):
        ffcli.load(SAMPLE, dims={seq: 301})


def test_ties_are_found_by_use_where_there_are_no_values():
    files = members()
    files |= {name: b"" for name in files if "/weight_" in name}
    graph = ffcli.load(zipped(files))
    assert (weights_of(graph), "tokens.weight" in graph.values) == (weights_of(ffcli.load(SAMPLE)), False)


def test_commands_read_it_from_a_file_or_a_pipe_and_never_import_torch(cli):
    assert cli("summary", "-", stdin=SAMPLE.read_bytes()).json["parameters"] == 113
    script = "import sys, ffcli; ffcli.load(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, SAMPLE], check=True)


def test_an_operator_with_no_rule_loses_only_its_own_outputs(cli):
    files = members()
    instruction(files, "conv1d")["target"] = "torch.ops.mine.filter.default"
    with pytest.warns(Notice, match=r"no rule for mine\.filter"):
        graph = ffcli.load(zipped(files))
    assert [name for name, tensor in graph.tensors.items() if tensor.declared] == ["conv1d"]
    assert graph.tensors["conv1d"].shape == ffcli.load(SAMPLE).tensors["conv1d"].shape
    summary = cli("summary", "-", stdin=ffcli.to_json(graph).encode()).json
    assert (summary["parameters"], summary["macs"], summary["uncounted"]) == (113, None, ["conv1d"])
    with pytest.raises(ffcli.Error, match=r'node "conv1d".*no rule for mine\.filter'):
        ffcli.load(zipped(files), strict=True)


def test_a_recorded_shape_is_only_a_check():
    files = members()
    files[PROGRAM]["graph_module"]["graph"]["tensor_values"]["linear"]["sizes"][-1] = {"as_int": 11}
    with pytest.warns(Notice, match=r'"linear" is recorded as \[.*11\], but its shape is \[.*10\]'):
        assert ffcli.load(zipped(files)).tensors["linear"].shape[-1] == 10


def test_an_equation_that_the_trace_assumed_is_a_constraint():
    files = members()
    size = "L['ids'].size()[1]"
    files[PROGRAM]["guards_code"] = [f"(63 + {size}) // 64 == 1", f"min(8, 8*{size}) == 8", f"{size} != 5"]
    graph = ffcli.load(zipped(files))
    seq = str(graph.tensors["ids"].shape[1])
    assert ffcli.load(zipped(files), dims={seq: 5}).tensors["ids"].shape[1] == 5
    with pytest.raises(ffcli.Error, match="breaks the constraint"):
        ffcli.load(zipped(files), dims={seq: 65})


def changed(path, *keys, to):
    files = members()
    holder, keys = files, (path, *keys)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = to
    return zipped(files)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed("archive_version", to=b"1"), 'version "1" of the archive format'),
        (lambda: changed(PROGRAM, "schema_version", "major", to=9), "version 9 of the export schema"),
        (lambda: changed(WEIGHTS, "config", "spare", "use_pickle", to=True), '"spare" is stored as a pickle'),
        (lambda: changed(PROGRAM, "graph_module", to=[]), "corrupt"),
        (lambda: changed("byteorder", to=b"big"), "big-endian"),
        (lambda: SAMPLE.read_bytes()[:2000], "cut short"),
        (lambda: zipped({"data.pkl": b"", "version": b"3"}), "a PyTorch checkpoint"),
        (lambda: zipped({"data.pkl": b"", "constants.pkl": b""}), "TorchScript"),
        (lambda: zipped({"serialized_exported_program.json": b""}), "export it again"),
        (lambda: zipped({"archive_format": b"pt2", "archive_version": b"0"}), "no exported program"),
        (lambda: zipped({"notes.txt": b""}), r"not a \.pt2 archive"),
        (lambda: zipped(members(), zipfile.ZIP_BZIP2), "compressed in a way"),
    ],
)
def test_an_archive_that_cannot_be_read_is_refused_by_its_cause(make, message):
    with pytest.raises(ffcli.Error, match=message):
        ffcli.load(make())


def test_a_zip_that_expands_past_the_limits_is_refused(monkeypatch):
    monkeypatch.setattr(archive, "MAX_JSON_BYTES", 1000)
    with pytest.raises(ffcli.Error, match="past the limit of 100 times its size"):
        ffcli.load(zipped(members() | {"extra/zeros": bytes(1 << 22)}, zipfile.ZIP_DEFLATED))
    with pytest.raises(ffcli.Error, match=r"model\.json.*past the limit of 1,000"):
        ffcli.load(SAMPLE)


def test_strides_cannot_reach_outside_a_tensors_bytes():
    graph = ffcli.load(changed(WEIGHTS, "config", "spare", "tensor_meta", "strides", to=[{"as_int": 1000}]))
    with pytest.raises(ffcli.Error, match="do not fit its shape and strides"):
        graph.values["spare"]


S = "Symbol('s0', positive=True, integer=True)"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Add(FloorDiv(Add({S}, Integer(-1)), Integer(2)), Integer(1))", "(s0 + 1)//2"),
        (f"Mul(Integer(4), Pow({S}, Integer(2)))", "4*s0*s0"),
        (f"TruncToInt(Mul(Float('1.5', precision=53), ToFloat({S})))", "3*s0//2"),
        (f"CeilToInt(IntTrueDiv({S}, Integer(3)))", "(s0 + 2)//3"),
        (f"Max(Integer(0), PythonMod({S}, Integer(8)))", "s0 % 8"),
        (f"TruncToInt(OpaqueUnaryFn_sqrt({S}))", None),
        ("Pow(Integer(9), Pow(Integer(9), Integer(9)))", None),
        ("__import__('os').getpid()", None),
        ("Add(" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_sizes_are_parsed_and_never_evaluated(text, expected):
    assert parse_formula(text) == (expected and to_dim(expected))
