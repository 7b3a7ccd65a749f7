"""Small valid files of each kind, nearly all written by ffcli itself. `wide` adds those that take long to make."""

import json
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import ffcli
from ffcli.builder.builtin import hugging_face_families
from ffcli.costs.devices import PRESETS
from ffcli.costs.machine import preset_machine
from ffcli.formats.onnx.reader import read_onnx
from ffcli.rewrite.catalogue import Catalogue
from tests import strategies
from tests.rewrite.graphs import graph as graph_of
from tests.rewrite.samples import SAMPLES
from tests.search import cases

EXAMPLES = Path(__file__).parents[2] / "examples"

_ONNX = [
    """(float[batch, 3, h, 8] x, float[4, 3, 3, 3] w) => (float[batch, ?] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
        p = MaxPool<kernel_shape = [2, 2]>(c)
        y = Flatten(p) }""",
    """(float[n, m, 8] x) => (y) <int64[1] zero = {0}, int64[1] rest = {-1}, int64[2] sizes = {2, 6}> {
        s = Shape(x)
        first = Gather(s, zero)
        shape = Concat<axis = 0>(first, rest)
        a, b = Split<axis = 2>(x, sizes)
        r = Reshape(b, shape)
        cut = Slice(r, zero, rest, rest)
        y = Softmax(cut) }""",
    """(float[n, 4] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (t) { t = Relu(x) }, else_branch = b () => (e) { e = custom.Twice(x) }> }
    <domain: "custom", opset_import: ["" : 20]> Twice (v) => (r) { r = Add(v, v) }""",
]

_EXPERTS = cases.LLAMA | {"num_experts_per_tok": 2}
_DEEPSEEK = _EXPERTS | {"moe_intermediate_size": 8, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
_DEEPSEEK |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
_DEEPSEEK |= {"first_k_dense_replace": 1, "num_key_value_heads": 4, "n_shared_experts": 1}
_GEMMA = cases.LLAMA | {"head_dim": 8, "sliding_window": 3, "query_pre_attn_scalar": 5}
#: The keys that make each built-in small.
_CONFIGS = {name: settings for name, (settings, _) in cases.SMALL.items()} | {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": _GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "head_dim": 8, "swiglu_limit": 7.0},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "phi3": cases.LLAMA | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 16},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
}
_MORE_KEYS = {
    "llama": {
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "original_max_position_embeddings": 64,
    },
    "deepseek_v3": {"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "beta_fast": 32}},
    "phi3": {"rope_scaling": {"type": "longrope", "short_factor": [1, 1.5], "long_factor": [2, 5]}},
    "qwen3": {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
    "vit": {"id2label": {"0": "cat", "1": "dog"}},
}
_COMPRESSED = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 8}
_QUANTIZATIONS = [
    {"quant_method": "awq", "bits": 4, "group_size": 8, "modules_to_not_convert": ["gate"]},
    {"quant_method": "fp8", "weight_block_size": [8, 8], "ignored_layers": ["lm_head"]},
    {"quant_method": "gptq", "lm_head": True, "modules_in_block_to_quantize": [["mlp.up_proj"]]},
    {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["re:.*proj"], "weights": _COMPRESSED}}},
]


def _encoded(documents):
    return list(dict.fromkeys(json.dumps(document).encode() for document in documents))


def _example(name):
    return json.loads((EXAMPLES / name).read_bytes())


def _drawn(strategy, count):
    found = []

    @settings(max_examples=count, derandomize=True, database=None, deadline=None, phases=[Phase.generate],
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(strategy)
    def keep(value):
        found.append(value)

    keep()
    return found


@cache
def _graphs(wide):
    graphs = [ffcli.load(EXAMPLES / "data_parallel_mlp.json", dims={"batch": 8}), ffcli.load("split_test")]
    graphs += [ffcli.load(EXAMPLES / "mlp.json"), cases.perceptron(1)]
    if wide:
        graphs += [layer.graph() for name in strategies.NAMES for layer in _drawn(strategies.layers(name), 3)]
        graphs += _drawn(strategies.graphs(strategies.dims), 30)
        graphs += [
            g for gs in _drawn(st.sampled_from(strategies.COMPUTING).flatmap(strategies.laid_out), 12) for g in gs
        ]
    return graphs


@cache
def subject(rule):
    """A graph in which the rule of that name, and so its mutants, find matches."""
    sample = SAMPLES.get(rule, [_products])[0]
    body, prepare = sample if isinstance(sample, tuple) else (sample, lambda model: model)
    return prepare(graph_of(body, x=[4, "seq", 8]))


def _products(b, x):
    u, v = b.weight([8, 8]), b.weight([8, 8])
    z = b.relu(b.relu(b.add(b.matmul(x, u), b.matmul(b.exp(x), u))))
    return b.mul(b.matmul(z, u), b.matmul(z, v))


def dimensions(wide):
    sizes = ["batch", "past + seq", "(height - 1)//2 + 1", "max(n, m) % 4", "min(n, 512)*m"]
    return [text.encode() for text in (*sizes, "n == 2*m", "n % 4 == 0", "n + m <= 1024", "n*k >= m//2")]


def constraints(wide):
    texts = [
        "n == m or n == 1 or m == 1",
        "n % 4 == 0 or n <= 2",
        "n == min(n, 5) or n == 1",
        "n == 2*(n//2) or n//2 == 0",
        "max(n, 3) == m + 1 or n*m >= 12 or (n + 1) % 3 == 2",
    ]
    return [text.encode() for text in texts]


def graphs(wide):
    """Each complete, and with its outputs left out, which lets a changed attribute through to the shape rule."""
    made = list(_graphs(wide))
    for data in models(wide)[:: 6 if wide else 1]:
        with suppress(ffcli.Error):
            made.append(read_onnx(data))
    complete = [json.loads(ffcli.to_json(graph)) for graph in made]
    bare = [file | {"nodes": list(map(_bare, file["nodes"]))} for file in complete]
    return _encoded([*complete, *bare])


def _bare(node):
    return {"outputs": [output["name"] for output in node["outputs"]]} | {
        key: node[key] for key in ("name", "op", "inputs", "attrs")
    }


@cache
def _plans(wide):
    choices = [{"data": 2, "tensor": 2}, {"pipeline": 2, "data": 2, "shard_weights": True}]
    plans = [cases.plan(cases.perceptron(2), "a100:4", **pins) for pins in choices]
    if wide:
        plans += [cases.plan(cases.small(name), "h100:4") for name in ("split_test", "candle_uno", "dlrm")]
        plans += [cases.plan(cases.small("llama"), "h100:2", pipeline=2, recompute="full")]
    return [json.loads(ffcli.to_json(plan)) for plan in plans]


def plans(wide):
    return _encoded(plan | {"nodes": [_bare(n) | {"stage": n.get("stage", 0)} for n in plan["nodes"]]}
                    for plan in _plans(wide)) + _encoded(_plans(wide)[:1])  # fmt: skip


def v1_files(wide):
    bound = [graph for graph in _graphs(wide) if not graph.symbols]
    return _encoded(json.loads(ffcli.to_v1(graph, sp_decomposition=i % 8 == 1)) for i, graph in enumerate(bound))


def rules(wide):
    """The example's rules, and the built-in ones that a file could hold, each named after its sample graph."""
    built_in = Catalogue().select(entry.name for entry in Catalogue().entries())
    entries = [
        {"name": f"own {rule.name}", "match": rule.match, "where": rule.where, "replace": rule.replace}
        for rule in built_in
        if not callable(rule.replace)
    ]
    return _encoded({"version": 1, "rules": [entry]} for entry in [*_example("rules.json")["rules"], *entries])


def machines(wide):
    partial = {"preset": "gb200", "devices": 8, "link_domain": 4, "inter_node": {"bandwidth": 1e9}}
    calibrated = {"preset": "h100:8", "curves": preset_machine("l40s:1").resolved_curves.model_dump()}
    presets = ({"preset": f"8x{name}", "flops": 1e14, "intra_node": {"latency": 1e-6}} for name in PRESETS)
    return _encoded([_example("machine.json"), preset_machine("a100:8").model_dump(), partial, calibrated, *presets])


@cache
def models(wide):
    import onnx

    header = '<ir_version: 10, opset_import: ["" : 20, "custom" : 1]> seed '
    protos = [onnx.parser.parse_model(header + text) for text in _ONNX]
    if wide:
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            protos += [_with_constants(case) for case in collect_testcases() if len(case.model.graph.node) < 12]
    return [data for proto in protos if len(data := proto.SerializeToString()) < 4096]


def _with_constants(case):
    """One of ONNX's own operator tests, with the small inputs that shapes depend on stored in the model."""
    import numpy as np
    from onnx import numpy_helper

    for value, array in list(zip(case.model.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if isinstance(array, np.ndarray) and array.size <= 8:
            case.model.graph.initializer.append(numpy_helper.from_array(array, value.name))
            case.model.graph.input.remove(value)
    return case.model


def configs(wide):
    """A small model of each family, and some of them under each method of quantization."""
    plain = [
        {"model_type": kind, "architectures": [next(iter(family.classes))], "torch_dtype": "float16"}
        | family.defaults
        | _CONFIGS[family.model]
        | _MORE_KEYS.get(kind, {})
        for kind, family in hugging_face_families().items()
        if family.model in _CONFIGS
    ]
    quantized = [
        config | {"quantization_config": method} for config, method in zip(plain, _QUANTIZATIONS, strict=False)
    ]
    return _encoded([*plain, *quantized])


def safetensors_files(wide):
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save

    types = (np.float32, np.float16, ml_dtypes.bfloat16)
    weights = [node.outputs[0] for node in safetensors_subject().nodes if node.op.name == "weight"]
    return [save({t.name: np.ones(t.shape, dtype) for t in weights}, {"format": "pt"}) for dtype in types]


@cache
def safetensors_subject():
    """The model that the safetensors files have values for."""
    return graph_of(lambda b, x: b.linear(b.linear(x, 3, name="up"), 2, name="down"), x=[1, 2])


def models_with_weights(wide):
    """ONNX files with a tensor in each place that can hold one, large enough that a graph would not keep it."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    def tensor(name):
        return numpy_helper.from_array(np.ones((33, 32), np.int8), name)

    def constant(name):
        return helper.make_node("Constant", [], [name], value=tensor(name))

    made = [onnx.ModelProto.FromString(data) for data in models(False)]
    made[0].graph.initializer.extend([tensor("stored"), tensor("elsewhere")])
    onnx.external_data_helper.set_external_data(made[0].graph.initializer[-1], "input", 0, 33 * 32)
    made[0].graph.initializer[-1].ClearField("raw_data")
    made[1].graph.node.insert(0, constant("constant"))
    values, places = numpy_helper.from_array(np.ones(2, "f"), "sparse"), numpy_helper.from_array(np.array([1, 7]))
    made[1].graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [40, 40]))
    made[2].graph.node[0].attribute[0].g.initializer.append(tensor("inner"))
    made[2].functions[0].node.insert(0, constant("local"))
    return [model.SerializeToString() for model in made]


def dags(wide):
    edges = [("a", "c"), ("a", "d"), ("b", "d"), ("c", 5), ("d", 5)]
    nodes = [{"id": name, "cost": cost} for name, cost in zip([*"abcd", 5], [1, 2.5, 0, 3, 1], strict=True)]
    links = [{"source": source, "target": target} for source, target in edges]
    return _encoded([{"directed": True, "nodes": nodes, "edges": links}, {"nodes": nodes, "links": links[1:]}])
