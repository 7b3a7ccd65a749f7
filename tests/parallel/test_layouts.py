"""Whole parallel models, and what is said of unsound ones."""

import json
import runpy
from pathlib import Path

import pytest

from ffcli import Error, GraphBuilder, to_json
from ffcli.builder.binding import bind
from ffcli.formats.graph_file import read_graph
from ffcli.run.verify import verify
from tests.parallel.test_soundness import stripped

ROOT = Path(__file__).parents[2]


def llama_block(data=1, tensor=1, *, sequence_parallel=False, shard_weights=False):
    b = GraphBuilder(mesh={"data": data, "tensor": tensor})
    on_data, on_tensor = {"degree": data, "mesh_axes": ["data"]}, {"degree": tensor, "mesh_axes": ["tensor"]}

    def weight(name, shape, axis=None):
        w = b.weight(shape, name=f"{name}.weight")
        w = b.replicate(w, **on_tensor) if axis is None else b.repartition(w, axis, **on_tensor)
        if shard_weights:
            w = b.combine(b.repartition(w, 0, **on_data), 0, **on_data)
        return b.replicate(w, **on_data)

    def linear(x, name, features, axis):
        return b.linear(x, weight(name, [features, x.shape[-1]], axis), features, use_bias=False, name=name)

    def summed(x):
        x = b.reduction(x, **on_tensor)
        return b.repartition(x, 1, **on_tensor) if sequence_parallel else b.replicate(x, **on_tensor)

    def normed(x, name):
        x = b.rms_norm(x, weight(name, [32]), name=name)
        return b.replicate(b.combine(x, 1, **on_tensor), **on_tensor) if sequence_parallel else x

    def heads(x, name, count):
        return b.transpose(b.reshape(linear(x, name, 4 * count, 0), ["batch", "seq", count, 4]), [0, 2, 1, 3])

    tokens = b.replicate(b.repartition(b.input(["batch", "seq"], "int64", name="tokens"), 0, **on_data), **on_tensor)
    x = summed(b.embedding(tokens, weight("embed", [48, 32], 0), 48, 32, name="embed"))
    h = normed(x, "attention_norm")
    q, k = b.rotary_embedding(heads(h, "q", 8)), b.rotary_embedding(heads(h, "k", 4))
    y = b.transpose(b.attention(q, k, heads(h, "v", 4), causal=True, name="attend"), [0, 2, 1, 3])
    x = b.add(x, summed(linear(b.reshape(y, ["batch", "seq", 32]), "o", 32, 1)))
    h = normed(x, "mlp_norm")
    gated = b.mul(b.silu(linear(h, "gate", 64, 0)), linear(h, "up", 64, 0))
    return b.build(b.add(x, summed(linear(gated, "down", 32, 1)), name="y"))


@pytest.mark.parametrize(
    ("graph", "shard"),
    [(llama_block(2, 4), (2, 1, 1)), (llama_block(2, 2, sequence_parallel=True, shard_weights=True), (2, 2, 1))],
)
def test_a_llama_block_on_a_mesh_gives_the_numbers_of_one_device(graph, shard):
    verdict = verify(graph, llama_block())
    verdict.check()
    assert len(verdict.pieces) > 40
    assert graph.tensors["embed"].type.parallel.layout.sum == ("tensor",)
    assert graph.tensors["attend"].type.parallel.layout.shard == (("data",), ("tensor",), (), ())
    assert graph.tensors["y"].type.parallel.shard == shard
    assert read_graph(stripped(graph)) == graph


def test_slicing_a_symbol_is_a_constraint_that_binding_may_not_break():
    graph = llama_block(2, 4, sequence_parallel=True)
    assert list(map(str, graph.constraints)) == ["batch % 2 == 0", "seq % 4 == 0"]
    with pytest.raises(Error, match="seq=6 breaks"):
        bind(graph, {"seq": 6})


def transposed_sum(mesh):
    b = GraphBuilder(mesh=mesh)
    rows, columns = ({"mesh_axes": [axis]} for axis in mesh) if mesh else ({}, {})
    x = b.repartition(b.repartition(b.input([4, 4]), 0, 2, **rows), 1, 2, **columns)
    return b.build(b.add(x, b.transpose(x), name="y"))


def test_x_plus_its_transpose_has_sound_degrees_but_no_placement():
    assert verify(transposed_sum(None)).ok
    with pytest.raises(Error, match=r'(?s)node "y" \(add\).*do not meet on the same devices.*insert combine'):
        transposed_sum({"a": 2, "b": 2})


REFUSALS = [
    (
        lambda b, x: b.relu(b.partial(x, 2)),
        "relu is not linear, and its input is 2 partial sums",
        "reduction(degree=2)",
    ),
    (lambda b, x: b.softmax(b.repartition(x, 1, 2)), "needs all of axis 1", "combine(axis=1, degree=2)"),
    (
        lambda b, x: b.linear(b.repartition(x, 1, 2), 4, activation="relu"),
        "would apply relu",
        "take the activation out",
    ),
    (lambda b, x: b.add(b.partial(x, 2), b.replicate(x, 2)), "must be 2 partial sums", "then partial(degree=2)"),
    (lambda b, x: b.add(b.repartition(x, 0, 2), x), "right operand is one piece", "repartition(axis=0, degree=2)"),
    (lambda b, x: b.flatten(b.repartition(x, 1, 2), 0), "axis 1", "combine(axis=1, degree=2)"),
    (lambda b, x: b.discard(b.partial(x, 2), 2), "its input is 2 partial sums", "reduction undoes"),
    (lambda b, x: b.add(b.repartition(x, 0, 2), b.repartition(x, 0, 4)), "must be 4 slices", "repartition(axis=0"),
    (
        lambda b, x: b.add(b.repartition(x, 0, 2), b.repartition(x, 1, 2)),
        "its right",
        "combine(axis=1, degree=2), then",
    ),
    (lambda b, x: b.mul(b.partial(x, 2), b.partial(x, 2)), "both", "reduction(degree=2)"),
]


@pytest.mark.parametrize(("make", "cause", "hint"), REFUSALS)
def test_a_refusal_says_why_and_what_to_insert(make, cause, hint):
    b = GraphBuilder()
    with pytest.raises(Error) as refusal:
        make(b, b.input([4, 8]))
    assert cause in refusal.value.cause
    assert hint in refusal.value.hint


@pytest.mark.parametrize(("layer", "attrs"), [("max_pool", {}), ("conv", {"out_channels": 3, "stride": 2})])
def test_windows_that_tile_an_axis_can_be_split_and_those_that_overlap_cannot(layer, attrs):
    b = GraphBuilder()
    x = b.repartition(b.input([1, 2, 8, 8]), 2, 2)
    (y,) = b.apply(layer, x, kernel=2, **attrs)
    assert y.type.parallel.shard == (1, 1, 2, 1)
    assert verify(b.build(y)).ok
    with pytest.raises(Error, match="needs all of axis 2"):
        b.apply(layer, x, kernel=3, **attrs | {"stride": 2})


def test_the_data_parallel_example_copies_its_weights(cli):
    path = ROOT / "examples/data_parallel_mlp.json"
    graph = read_graph(json.loads(path.read_text()))
    assert graph.tensors[graph.producers["fc1"].inputs[1]].type.parallel.layout.copy == ("data",)
    assert cli("verify", path).json["dims"] == {"batch": 4}


def test_the_megatron_example_slices_columns_and_then_rows(cli):
    graph = runpy.run_path(ROOT / "examples/megatron_block.py")["build"]()
    weights = [graph.tensors[graph.producers[name].inputs[1]] for name in ("mlp.up", "mlp.down")]
    assert [weight.type.parallel.shard for weight in weights] == [(4, 1), (1, 4)]
    assert cli("verify", "-", stdin=to_json(graph)).json["ok"]


def test_the_manuals_picture_is_what_its_script_draws():
    script = ROOT / "docs/images/parallel.py"
    assert runpy.run_path(script)["picture"]() == script.with_suffix(".svg").read_text()
