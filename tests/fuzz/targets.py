"""What is fuzzed: for each kind of file, its seeds, its mutator and a check that raises only `Error` if all is well."""

import ast
import json
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import ffcli
from ffcli.builder.binding import bind
from ffcli.formats.graph_file import read_graph
from ffcli.formats.json_text import parse_json
from ffcli.formats.machine_file import load_machine
from ffcli.formats.rules_file import load_rules
from ffcli.formats.source import Source
from ffcli.formats.sp_result import write_sp_result
from ffcli.formats.structure import load_structure
from ffcli.formats.summary_file import summary
from ffcli.formats.weights import read_weights, with_weights
from ffcli.ir.constraints import simplest
from ffcli.ir.dim_syntax import to_constraint, to_dim
from ffcli.ir.sizes import Sizes
from ffcli.ir.solutions import restated
from ffcli.rewrite.rule import lines_of
from ffcli.rewrite.substitute import apply_rules
from tests.formats.pytorch import archives
from tests.fuzz import seeds
from tests.fuzz.mutation import JsonMutator, mutate_bytes, mutate_formula
from tests.search import cases


class Target(NamedTuple):
    seeds: Callable
    check: Callable
    #: Makes the mutator from the seeds.
    mutator: Callable = JsonMutator


@contextmanager
def _own_output():
    """What ffcli has written, it may not refuse."""
    try:
        yield
    except ffcli.Error as error:
        raise AssertionError(f"does not read back: {error}") from error


def _reads_back(graph):
    text = ffcli.to_json(graph)
    with _own_output():
        again = read_graph(parse_json(text.encode(errors="backslashreplace")))
    assert ffcli.to_json(again) == text, "reads back as another graph"


def check_dimension(path):
    text = path.read_bytes().decode(errors="surrogatepass")
    read = to_constraint if "=" in text else to_dim
    value = read(text)
    with _own_output():
        again = read(str(value))
    if read is to_constraint:
        Sizes().require(again, "it cannot hold")
    else:
        assert again == value, "reads back as another size"


def check_constraint(path):
    """Python itself says which sizes meet a constraint. `--dim`, and its simpler forms, must say the same."""
    text = path.read_bytes().decode(errors="surrogatepass")
    source = {"name": "x", "op": "input", "attrs": {"shape": ["n", "m", "k"]}}
    graph = read_graph({"nodes": [source], "constraints": [text]})
    _reads_back(graph)
    condition = to_constraint(text)
    if not condition.symbols <= {"n", "m", "k"}:
        return
    tree = ast.parse(text.strip(), mode="eval").body
    options = tree.values if isinstance(tree, ast.BoolOp) else [tree]
    forms = [[simplest(condition)], *([restated([condition])] if len(condition.symbols) == 1 else [])]
    for sizes in ({"n": n, "m": m, "k": k} for n, m, k in [(1, 1, 1), (2, 5, 3), (4, 4, 1), (7, 1, 2), (12, 3, 9)]):
        with suppress(ZeroDivisionError, NameError, TypeError):  # Python evaluates what ffcli has cancelled
            expected = any([_evaluated(option, sizes) for option in options])  # noqa: C419  (any may divide by 0)
            assert _binds(graph, sizes) == expected, f"--dim differs at {sizes}"
            for form in forms:
                assert all(part.substitute(sizes).holds for part in form) == expected, f"{form} differs at {sizes}"


def _evaluated(comparison, sizes):
    for part in ast.walk(comparison):
        if isinstance(part, ast.Constant):
            part.value = int(part.value)  # `1e20` is an integer to ffcli, and Python's floats would round sums with it
    code = compile(ast.Expression(comparison), "constraint", "eval")
    return eval(code, {"__builtins__": {"min": min, "max": max}}, dict(sizes))


def _binds(graph, sizes):
    try:
        bind(graph, sizes)
    except ffcli.Error:
        return False
    return True


def check_model(path):
    _reads_back(ffcli.load(path))


def check_config(path):
    """As without transformers, which would spend seconds on each mutant that no built-in covers."""
    with mock.patch("ffcli.formats.hugging_face.reader.find_spec", lambda name: None):
        graph = ffcli.load(path)
    _reads_back(graph)
    summary(graph)


def check_plan(path):
    _reads_back(ffcli.cost(ffcli.load(path)))


def check_v1(path):
    graph = ffcli.load(path)
    _reads_back(graph)
    path.write_text(ffcli.to_v1(graph), "utf-8", "backslashreplace")
    with _own_output():
        ffcli.load(path)


def check_onnx(path):
    from ffcli.formats.onnx.writer import with_shapes

    graph = ffcli.load(path)
    _reads_back(graph)
    path.write_bytes(with_shapes(path.read_bytes(), graph))
    with _own_output():
        ffcli.load(path)


def check_wire(path):
    """A small file is searched for weights to skip, as only large ones usually are, and then they are read."""
    from ffcli.formats.onnx import wire

    with mock.patch.multiple(wire, _SMALL_FILE=0, _SMALL_MESSAGE=256):
        graph = ffcli.load(path)
        found = {name: array.shape for name, array in graph.values.items()}
    _reads_back(graph)
    with _own_output():
        assert found == {name: array.shape for name, array in read_weights(path).items()}, "skipping changes the model"


def check_safetensors(path):
    graph = with_weights(seeds.safetensors_subject(), path)
    dict(graph.values)
    ffcli.to_onnx(graph)


def archive_seeds(thorough):
    """The JSON files of an archive, as one document."""
    files = archives.members()
    return [json.dumps({name: files[name] for name in _ARCHIVE_DOCUMENTS}).encode()]


def check_archive(path):
    documents = parse_json(path.read_bytes())
    files = {name: data for name, data in archives.members().items() if name not in _ARCHIVE_DOCUMENTS}
    for name in _ARCHIVE_DOCUMENTS:
        if isinstance(documents, dict) and name in documents:
            files[name] = documents[name]
    path.write_bytes(archives.zipped(files))
    check_zip(path)


def check_zip(path):
    graph = ffcli.load(path)
    _reads_back(graph)
    dict(graph.values)


def check_rules(path):
    rules = load_rules(path)
    _reads_back(apply_rules(seeds.subject(rules[0].name.removeprefix("own ")), rules).graph)


@cache
def _plan():
    return cases.plan(cases.perceptron(1), "a100:8", data=4, tensor=2)


def check_machine(path):
    pricing = load_machine(path).devices == 8
    _reads_back(ffcli.cost(_plan(), path) if pricing else ffcli.parallelize(cases.perceptron(1), path, budget=0))


def check_dag(path):
    result = ffcli.sp_decompose(load_structure(Source(path)))
    json.loads(write_sp_result(result), parse_constant=_not_json)


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")


def _formula_mutator(_):
    return lambda data, random: mutate_formula(data.decode(errors="replace"), random).encode(errors="surrogatepass")


def _rules_mutator(files):
    entries = [json.loads(file)["rules"][0] for file in files]
    lines = [
        line for entry in entries for key in ("match", "where", "replace") for line in lines_of(entry.get(key, ()))
    ]
    parts = (ast.unparse(part) for line in lines for part in ast.walk(ast.parse(line)) if isinstance(part, ast.expr))
    return JsonMutator(files, text=partial(mutate_formula, fragments=list(dict.fromkeys(parts))), eager=_LINES)


def _onnx_mutator(_):
    from tests.fuzz.onnx_mutation import mutate_onnx

    return mutate_onnx


def _wire_mutator(files):
    mutate_fields = _onnx_mutator(files)
    return lambda data, random: random.choice([mutate_bytes, mutate_fields])(data, random)


def _safetensors_mutator(files):
    """The file is the length of a header, the header in JSON, and the data."""

    def parts(data):
        end = 8 + int.from_bytes(data[:8], "little")
        return data[8:end], data[end:]

    mutate_header = JsonMutator([parts(file)[0] for file in files], text=_another_type)

    def mutate(data, random):
        if random.random() < 0.2:
            return mutate_bytes(data, random)
        header, rest = parts(data if random.random() < 0.5 else random.choice(files))
        with suppress(ValueError):
            header = mutate_header(header, random)
        return len(header).to_bytes(8, "little") + header + rest

    return mutate


def _another_type(text, random):
    return random.choice(["BOOL", "U8", "F4", "F6_E2M3", "F8_E4M3", "F8_E8M0", "I16", "BF16", "I32", "F64", "C64", ""])


_ARCHIVE_DOCUMENTS = (archives.PROGRAM, archives.WEIGHTS, archives.CONSTANTS)
_LINES = ("match", "where", "replace", "match[]", "where[]", "replace[]")

TARGETS = {
    "dimension": Target(seeds.dimensions, check_dimension, _formula_mutator),
    "constraint": Target(seeds.constraints, check_constraint, _formula_mutator),
    "graph": Target(seeds.graphs, check_model),
    "plan": Target(seeds.plans, check_plan),
    "v1": Target(seeds.v1_files, check_v1),
    "rules": Target(seeds.rules, check_rules, _rules_mutator),
    "machine": Target(seeds.machines, check_machine),
    "onnx": Target(seeds.models, check_onnx, _onnx_mutator),
    "wire": Target(seeds.models_with_weights, check_wire, _wire_mutator),
    "safetensors": Target(seeds.safetensors_files, check_safetensors, _safetensors_mutator),
    "pt2": Target(archive_seeds, check_archive),
    "zip": Target(lambda thorough: [archives.SAMPLE.read_bytes()], check_zip, lambda _: mutate_bytes),
    "config": Target(seeds.configs, check_config),
    "dag": Target(seeds.dags, check_dag),
}
