"""Mutation testing of `verify --against`: how many changed models it tells from their originals.

A mutant has one attribute, constant, operator or edge changed. An oracle that shares no code with `verify`'s runs
decides whether that changes the outputs: onnxruntime, at three sizes and three scales of input. Built-ins are
mutated as graphs and exported for it. Real exports are mutated as ONNX files.

`python -m benchmarks.bench_verify COUNT SEED` tries COUNT mutants of each model, and lists where the two disagree.
With no arguments, it checks the rewrites and plans of every model.
"""

from __future__ import annotations

import json
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, helper, numpy_helper

import ffcli
from benchmarks.measure import Row, reference_data
from ffcli.builder.binding import bind
from ffcli.errors import CannotRun
from ffcli.formats.graph_file import read_graph
from ffcli.formats.source import Source
from ffcli.ir.arrays import Values
from ffcli.ir.dim import substitute
from ffcli.ir.graph import Graph

#: The oracle calls an output changed if an element moves by this much of the output's largest.
CHANGED = 1e-4
#: For each model in the short run, which leaves out the slow exports.
MUTANTS = 8

_TEXT = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
BUILT_INS: dict[str, dict[str, Any]] = {
    "llama": _TEXT | {"vocab_size": 50, "num_key_value_heads": 2, "sliding_window": 20},
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50},
    "bert": {
        "num_encoder_layers": 2,
        "hidden_size": 32,
        "dim_feedforward": 48,
        "num_heads": 4,
        "vocab_size": 50,
        "batch_size": 2,
        "sequence_length": 9,
    },
    "vit": _TEXT | {"image_size": 32, "patch_size": 8, "num_labels": 10},
    "resnet50": {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8, "num_labels": 10},
    "split_test": {},
}
#: Files of the reference data. Their large tensors are not there, and are drawn.
EXPORTS = ("llama_dynamo_op23", "qwen2_kv_dynamo", "lstm_dynamo", "loop_if_script")
SLOW_EXPORTS = ("t5_ts", "unet_classic_ts")

_KIN = [
    "add sub mul|Add Sub Mul Div|max min|Max Min|And Or|Sin Cos|sin cos|Sqrt Exp Abs Neg Reciprocal Identity",
    "relu gelu silu tanh sigmoid identity|Relu Gelu Sigmoid Tanh Erf Identity|softmax log_softmax|Softmax LogSoftmax",
    "Less LessOrEqual Greater GreaterOrEqual Equal|less less_equal greater greater_equal equal|tril triu",
    "reduce_mean reduce_sum reduce_max|ReduceMean ReduceSum ReduceMax|max_pool avg_pool|MaxPool AveragePool",
    "scalar_add scalar_sub scalar_mul scalar_div|layer_norm rms_norm",
]
KINDS = ("attribute", "constant", "operator", "edge")


def kin(name: str) -> list[str]:
    """The operators that could stand in one's place."""
    groups = [group.split() for line in _KIN for group in line.split("|")]
    return [other for group in groups if name in group for other in group if other != name]


def changed(value: Any, chance: random.Random) -> Any:
    """Another value of the same kind."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + chance.choice([-1, 1])
    if isinstance(value, float):
        return value * chance.choice([0.1, 1.02, 2, 10, -1]) if value else 0.1
    if isinstance(value, list) and value:
        value, first, second = list(value), chance.randrange(len(value)), chance.randrange(len(value))
        if value[first] != value[second] and chance.random() < 0.5:
            value[first], value[second] = value[second], value[first]
        else:
            value[first] = changed(value[first], chance)
        return value
    return {"tanh": "none", "none": "tanh", "relu": "gelu", "silu": "relu", "gelu": "silu"}.get(str(value), value)


def changed_array(array: np.ndarray, chance: random.Random) -> np.ndarray:
    """One element changed, or one row."""
    array = np.array(array)
    if array.ndim > 1 and array.dtype.kind == "f" and chance.random() < 0.5:
        array[chance.randrange(len(array))] *= -1
    else:
        place = chance.randrange(array.size)
        array.flat[place] = changed(array.flat[place].item(), chance)
    return array


def mutate_graph(graph: Graph, kind: str, chance: random.Random) -> Graph:
    document = json.loads(ffcli.to_json(graph))
    index = chance.choice([i for i, node in enumerate(graph.nodes) if node.operands])
    node, entry = graph.nodes[index], document["nodes"][index]
    if kind == "constant":
        name = chance.choice(list(graph.values))
        return replace(graph, values=graph.values | Values.of({name: changed_array(graph.values[name], chance)}))
    if kind == "attribute":
        name = chance.choice([name for name in entry["attrs"] if "dropout" not in name and name != "rate"])
        entry["attrs"][name] = changed(entry["attrs"][name], chance)
    elif kind == "operator":
        entry["op"] = chance.choice(kin(entry["op"]))
    else:
        place = chance.randrange(len(node.operands))
        like = graph.tensors[node.inputs[place]].type[:2]
        earlier = [t.name for other in graph.nodes[:index] for t in other.outputs if t.type[:2] == like]
        entry["inputs"][place] = chance.choice([name for name in earlier if name != node.inputs[place]][-4:])
    return replace(read_graph(document), values=graph.values)


def mutate_model(original: onnx.ModelProto, graph: Graph, kind: str, chance: random.Random) -> bytes:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    nodes = list(model.graph.node)
    inner = [node for outer in nodes for attribute in outer.attribute for node in attribute.g.node]
    node = chance.choice(nodes if kind == "edge" else nodes + inner)
    if kind == "constant":
        tensors = [a.t for node in nodes + inner for a in node.attribute if a.HasField("t")]
        tensor = chance.choice([*tensors, *model.graph.initializer])
        tensor.CopyFrom(numpy_helper.from_array(changed_array(numpy_helper.to_array(tensor), chance), tensor.name))
    elif kind == "attribute":
        plain = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT)
        attribute = chance.choice([attribute for attribute in node.attribute if attribute.type in plain])
        value = changed(helper.get_attribute_value(attribute), chance)
        attribute.CopyFrom(helper.make_attribute(attribute.name, value))
    elif kind == "operator":
        node.op_type = chance.choice(kin(node.op_type))
    else:
        place = chance.choice([place for place, name in enumerate(node.input) if name])
        like = graph.tensors[node.input[place]].type[:2]
        made = [name for other in nodes[: nodes.index(node)] for name in other.output if name in graph.tensors]
        alike = [name for name in made if graph.tensors[name].type[:2] == like and name != node.input[place]]
        node.input[place] = chance.choice(alike[-4:])
    return model.SerializeToString()


def filled(shape: tuple[int, ...], name: str, numbers: np.random.Generator) -> np.ndarray:
    """Weights like a trained model's: matrices that keep the variance, scales near 1, and small biases."""
    if len(shape) > 1:
        return np.float32(numbers.normal(size=shape) / np.sqrt(np.prod(shape) / max(shape)))
    return np.float32(
        numbers.normal(0, 0.2, shape) if "bias" in name or "mean" in name else numbers.uniform(0.5, 1.5, shape)
    )


def oracle_inputs(graph: Graph) -> list[dict[str, np.ndarray]]:
    numbers, found = np.random.default_rng(1), []
    for batch, length, scale in ((2, 7, 1.0), (1, 50, 4.0), (3, 2, 0.1)):
        dims = {name: batch if "batch" in name else 5 if "past" in name else length for name in graph.symbols}
        dims |= {name: 5 + length for name in dims if "total" in name}
        dims |= {name: 16 * batch for name in dims if name in ("height", "width")}
        feeds = {}
        for tensor in (node.outputs[0] for node in graph.nodes if node.op.name == "input"):
            shape = [substitute(size, dims) for size in tensor.shape]
            if "mask" in tensor.name:
                array = (numbers.random(shape) < 0.8) | (np.arange(shape[-1]) == 0)
            elif "int" in tensor.dtype:
                array = numbers.integers(0, 2 if "type" in tensor.name else 50, shape)
            else:
                array = numbers.normal(0, scale, shape)
            feeds[tensor.name] = np.asarray(array).astype(tensor.dtype)
        found.append(feeds)
    return found


def oracle(data: bytes, inputs: list[dict[str, np.ndarray]]) -> list[np.ndarray] | None:
    """The outputs on all the inputs, or None for a model that onnxruntime refuses."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(data, options)
        names = [value.name for value in session.get_inputs()]
        return [y for feeds in inputs for y in session.run(None, {name: feeds[name] for name in names})]
    except Exception:  # its exceptions share no other base
        return None


def is_changed(found: list[np.ndarray], expected: list[np.ndarray]) -> bool:
    for a, b in zip(found, expected, strict=True):
        slack = CHANGED * np.abs(b[np.isfinite(b)]).max(initial=0) if b.dtype.kind == "f" else 0
        if a.shape != b.shape or not np.allclose(a, b, 0, slack, equal_nan=True):
            return True
    return False


def read(data: bytes) -> Graph:
    return Source("model.onnx", content=data).load()


def subjects(exports: Sequence[str]) -> Iterator[tuple[str, Graph, onnx.ModelProto | None]]:
    """Each model with values for all its weights, and its ONNX form if it is a real export."""
    numbers = np.random.default_rng(0)
    for name, settings in BUILT_INS.items():
        graph = ffcli.load(name, settings=settings)
        weights = [node.outputs[0] for node in graph.nodes if node.op.name == "weight"]
        yield name, replace(graph, values=Values.of({t.name: filled(t.shape, t.name, numbers) for t in weights})), None
    for name in exports if (folder := reference_data()) else ():
        model = onnx.load(folder / "onnx" / "models" / f"{name}.onnx", load_external_data=False)
        for tensor in (tensor for tensor in model.graph.initializer if tensor.external_data):
            tensor.CopyFrom(numpy_helper.from_array(filled(tuple(tensor.dims), tensor.name, numbers), tensor.name))
        yield name, read(model.SerializeToString()), model


def exported(graph: Graph) -> bytes:
    return ffcli.to_onnx(graph).SerializeToString()


def verdict(mutant: Graph | bytes, original: Graph) -> str:
    try:
        graph = mutant if isinstance(mutant, Graph) else read(mutant)
        return "same" if ffcli.verify(graph, original, dropout=False).ok else "different"
    except CannotRun:
        return "cannot run"
    except ffcli.Error:  # the command exits 1 for this too, but it does not count as caught
        return "refused"


def spell(outcome: tuple[str, bool, str]) -> str:
    group, changes, said = outcome
    return f"{group}: the oracle says {'changed' if changes else 'unchanged'}, verify says {said}"


def campaign(count: int, seed: int, exports: Sequence[str]) -> Mapping[tuple[str, bool, str], int]:
    """How many mutants had each outcome, by the kind of model, whether the oracle saw a change, and the verdict."""
    outcomes: Counter[tuple[str, bool, str]] = Counter()
    for name, graph, model in subjects(exports):
        inputs = oracle_inputs(graph)
        expected = oracle(exported(graph) if model is None else model.SerializeToString(), inputs)
        assert expected is not None, name
        made = 0
        for attempt in range(100 * count):
            kind, chance = KINDS[made % 4] if attempt < 50 * count else "constant", random.Random(f"{seed} {attempt}")
            try:
                mutant = (
                    mutate_graph(graph, kind, chance) if model is None else mutate_model(model, graph, kind, chance)
                )
                found = oracle(exported(mutant) if isinstance(mutant, Graph) else mutant, inputs)
            except (IndexError, KeyError, ValueError, OverflowError, ffcli.Error):  # nothing there to change
                continue
            if found is None:
                continue
            outcome = (
                "built-ins" if model is None else "real exports",
                is_changed(found, expected),
                verdict(mutant, graph),
            )
            outcomes[outcome] += 1
            if outcome[2] != ("different" if outcome[1] else "same"):
                print(f"{name}, {kind}, attempt {attempt}: {spell(outcome)}", file=sys.stderr, flush=True)
            if (made := made + 1) == count:
                break
    return outcomes


def rewrites(exports: Sequence[str]) -> Iterator[bool]:
    """Whether each rewrite of each model, and a plan for each built-in, is called the same."""
    for _, graph, model in subjects(exports):
        decomposed = ffcli.decompose_ops(graph)
        made = [ffcli.simplify(graph), decomposed, ffcli.substitute(decomposed, ["recognize"])]
        yield from (ffcli.verify(rewritten, graph).ok for rewritten in made)
        if model is None:
            bound = bind(graph, {name: 4 if name == "batch" else 32 for name in graph.symbols})
            yield ffcli.verify(ffcli.parallelize(bound, "a100:2"), bound).ok


def rows(folder: Path) -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        outcomes, same = campaign(MUTANTS, 0, EXPORTS), list(rewrites(EXPORTS))
    for group in dict.fromkeys(group for group, _, _ in outcomes):
        changing = sum(count for (kind, changes, _), count in outcomes.items() if kind == group and changes)
        caught = outcomes[group, True, "different"]
        yield Row(f"`verify` on mutants of {group}: caught / changing the outputs", caught, changing, "", at_least=0.99)
    yield Row("`verify` on rewrites and plans: called the same / all", sum(same), len(same), "", at_least=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) == 1:
        print(f"called the same: {Counter(rewrites(EXPORTS + SLOW_EXPORTS))}")
    else:
        for outcome, total in sorted(campaign(int(sys.argv[1]), int(sys.argv[2]), EXPORTS + SLOW_EXPORTS).items()):
            print(f"{spell(outcome)}: {total}")
