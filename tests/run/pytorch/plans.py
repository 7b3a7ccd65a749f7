"""Small models and plans for them, shared by the tests of the PyTorch backend."""

from functools import cache

import ffcli
from ffcli.formats.machine_file import load_machine
from ffcli.plan.choices import Pins
from ffcli.plan.planner import parallelize

TEXT = {"batch": 8, "seq": 4}
LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
RESNET = {"image_size": [32, 32], "embedding_size": 4, "hidden_sizes": [16, 16], "depths": [1, 1], "num_labels": 10}
MODELS = {
    "llama": (LLAMA | {"num_hidden_layers": 2, "vocab_size": 24}, TEXT),
    "gpt2": ({"n_embd": 16, "n_layer": 2, "n_head": 4, "vocab_size": 24, "n_positions": 8}, TEXT),
    "resnet50": (RESNET, {"batch": 8}),
    "dlrm": ({"batch_size": 8, "embedding_dim": 8, "embedding_size": [40] * 4}, {}),
}


@cache
def model(name):
    settings, dims = MODELS[name]
    return ffcli.load(name, settings=settings, dims=dims)


def plan(graph, devices=4, **pins):
    """A plan for a graph or one of `MODELS`. Choices that are not pinned are the plainest, not the search's."""
    plain = {"interleave": 1, "recompute": "none", "mixed": False, "branches": False, "sequence_parallel": False}
    plain |= {"shard_weights": False, "shard_optimizer": pins.get("shard_weights", False)}
    graph = model(graph) if isinstance(graph, str) else graph
    return parallelize(graph, load_machine(f"a100:{devices}"), Pins.parse(plain | pins), budget=0).plan


def on_mesh(mesh, *nodes):
    """A graph file with a mesh and no plan. Each node is `(name, op, inputs, attrs)`."""
    return {
        "mesh": [{"name": name, "size": size} for name, size in mesh.items()],
        "nodes": [{"name": name, "op": op, "inputs": inputs, "attrs": attrs} for name, op, inputs, attrs in nodes],
    }
