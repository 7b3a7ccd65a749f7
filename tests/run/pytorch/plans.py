"""Small models and plans for them, shared by the tests of the PyTorch backend."""

from functools import cache

import ffcli

TEXT = {"batch": 8, "seq": 4}
LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
RESNET = {"image_size": [32, 32], "embedding_size": 4, "hidden_sizes": [16, 16], "depths": [1, 1], "num_labels": 10}
MODELS = {
    "llama": (LLAMA | {"num_hidden_layers": 2, "vocab_size": 24}, TEXT),
    "gpt2": ({"n_embd": 16, "n_layer": 2, "n_head": 4, "vocab_size": 24, "n_positions": 8}, TEXT),
    "odd": (LLAMA | {"num_hidden_layers": 1, "vocab_size": 25, "tie_word_embeddings": True}, TEXT),
    "mixtral": (LLAMA | {"num_hidden_layers": 2, "vocab_size": 24, "num_local_experts": 4}, TEXT),
    "resnet50": (RESNET, {"batch": 8}),
    "dlrm": ({"batch_size": 8, "embedding_dim": 8, "embedding_size": [40] * 4}, {}),
}


@cache
def model(name):
    settings, dims = MODELS[name]
    return ffcli.load("llama" if name == "odd" else name, settings=settings, dims=dims)


def plan(graph, devices=4, workload=(), **pins):
    """A plan for a graph or one of `MODELS`. Choices that are not pinned are the plainest, not the search's."""
    plain = {"context": 1, "expert": 1, "interleave": 1, "recompute": "none", "mixed": False, "branches": False}
    plain |= {"sequence_parallel": False, "loss_parallel": False, "shard_weights": False}
    plain["shard_optimizer"] = pins.get("shard_weights", False)
    graph = model(graph) if isinstance(graph, str) else graph
    return ffcli.parallelize(graph, f"a100:{devices}", pins=plain | pins, budget=0, **dict(workload))


def on_mesh(mesh, *nodes):
    """A graph file with a mesh and no plan. Each node is `(name, op, inputs, attrs)`."""
    return {
        "mesh": [{"name": name, "size": size} for name, size in mesh.items()],
        "nodes": [{"name": name, "op": op, "inputs": inputs, "attrs": attrs} for name, op, inputs, attrs in nodes],
    }
