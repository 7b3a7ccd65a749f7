import json

import numpy as np
import pytest

import ffcli
from ffcli.errors import Error, Notice
from ffcli.formats.placements import to_placements
from ffcli.run.pytorch.launch import launch
from ffcli.run.pytorch.spread import Spread
from ffcli.run.values import SeededValues
from tests.run.evaluation import evaluate
from tests.run.pytorch.plans import model, plan

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from ffcli.run.pytorch.module import PlanModule  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:the model has dropout")


def batch(step):
    return torch.randint(24, (2, 8, 4), generator=torch.Generator().manual_seed(step))


def loss_fn(logits, target):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(graph, by_hand):
    """The losses of three steps, and the weights after them."""
    module = PlanModule(graph, seed=1, dtype=torch.float64)
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9), []
    for step in range(3):
        tokens, target = batch(step)
        if by_hand:
            (loss := loss_fn(whole(module(tokens)), target)).backward()
        else:
            loss = module.train_step({"input_ids": tokens}, loss_fn, target)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {name: whole(p).numpy(force=True) for name, p in module.named_parameters()}


@pytest.mark.parametrize(
    ("pins", "by_hand"),
    [
        ({"data": 2, "tensor": 2, "shard_weights": True}, True),
        ({"data": 2, "tensor": 2, "shard_optimizer": True, "microbatch": 2}, False),
        ({"data": 2, "pipeline": 2, "microbatch": 2}, False),
    ],
    ids=["forward-fsdp-tp", "step-zero-tp", "step-dp-pp"],
)
def test_training_gives_a_single_processs_losses_and_weights(pins, by_hand):
    """GPT-2 has a tied embedding, and biases that tensor parallelism stores as partial sums."""
    graph = plan("gpt2", **pins)
    losses, weights = train(Spread(graph).program.graph, by_hand=True)
    results = launch(4, f"{__name__}:train", (graph, by_hand), 300)
    assert {name for _, held in results for name in held} == set(weights)
    for found, held in results:
        np.testing.assert_allclose(found, losses, rtol=1e-9)
        for name, array in held.items():
            np.testing.assert_allclose(array, weights[name], rtol=1e-7, atol=1e-12, err_msg=name)


def misplaced_weights(graph):
    """The weights that DTensor, given their exported placements, cuts otherwise than the plan does."""
    from torch.distributed.tensor import distribute_tensor, placement_types

    from ffcli.run.pytorch.devices import Devices

    spread, wrong = Spread(graph), []
    devices = Devices(spread)
    for name, entry in json.loads(to_placements(graph))["weights"].items():
        placements = [getattr(placement_types, p.pop("type"))(**p) for p in entry["placements"]]
        tensor = torch.arange(np.prod(entry["shape"])).reshape(entry["shape"])
        piece = distribute_tensor(tensor, devices.mesh, placements, src_data_rank=None).to_local()
        wrong += [name] * (not torch.equal(piece, devices.cut(tensor, spread.made(name))))
    return wrong


def test_dtensor_cuts_weights_by_their_exported_placements_as_the_plan_does():
    graph = plan("llama", data=2, tensor=2, shard_weights=True)
    assert "_StridedShard" in to_placements(graph)
    assert launch(4, f"{__name__}:misplaced_weights", (graph,), 300) == [[]] * 4


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet50"])
def test_one_process_computes_what_numpy_does(name):
    graph = model(name)
    values = dict(SeededValues(graph))
    inputs = {node.name: values.pop(node.name) for node in graph.nodes if node.op.name == "input"}
    found = PlanModule(graph, values=values, dtype=torch.float64)(**inputs)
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
    module, (tokens, target) = PlanModule(model("llama")), batch(0)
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


def test_dropout_is_left_out_with_a_warning():
    with pytest.warns(Notice, match="dropout"):
        PlanModule(model("gpt2"))
