"""Small models and a machine with round figures, for the planner's tests."""

import ffcli
from ffcli.costs.machine import preset_machine, read_machine
from ffcli.search.adaptation import prepared
from ffcli.search.planner import make_search, parallelize
from ffcli.step.choices import Pins
from ffcli.step.reading import read_step
from ffcli.step.workload import Workload

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 48,
}
FLEXFLOW = {"batch_size": 4, "sequence_length": 8, "dim_feedforward": 32, "num_heads": 2, "num_encoder_layers": 1}
TEXT = {"batch": 4, "seq": 8}

#: Settings and sizes that make each built-in small.
SMALL = {
    "llama": (LLAMA, TEXT),
    "gpt2": ({"n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 48}, TEXT),
    "vit": (
        {"image_size": 16, "patch_size": 8, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_labels": 10},
        {"batch": 4},
    ),
    "resnet50": (
        {"image_size": 32, "embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 10},
        {"batch": 4},
    ),
    "transformer": (FLEXFLOW | {"num_features": 16, "num_decoder_layers": 1}, {}),
    "bert": (FLEXFLOW | {"hidden_size": 16, "vocab_size": 20}, {}),
    "dlrm": ({"batch_size": 8, "embedding_size": [40, 60]}, {}),
    "candle_uno": ({"batch_size": 4, "dense_layers": [16], "dense_feature_layers": [16, 16]}, {}),
    "split_test": ({}, {}),
    "single_operator": ({}, {}),
}


def small(name):
    settings, dims = SMALL[name]
    return ffcli.load(name, settings=settings, dims=dims)


def mixture():
    settings = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
    return ffcli.load("mixtral", settings=settings, dims=TEXT)


def ideal(devices, *, per_node=8, flops=1e12, memory_bandwidth=1e30, inside=1e30, outside=1e30, latency=0, **constants):
    """A machine that reaches its peaks. By default only arithmetic takes any time."""
    perfect = dict.fromkeys(["matmul_efficiency", "attention_efficiency", "memory_efficiency", "network_efficiency"], 1)
    return read_machine(
        {
            "curves": "a100",
            "devices": devices,
            "devices_per_node": per_node,
            "flops": flops,
            "memory_bytes": 2**60,
            "memory_bandwidth": memory_bandwidth,
            "intra_node": {"bandwidth": inside, "latency": latency},
            "inter_node": {"bandwidth": outside, "latency": latency},
            "constants": perfect | {"overlap": 0, "kernel_latency": 0} | constants,
        }
    )


def _machine(machine):
    return preset_machine(machine) if isinstance(machine, str) else machine


def plan(model, machine, budget=0, workload=None, headroom=None, **pins):
    workload = Workload().changed(workload or {})
    return parallelize(model, _machine(machine), workload, Pins(**pins), budget, headroom=headroom).plan


def step(model, machine, **options):
    return read_step(plan(model, machine, **options))


def search(model, machine, headroom=None, **workload):
    machine = _machine(machine)
    graph = prepared(model, splits_batch=machine.devices > 1)
    return make_search(graph, machine, Workload().changed(workload), headroom)


def perceptron(layers, batch=8, width=64):
    """Blocks of two square linear layers and a residual edge, behind one more so that all have an input gradient."""
    b = ffcli.GraphBuilder()
    x = b.input([batch, width])
    x = b.add(x, b.weight([width]))
    for _ in range(layers):
        x = b.add(x, b.linear(b.gelu(b.linear(x, width, use_bias=False)), width, use_bias=False))
    return b.build()
