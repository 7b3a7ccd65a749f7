"""Sizes that a degree does not divide."""

import pytest

import ffcli
from tests.search.cases import LLAMA, TEXT, plan


def weights(graph):
    return {node.name: node.outputs[0].shape for node in graph.nodes if node.op.name == "weight"}


@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_is_padded_and_sliced_and_the_logits_are_the_models(tied):
    model = ffcli.load("llama", settings=LLAMA | {"vocab_size": 47, "tie_word_embeddings": tied}, dims=TEXT)
    found = plan(model, "a100:2", tensor=2)
    head = next(node for node in found.nodes if node.name == "lm_head")
    assert (head.outputs[0].shape[-1], head.outputs[0].type.parallel.shard[-1]) == (48, 2)
    assert found.tensors[found.outputs[0]].shape[-1] == 47
    assert weights(found) == weights(model)
    assert ffcli.verify(found, model).ok


def test_key_heads_are_copied_when_the_tensor_degree_passes_their_count():
    model = ffcli.load("llama", settings=LLAMA, dims=TEXT)
    found = plan(model, "a100:4", tensor=4)
    for node in found.nodes:
        if node.op.name == "attention":
            assert [found.tensors[name].type.parallel.shard[1] for name in node.inputs[:3]] == [4, 4, 4]
    assert ffcli.verify(found, model).ok


def test_planning_a_plan_again_takes_its_padding_and_its_copies_off():
    model = ffcli.load("llama", settings=LLAMA | {"vocab_size": 47}, dims=TEXT)
    again = plan(plan(model, "a100:4", tensor=4), "a100:1")
    assert [node.name for node in again.nodes] == [node.name for node in plan(model, "a100:1").nodes]
