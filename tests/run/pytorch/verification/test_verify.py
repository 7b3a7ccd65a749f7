import json
import math

import numpy as np
import pytest

import ffcli
from ffcli.errors import CannotRun, Error
from ffcli.parallel.routes import adjoint, route
from ffcli.run.pytorch.verification import verify
from ffcli.run.pytorch.verification.launch import launch
from ffcli.run.pytorch.verification.verify import verify_on_torch
from tests.run.pytorch.plans import model, on_mesh, plan

pytest.importorskip("torch", reason="PyTorch is not installed")

SHARDING = {"all_gather", "reduce_scatter"}
PLANS = {
    "llama-dp-tp": ("llama", {"data": 2, "tensor": 2, "microbatch": 2}, {"all_reduce"}),
    "llama-fsdp-sp": (
        "llama",
        {"data": 2, "tensor": 2, "microbatch": 4, "shard_weights": True, "sequence_parallel": True},
        SHARDING | {"all_reduce"},
    ),
    "llama-interleaved-zero": (
        "llama",
        {"data": 2, "pipeline": 2, "interleave": 2, "microbatch": 2, "shard_optimizer": True, "recompute": "selective"},
        SHARDING | {"send"},
    ),
    "gpt2-tied-pp-sp": (
        "gpt2",
        {"tensor": 2, "pipeline": 2, "microbatch": 4, "sequence_parallel": True},
        SHARDING | {"all_reduce", "send"},
    ),
    "gpt2-fsdp-recomputed": (
        "gpt2",
        {"data": 2, "tensor": 2, "microbatch": 4, "shard_weights": True, "recompute": "full"},
        SHARDING | {"all_reduce"},
    ),
    "gpt2-fewer-microbatches-than-stages": ("gpt2", {"pipeline": 4, "microbatch": 4}, {"all_reduce", "send"}),
    "resnet50-synchronized-norm": ("resnet50", {"data": 2, "pipeline": 2, "microbatch": 2}, {"all_reduce", "send"}),
    "llama-ring": ("llama", {"data": 2, "context": 2, "context_style": "ring", "microbatch": 2}, SHARDING),
    "llama-ulysses-tp": ("llama", {"context": 2, "tensor": 2, "context_style": "ulysses"}, {"all_to_all"}),
    "llama-hybrid": ("llama", {"data": 4, "shard_weights": True, "shard_group": 2, "microbatch": 1}, SHARDING),
    "llama-fsdp-over-context": ("llama", {"data": 2, "context": 2, "shard_weights": True}, SHARDING),
    "padded-vocabulary": ("odd", {"tensor": 4, "loss_parallel": True, "microbatch": 4}, {"all_reduce"}),
    "padded-and-sharded": ("odd", {"data": 2, "tensor": 2, "loss_parallel": True, "shard_weights": True}, SHARDING),
    "experts": ("mixtral", {"data": 4, "expert": 2, "shard_optimizer": True, "microbatch": 1}, {"all_to_all"}),
    "experts-over-tensor": (
        "mixtral",
        {"data": 2, "tensor": 2, "expert": 4, "sequence_parallel": True, "shard_weights": True, "recompute": "full"},
        {"all_to_all"},
    ),
    "dlrm-zero": ("dlrm", {"data": 4, "shard_optimizer": True}, SHARDING),
    "dlrm-dp-tp": ("dlrm", {"data": 2, "tensor": 2}, {"all_reduce"}),
    "dlrm-branches": ("dlrm", {"data": 2, "pipeline": 2, "branches": True, "microbatch": 2}, {"all_reduce", "send"}),
}


def loaded(tmp_path, document):
    (path := tmp_path / "graph.json").write_text(json.dumps(document))
    return ffcli.load(path)


@pytest.mark.parametrize(("name", "pins", "kinds"), PLANS.values(), ids=PLANS)
def test_a_plan_computes_what_one_process_does_and_sends_what_was_priced(name, pins, kinds):
    graph = plan(name, **pins)
    verdict = verify_on_torch(graph)
    assert verdict.failure is None
    assert {c.tensor for c in verdict.gradients} == {n.name for n in graph.nodes if n.op.name == "weight"}
    assert {row.kind for row in verdict.traffic} >= kinds
    assert [row for row in verdict.traffic if row.ran != row.priced] == []


def test_data_parallelism_all_reduces_each_parameter_once():
    graph = plan("llama", data=4, microbatch=1)
    parameters = sum(math.prod(node.op.shape) for node in graph.nodes if node.op.name == "weight")
    (row,) = verify_on_torch(graph).traffic
    assert (row.kind, row.axis, row.ran.bytes, row.sent_bytes) == ("all_reduce", "data", 4 * parameters, 8 * parameters)


def test_outputs_of_early_stages_reach_the_loss_and_the_report_says_so():
    b = ffcli.GraphBuilder("taps")
    layers = [b.input([8, 16], name="x")]
    for index in range(4):
        layers.append(b.linear(layers[-1], 16, activation="tanh", name=f"fc{index}"))
    with pytest.warns(UserWarning, match="not those that were priced"):
        verdict = verify_on_torch(plan(b.build(*layers[1:]), pipeline=4, microbatch=4))
    assert verdict.ok and len(verdict.outputs) == 4
    assert '"fc0"' in verdict.notes[0]


def onnx_model(path, activation):
    """Two layers, with a mask that is worked out by an operator that we lack."""
    from onnx import TensorProto, helper, numpy_helper, save

    nodes = [
        helper.make_node("Hardmax", ["x"], ["mask"], axis=1),
        helper.make_node("Gemm", ["x", "w1", "b1"], ["h"], transB=1),
        helper.make_node(activation, ["h"], ["a"], name="activation"),
        helper.make_node("MatMul", ["a", "w2"], ["z"]),
        helper.make_node("Mul", ["z", "mask"], ["y"]),
    ]
    shapes = {"w1": (64, 32), "b1": (64,), "w2": (64, 32)}
    random = np.random.default_rng(0)
    weights = [numpy_helper.from_array(random.random(shape, np.float32), name) for name, shape in shapes.items()]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 32]) for name in "xy")
    graph = helper.make_graph(nodes, "layers", [x], [y], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return ffcli.load(path, dims={"batch": 8})


def test_an_onnx_operator_runs_in_numpy_where_no_gradient_flows(tmp_path):
    verdict = verify_on_torch(plan(onnx_model(tmp_path / "m.onnx", "Tanh"), data=2, tensor=2, microbatch=2))
    assert verdict.ok and verdict.traffic_agrees
    assert {c.tensor for c in verdict.gradients} == {"w1", "b1", "w2"}


def test_an_onnx_operator_in_a_gradients_way_is_refused_by_name(tmp_path):
    with pytest.raises(CannotRun, match=r'node "activation".*LpNormalization has no gradient'):
        verify_on_torch(plan(onnx_model(tmp_path / "m.onnx", "LpNormalization"), data=4))


def test_a_real_export_runs_in_stages(reference_data):
    graph = ffcli.load(reference_data / "onnx/models/llama_dynamo_op23.onnx")
    graph = ffcli.load(reference_data / "onnx/models/llama_dynamo_op23.onnx", dims=dict.fromkeys(graph.symbols, 4))
    verdict = verify_on_torch(plan(graph, tensor=2, pipeline=2, microbatch=2))
    assert verdict.ok and verdict.traffic_agrees


def test_a_graph_with_a_mesh_and_no_plan_runs_with_a_true_all_to_all(tmp_path):
    along = {"degree": 2, "mesh_axes": ["b"]}
    document = on_mesh(
        {"a": 2, "b": 2},
        ("x", "input", [], {"shape": ["n", 6]}),
        ("rows", "repartition", ["x"], {"axis": 0, **along}),
        ("fc", "linear", ["rows"], {"out_features": 8}),
        ("whole", "combine", ["fc"], {"axis": 0, **along}),
        ("columns", "repartition", ["whole"], {"axis": 1, **along}),
        ("y", "softmax", ["columns"], {"axis": 0}),
    )
    verdict = verify_on_torch(loaded(tmp_path, document))
    assert verdict.ok and verdict.traffic_agrees is None
    (row,) = (row for row in verdict.traffic if row.kind == "all_to_all")
    assert (row.axis, row.ran.calls, row.sent_bytes) == ("b", 2, 2 * verdict.dims["n"] * 8 // 2 * 8)
    assert "as copies" in verdict.notes[0]


def check_with_no_all_reduce(graph, forward):
    from ffcli.run.pytorch.interpreter import devices
    from ffcli.run.pytorch.verification import check

    def without(function):
        return lambda *arguments: [step for step in function(*arguments) if step.kind != "all_reduce"]

    if forward:
        devices.route = without(route)
    else:
        devices.adjoint = without(adjoint)
    return check.check(graph, 0)


def test_a_run_that_leaves_out_a_reduction_fails():
    verdict = launch(4, f"{__name__}:check_with_no_all_reduce", (plan("llama", data=2, tensor=2), True), 300)[0]
    with pytest.raises(Error, match='output "lm_head" differs from a single process'):
        verdict.check()


def test_a_run_that_is_wrong_only_in_its_backward_pass_fails():
    verdict = launch(4, f"{__name__}:check_with_no_all_reduce", (plan("llama", data=2, tensor=2), False), 300)[0]
    assert not verdict.traffic_agrees
    assert not any(c.difference for c in verdict.outputs)
    with pytest.raises(Error, match=r"the gradient of .* differs"):
        verdict.check()


def test_too_many_processes_are_refused_with_advice(tmp_path):
    graph = loaded(tmp_path, on_mesh({"data": 64}, ("x", "input", [], {"shape": [4]}), ("y", "relu", ["x"], {})))
    with pytest.raises(CannotRun, match=r"(?s)needs 64 processes.*torchrun"):
        verify_on_torch(graph)


def test_a_plan_past_the_machines_memory_is_refused(monkeypatch):
    monkeypatch.setattr(verify, "memory_bytes", lambda: 1 << 30)
    with pytest.raises(CannotRun, match=r"4 processes need about 1\.6 GiB of memory, but this machine has 1\.0"):
        verify_on_torch(plan("dlrm", data=4))


def test_a_graph_with_no_mesh_is_told_how_to_get_one():
    with pytest.raises(CannotRun, match="ffcli parallelize"):
        verify_on_torch(model("dlrm"))
