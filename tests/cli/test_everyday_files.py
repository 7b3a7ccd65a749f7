"""Every kind of JSON file, as people and their editors really save it: the clean result, or the cause by name."""

import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ffcli

NAME = "modèle 模型"
GRAPH = {
    "name": NAME,
    "nodes": [
        {"name": "x", "op": "input", "attrs": {"shape": [8, 256], "dtype": "float32"}},
        {"name": "entrée", "op": "linear", "inputs": ["x"], "attrs": {"out_features": 128, "activation": "tanh"}},
        {"name": "a", "op": "relu", "inputs": ["entrée"]},
        {"name": "b", "op": "relu", "inputs": ["a"]},
    ],
}
DOCUMENTS = {
    "graph": GRAPH,
    "config": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"}
    | {"hidden_act": "silu", "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2},
    "dag": {"nodes": [{"id": "é", "cost": 256}, {"id": "b"}], "edges": [{"source": "é", "target": "b"}]},
    "rules": {"format": "ffcli-rules", "version": 1}
    | {"rules": [{"name": NAME, "match": "relu(relu(x))", "replace": "cast(relu(x), dtype='float32')"}]},
    "machine": {"name": NAME, "version": 1, "devices": 2, "devices_per_node": 2, "memory_bytes": 2**34}
    | {"flops": 10**14, "memory_bandwidth": 10**12}
    | {key: {"bandwidth": 10**10, "latency": 1e-5} for key in ("intra_node", "inter_node")},
}
#: The command that reads each kind, before the file's name.
COMMANDS = {
    "graph": ["export-json"],
    "v1": ["export-json"],
    "config": ["export-json"],
    "dag": ["sp-decompose"],
    "plan": ["cost"],
    "rules": ["substitute", "{graph}", "--rules"],
    "machine": ["cost", "{plan}", "--machine"],
}
#: The keys whose values are words of ffcli's, and not the user's names.
WORDS = {"op", "dtype", "activation", "format", "type", "data_type", "create_grad", "srcSlot", "dstSlot", "slot_name"}
WORDS |= {"model_type", "torch_dtype", "hidden_act", "recompute", "mode", "optimizer"}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    files = {kind: folder / f"{kind}.json" for kind in COMMANDS}
    files["graph"].write_text(json.dumps(GRAPH))
    graph = ffcli.load(files["graph"])
    plan = ffcli.parallelize(graph, "a100:2", pins={"data": 2}, budget=0)
    written = {"v1": json.loads(ffcli.to_v1(graph)), "plan": json.loads(ffcli.to_json(plan))}
    for kind, document in (DOCUMENTS | written).items():
        files[kind].write_bytes(text_of(document).encode())
    return files


@pytest.fixture(params=COMMANDS)
def sample(request, clean, cli, tmp_path):
    return Sample(request.param, clean, cli, tmp_path)


class Sample:
    def __init__(self, kind, clean, cli, folder):
        self.command = [word.format(**clean) for word in COMMANDS[kind]]
        self.text, self.path = clean[kind].read_bytes().decode(), folder / "file.json"
        self._clean, self._cli = clean[kind], cli

    def result(self, data):
        self.path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return self._cli(*self.command, self.path)

    def reads_the_same(self, *variants):
        expected = self._cli(*self.command, self._clean)
        assert expected.code == 0, expected.err
        for variant in variants:
            assert self.result(variant) == expected

    def reads_from_a_pipe(self):
        assert self._cli(*self.command, "-", stdin=self.text) == self._cli(*self.command, self._clean)

    def refuses(self, data, message):
        result = self._cli(*self.command, self.path) if data is None else self.result(data)
        assert (result.code, result.out) == (1, "")
        assert result.err.startswith(f"error: {self.path}: ")
        assert re.search(message, result.err, re.DOTALL), result.err

    def respelt(self, change):
        def walk(value, key):
            if isinstance(value, dict):
                return {name: walk(item, name) for name, item in value.items()}
            return [walk(item, key) for item in value] if isinstance(value, list) else change(value, key)

        return text_of(walk(json.loads(self.text), ""))


def text_of(document):
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def test_encodings_and_line_ends_change_nothing(sample):
    windows, marked = sample.text.replace("\n", "\r\n"), "\ufeff" + sample.text
    sample.reads_the_same(windows, marked, ("\ufeff" + windows).encode("utf-16-le"), marked.encode("utf-16-be"))


def test_letter_case_and_stray_spaces_in_words_change_nothing(sample):
    sample.reads_the_same(sample.respelt(lambda v, key: f" {v.swapcase()} " if key in WORDS and type(v) is str else v))


@pytest.mark.parametrize("spell", [str, float])
def test_an_integer_may_be_text_or_have_a_point(sample, spell):
    sample.reads_the_same(sample.respelt(lambda value, key: spell(value) if type(value) is int else value))


def test_operators_in_rules_may_have_any_letter_case(clean, cli, tmp_path):
    sample = Sample("rules", clean, cli, tmp_path)
    sample.reads_the_same(sample.text.replace("relu(", " ReLU (").replace("float32", "Float32 "))


def test_a_path_may_have_spaces_and_accents(sample):
    sample.path = sample.path.with_name("Mes modèles (copie)") / "été 2 [模型].JSON"
    sample.path.parent.mkdir()
    sample.reads_the_same(sample.text)


def test_a_file_may_come_from_standard_input(sample):
    sample.reads_from_a_pipe()


@pytest.mark.parametrize("words", [["substitute", "--rules"], ["cost", "--machine"], ["verify", "--against"]])
def test_two_files_may_not(cli, words):
    assert "only one file can be standard input" in cli(*words, "-", "-").err


def test_a_symbol_is_bound_as_it_was_typed(cli):
    graph = {"nodes": [{"name": "x", "op": "input", "attrs": {"shape": ["\N{MICRO SIGN}"]}}]}
    result = cli("infer-shapes", "-", "--dim=\N{MICRO SIGN}=3", stdin=graph)
    assert result.json["nodes"][0]["outputs"][0]["shape"] == [3]


def test_graphml_that_a_shell_wrote_as_utf16_may_still_declare_utf8(cli):
    text = '<?xml version="1.0" encoding="utf-8"?><graphml><graph><node id="é"/></graph></graphml>'
    assert cli("sp-decompose", "-", stdin=text.encode("utf-16")).json == cli("sp-decompose", "-", stdin=text).json


@pytest.mark.parametrize("text", ["ir_version: 10\ngraph {\n}\n", "<\n   ir_version: 10,\n>\nmain () => () {}"])
def test_onnx_as_text_is_named(cli, text):
    assert "this is ONNX as text" in cli("infer-shapes", "-", stdin=text).err


@pytest.mark.slow
@pytest.mark.parametrize("locale", ["C", "de_DE.ISO-8859-1"])
def test_the_locale_changes_nothing(clean, cli, tmp_path, locale):
    rules = Path(tmp_path, "règles 模型.json")
    rules.write_bytes(clean["rules"].read_bytes())
    command = ["substitute", clean["graph"], "--rules", rules]
    environment = os.environ | {"LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([sys.executable, "-m", "ffcli", *command], env=environment, capture_output=True, check=True)
    assert NAME.encode() in done.stdout
    assert done.stdout == cli(*command).data


@pytest.mark.parametrize("comment", ["// from: my notes", "/* note */", "# note"])
def test_a_comment_is_named_with_its_line(sample, comment):
    sample.refuses(sample.text.replace("\n", f"\n  {comment}\n", 1), "line 2, column 3: .*JSON has no comments")
    sample.refuses(f"{comment}\n{sample.text}", "line 1, column 1: .*JSON has no comments")


def test_a_trailing_comma_is_named_with_its_line(sample):
    lines = sample.text.count("\n")
    sample.refuses(sample.text.removesuffix("\n}\n") + ",\n}", f"line {lines - 1}, .*remove the trailing comma")


def test_a_repeated_key_is_named_with_its_line(sample):
    repeats = '{\n"note": "\\"twice\\": {", "inner": {"twice": 0},\n"twice": 1,\n"twice": 2,'
    sample.refuses(repeats + sample.text[1:], 'line 4: the key "twice" is repeated')


def test_a_markdown_fence_is_named(sample):
    sample.refuses(f"```json\n{sample.text}```\n", "line 1, .*remove the Markdown fence")


def test_a_file_that_is_cut_short_says_so(sample):
    sample.refuses(sample.text[: len(sample.text) // 2], r"line \d+, .*cut short")


def test_a_legacy_code_page_is_named_with_its_line(sample):
    sample.refuses(b'{\n"name": "mod\xe8le"}', "line 2: .*save the file as UTF-8")


@pytest.mark.parametrize("data", [b"", b" \r\n", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_is_named(sample, data):
    sample.refuses(data, "the file is empty")


def test_a_folder_is_named(sample):
    sample.path.mkdir()
    sample.refuses(None, "is a (folder|directory)")


@pytest.mark.parametrize(
    "text", ["name: mlp\nnodes:\n  - name: x\n", "---\nrules: []\n", "# mine\r\n\r\ndevices: 8\r\n"]
)
def test_yaml_is_named(sample, text):
    sample.refuses(text, "looks like YAML.*convert it to JSON")


def test_a_checkpoint_is_named_with_how_to_export_it(sample):
    with zipfile.ZipFile(sample.path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}, 2))
    advice = "PyTorch checkpoint.*torch.export.save"
    is_a_model = sample.command[-1] not in ("--rules", "--machine")
    sample.refuses(None, advice if is_a_model else "expected JSON.*a zip archive")
    sample.refuses(pickle.dumps({}, 2), advice)
