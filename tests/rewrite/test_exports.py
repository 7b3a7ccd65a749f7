"""Rewrites on real exports."""

import pytest

from ffcli.formats.source import Source
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from ffcli.rewrite.simplify import simplify
from ffcli.rewrite.substitute import substitute
from tests.rewrite.graphs import check_same, ops


def load(folder, name):
    return Source(folder / "onnx" / f"{name}.onnx").load()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("gpt2_dynamo", {"attention": 4, "gelu": 4, "linear": 17}),
        ("llama_dynamo_noopt", {"attention": 3, "rms_norm": 7, "silu": 3}),
        ("minilm_xenova", {"attention": 6, "layer_norm": 13, "gelu": 6, "linear": 36}),
        ("t5_ts", {"attention": 6, "rms_norm": 12}),
    ],
)
def test_recognition_finds_every_layer_and_decomposition_loses_no_shape(reference_data, name, counts):
    found = substitute(load(reference_data, f"models/{name}"), ["recognize"])
    assert {op: ops(found).count(op) for op in counts} == counts
    again = decompose_ops(found)
    assert not set(ops(again)) & set(DECOMPOSITIONS)
    assert all(tensor.type.shape is not None for tensor in again.tensors.values())


def test_a_size_that_depends_on_data_keeps_the_node_that_finds_it(reference_data):
    model = load(reference_data, "small/size_depends_on_data")
    check_same(model, simplify(model))
