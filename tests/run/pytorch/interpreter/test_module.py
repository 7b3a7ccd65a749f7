import json
from collections import OrderedDict
from functools import cache

import numpy as np
import pytest

import ffcli
from ffcli.errors import Error, Notice
from ffcli.formats.placements import to_placements
from ffcli.run.inputs.drawing import SeededValues
from ffcli.run.pytorch.verification.launch import launch
from tests.run.evaluation import evaluate
from tests.run.pytorch.plans import MODELS, TEXT, model, plan

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from ffcli.run.pytorch.interpreter.module import PlanModule  # noqa: E402

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


@cache
def plain_gpt2():
    """It has a tied embedding, biases that tensor parallelism adds once, and a vocabulary that must be padded."""
    return ffcli.load("gpt2", settings=MODELS["gpt2"][0] | NO_DROPOUT | {"vocab_size": 25}, dims=TEXT)


def batch(step):
    """Tokens and targets. Samples have different numbers of targets, and the first two have none."""
    random = torch.Generator().manual_seed(step)
    tokens, target = torch.randint(24, (2, 8, 4), generator=random)
    target[torch.rand(8, 4, generator=random) < 0.4] = -100
    target[:2] = -100
    return tokens, target


def loss_fn(logits, target):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def state(module):
    return {name: whole(x).numpy(force=True) for name, x in module.state_dict().items()}


def train(module, steps, *, by_hand=False, optimizer=None):
    """Each step's loss and norm. By hand, those are PyTorch's own, of the whole batch."""
    optimizer, found = optimizer or torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9), []
    for step in steps:
        tokens, target = batch(step)
        if by_hand:
            (loss := loss_fn(whole(module(tokens)), target)).backward()
        else:
            loss = module.train_step({"input_ids": tokens}, loss_fn, target)
        is_single = not torch.distributed.is_initialized() and by_hand
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1) if is_single else module.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()
        found.append((loss.item(), norm.item()))
    return found


def trained(graph, by_hand=False, frozen=()):
    module = PlanModule(graph, seed=1, dtype=torch.float64)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    return train(module, range(3), by_hand=by_hand), state(module)


def assert_same(results, expected):
    """Every process has the expected figures, and the processes' tensors together are the expected ones."""
    figures, tensors = expected
    assert {name for _, held in results for name in held} == set(tensors)
    for found, held in results:
        np.testing.assert_allclose(found, figures, rtol=1e-8)
        for name, array in held.items():
            np.testing.assert_allclose(array, tensors[name], rtol=1e-7, atol=1e-11, err_msg=name)


FSDP_TP = {"data": 2, "tensor": 2, "shard_weights": True, "loss_parallel": True}
STAGES = {"data": 2, "pipeline": 2, "microbatch": 2}


@pytest.mark.parametrize(
    ("pins", "by_hand", "frozen"),
    [
        (FSDP_TP, True, ()),
        ({"data": 2, "tensor": 2, "shard_optimizer": True, "microbatch": 2}, False, ()),
        ({"context": 2, "tensor": 2, "loss_parallel": True, "microbatch": 2}, False, ()),
        (STAGES, False, ()),
        (STAGES, False, ("wte", "wpe", "h.0", "h.1.ln_1", "h.1.attn")),
    ],
    ids=["forward-fsdp-tp", "zero-tp", "cp-sliced-vocabulary", "dp-pp", "frozen-stage"],
)
def test_training_gives_a_single_processs_losses_norms_and_weights(pins, by_hand, frozen):
    results = launch(4, f"{__name__}:trained", (plan(plain_gpt2(), **pins), by_hand, frozen), 600)
    assert_same(results, trained(plain_gpt2(), True, frozen))


def resumed(first, second, folder):
    figures = []
    for graph, steps in ((first, range(2)), (second, range(2, 3))):
        module = PlanModule(graph, seed=1 if graph is first else 2, dtype=torch.float64)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)
        if graph is second:
            assert module.load_checkpoint(folder, optimizer) == 2
        figures += train(module, steps, optimizer=optimizer)
        if graph is first:
            module.save_checkpoint(folder, optimizer)
    return figures, state(module)


@pytest.mark.slow
def test_training_resumes_under_another_plan(tmp_path):
    plans = plan(plain_gpt2(), **FSDP_TP), plan(plain_gpt2(), **STAGES, shard_optimizer=True)
    assert_same(launch(4, f"{__name__}:resumed", (*plans, tmp_path), 600), trained(plain_gpt2(), True))


def normalized():
    b = ffcli.GraphBuilder("normalized")
    x = b.batch_norm(b.linear(b.input([8, 4], name="x"), 6, name="fc"), momentum=0.3, name="norm")
    return b.build(b.linear(x, 2, name="out"))


def samples(step):
    return torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def evaluated(graph):
    module = PlanModule(graph, dtype=torch.float64)
    for step in range(2):
        module.train_step({"x": samples(step)}, lambda y, _: y.square().mean())
    return whole(module.eval()(samples(2))).numpy(force=True), state(module)


def test_running_statistics_are_kept_and_used_as_pytorch_does():
    nn = torch.nn
    layers = {"fc": nn.Linear(4, 6), "norm": nn.BatchNorm1d(6, momentum=0.3), "out": nn.Linear(6, 2)}
    theirs = nn.Sequential(OrderedDict(layers)).double()
    theirs.load_state_dict(PlanModule(normalized(), dtype=torch.float64).state_dict())
    for step in range(2):
        theirs(samples(step))
    expected = theirs.eval()(samples(2)).detach().numpy(), state(theirs)
    assert_same([evaluated(normalized())], expected)
    assert_same(launch(4, f"{__name__}:evaluated", (plan(normalized(), data=4, microbatch=2),), 600), expected)


def dropped(graph):
    """Two steps' losses, the gradient of a weight that every device has a copy of, and the logits in evaluation."""
    module, (tokens, target) = PlanModule(graph, dtype=torch.float64), batch(0)
    before = torch.get_rng_state()
    losses = [module.train_step({"input_ids": tokens}, loss_fn, target).item() for _ in range(2)]
    assert torch.equal(before, torch.get_rng_state())
    gradient = whole(module.get_parameter("wpe.weight").grad).numpy()
    return losses, gradient, whole(module.eval()(tokens)).numpy(force=True)


def test_dropout_is_new_at_each_step_and_the_same_when_recomputed_and_off_in_evaluation():
    plain, recomputed = (dropped(plan("gpt2", 1, microbatch=4, recompute=kind)) for kind in ("none", "full"))
    assert plain[0][0] != plain[0][1] and plain[0] == recomputed[0]
    np.testing.assert_allclose(plain[1], recomputed[1])
    without = ffcli.load("gpt2", settings=MODELS["gpt2"][0] | NO_DROPOUT, dims=TEXT)
    np.testing.assert_allclose(plain[2], dropped(without)[2])


def test_a_16_bit_model_has_master_weights_under_mixed_precision():
    graph = ffcli.load("llama", settings=MODELS["llama"][0] | {"dtype": "bfloat16"}, dims=TEXT)
    module, (tokens, target), seen = PlanModule(plan(graph, 1, microbatch=4)), batch(0), set()
    before = module.get_parameter("lm_head.weight").detach().clone()
    module.train_step({"input_ids": tokens}, lambda y, target: seen.add(y.dtype) or loss_fn(y, target), target)
    torch.optim.AdamW(module.parameters(), lr=1e-6).step()
    assert seen == {torch.bfloat16} and module.get_parameter("lm_head.weight").ne(before).float().mean() > 0.95
    assert {p.dtype for p in PlanModule(plan(graph, 1, {"precision": "bf16"})).parameters()} == {torch.bfloat16}


def test_a_files_own_weights_are_used_and_those_that_are_drawn_are_named(tmp_path):
    from tests.run.pytorch.verification.test_verify import onnx_model

    graph = onnx_model(tmp_path / "m.onnx", "Tanh")
    module = PlanModule(plan(graph, 1))
    assert module.drawn == []
    np.testing.assert_array_equal(module.w2.detach(), graph.values["w2"])
    (saved := tmp_path / "plan.json").write_text(ffcli.to_json(plan(graph, 1)))
    assert PlanModule(ffcli.load(saved), values=graph.values).drawn == []
    with pytest.warns(Notice, match='"w1", "b1", so they were drawn|"w1" and "b1", so they were drawn'):
        assert PlanModule(ffcli.load(saved), values={"w2": graph.values["w2"]}).drawn == ["w1", "b1"]
    with pytest.warns(Notice, match="were drawn"):
        PlanModule(ffcli.load(saved))


def test_safetensors_load_as_transformers_wrote_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**MODELS["gpt2"][0])).eval()
    theirs.save_pretrained(tmp_path)
    module = PlanModule(model("gpt2")).eval()
    module.load_pretrained(tmp_path)
    torch.testing.assert_close(module(batch(0)[0]), theirs(batch(0)[0]).logits)


def misplaced_weights(graph):
    """The weights that DTensor, given their exported placements, cuts otherwise than `PlanModule` does."""
    from torch.distributed.tensor import distribute_tensor, placement_types

    exported = json.loads(to_placements(graph))["weights"]
    values = {name: torch.arange(np.prod(entry["shape"])).reshape(entry["shape"]) for name, entry in exported.items()}
    wrong = []
    for name, parameter in PlanModule(graph, values=values).named_parameters():
        placements = [getattr(placement_types, p.pop("type"))(**p) for p in exported[name]["placements"]]
        shard = distribute_tensor(values[name], parameter.device_mesh, placements, src_data_rank=None).to_local()
        wrong += [name] * (not torch.equal(shard.float(), parameter.to_local()))
    return wrong


def test_dtensor_cuts_weights_by_their_exported_placements_as_the_plan_does():
    graph = plan("llama", data=2, tensor=2, shard_weights=True)
    assert "_StridedShard" in to_placements(graph)
    assert launch(4, f"{__name__}:misplaced_weights", (graph,), 600) == [[]] * 4


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet50"])
def test_one_process_computes_what_numpy_does(name):
    graph = model(name)
    values = dict(SeededValues(graph))
    inputs = {node.name: values.pop(node.name) for node in graph.nodes if node.op.name == "input"}
    found = PlanModule(graph, values=values, dtype=torch.float64).train(name == "resnet50")(**inputs)
    np.testing.assert_allclose(found.detach(), *evaluate(graph, values | inputs).values(), rtol=1e-6, atol=1e-7)


def test_weights_come_from_their_initializers_and_the_seed():
    first, same, other = (PlanModule(model("llama"), seed=seed).state_dict() for seed in (0, 0, 1))
    assert set(first) == {node.name for node in model("llama").nodes if node.op.name == "weight"}
    norm, table = (next(name for name in first if word in name) for word in ("norm", "embed"))
    assert first[norm].dtype == torch.float32 and first[norm].eq(1).all()
    assert first[table].std().item() == pytest.approx(model("llama").producers[table].op.initializer.std, rel=0.2)
    assert torch.equal(first[table], same[table]) and not torch.equal(first[table], other[table])


def test_weights_may_have_names_that_a_module_has_a_use_for():
    b = ffcli.GraphBuilder("names")
    x = b.input([2], name="x")
    for name in ("forward", "a", "a.b", "training.", "_runner"):
        x = b.add(x, b.weight([2], name=name))
    module = PlanModule(b.build(x))
    module.load_state_dict({name: torch.ones(2) for name in module.state_dict()})
    assert module(torch.zeros(2)).tolist() == [5, 5]


def test_wrong_inputs_are_named():
    module, (tokens, target) = PlanModule(plan("llama", 1)), batch(0)
    with pytest.raises(Error, match=r'"input_ids" must be \[8, 4\], but is \[2, 4\]'):
        module(tokens[:2])
    with pytest.raises(Error, match='did you mean "input_ids"'):
        module(input_id=tokens)
    with pytest.raises(Error, match='no input is given for "input_ids"'):
        module.train_step({}, loss_fn, target)
    with pytest.raises(Error, match="the target must have the batch's 8 samples first"):
        module.train_step({"input_ids": tokens}, loss_fn, target[:3])


def test_a_plan_for_several_devices_asks_for_torchrun():
    with pytest.raises(Error, match="torchrun --nproc-per-node 4"):
        PlanModule(plan("dlrm", data=4))
