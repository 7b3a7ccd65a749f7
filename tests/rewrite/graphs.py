"""Small graphs for the tests of rewrites, and what must hold of any rewritten graph."""

import json

from ffcli.builder.layers import GraphBuilder
from ffcli.formats.graph_file import read_graph, to_json
from ffcli.run.verify import verify


def graph(body, mesh=None, **inputs):
    """The graph of `body(builder, *inputs)`. An input is a shape, or a shape and a type."""
    b = GraphBuilder(mesh=mesh)
    kinds = {name: spec if isinstance(spec, tuple) else (spec, "float32") for name, spec in inputs.items()}
    result = body(b, *(b.input(shape=shape, dtype=dtype, name=name) for name, (shape, dtype) in kinds.items()))
    return b.build(*(result if isinstance(result, tuple | list) else [result]))


def ops(model):
    """The operators, but for inputs and weights."""
    return [node.op.name for node in model.nodes if node.op.name not in ("input", "weight")]


def check_same(before, after):
    """The same numbers, the same types under the same names, and a file that inference agrees with."""
    assert after.outputs == before.outputs
    assert set(before.constraints) <= set(after.constraints)
    for name, tensor in after.tensors.items():
        if name in before.tensors:
            assert tensor.type[:3] == before.tensors[name].type[:3], name
    text = to_json(after)
    assert to_json(read_graph(json.loads(text))) == text
    verdict = verify(after, before)
    verdict.check()
    assert not verdict.unmatched or {n.op.name for n in map(before.producers.get, verdict.unmatched)} == {"input"}
