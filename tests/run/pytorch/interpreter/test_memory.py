"""The estimated peak memory, beside a trace of what `PlanModule` really allocates in a step."""

import math
import weakref

import pytest

import ffcli
from tests.run.pytorch.plans import plan

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

CNN = {"image_size": [64, 64], "embedding_size": 8, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 10}
LLAMA = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 4, "vocab_size": 256}


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the kernel that makes it until it is freed, as CUDA's allocator does."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.count(tree_leaves(result))
        return result

    def count(self, tensors):
        for storage in (x.untyped_storage() for x in tensors if isinstance(x, torch.Tensor) and not x.is_meta):
            if storage not in self.seen:
                self.seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.now)

    def free(self, size):
        self.now -= size


def traced_peak(graph, inputs, target):
    """Of a second step, since the first makes the optimizer's state."""
    module, trace = ffcli.PlanModule(graph), LiveBytes()
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    trace.count(module.parameters())
    for x in inputs.values():  # on a GPU the batch is in the host's memory, and one microbatch on the device
        trace.seen.add(x.untyped_storage())
        trace.now += x.nbytes * graph.plan["choices"]["microbatch"] // len(x)
    with trace:
        for _ in range(2):
            module.train_step(
                inputs, lambda y, t: torch.nn.functional.cross_entropy(y.flatten(0, -2), t.flatten()), target
            )
            optimizer.step()
            optimizer.zero_grad()
    return trace.peak


@pytest.mark.parametrize(("microbatch", "recompute"), [(8, "none"), (2, "none"), (8, "full")])
@pytest.mark.parametrize("name", ["resnet50", "llama"])
def test_the_estimated_peak_is_that_of_a_real_step(name, microbatch, recompute):
    if name == "llama":
        graph, tokens = ffcli.load(name, settings=LLAMA, dims={"batch": 8, "seq": 64}), torch.randint(256, (8, 64))
        inputs, target = {"input_ids": tokens}, tokens
    else:
        graph = ffcli.load(name, settings=CNN, dims={"batch": 8})
        inputs, target = {"pixel_values": torch.randn(8, 3, 64, 64)}, torch.randint(10, (8,))
    made = plan(graph, 1, {"precision": "fp32"}, microbatch=microbatch, recompute=recompute)
    peak, estimate = traced_peak(made, inputs, target), made.plan["peak_bytes"]
    print(f"the estimate is {estimate / peak - 1:+.1%} off the trace")
    # A batch norm is priced as PyTorch's one kernel. PlanModule runs it in parts, so that devices can share its
    # statistics, and their backward pass makes two more tensors of the input's size.
    norms = [math.prod(node.outputs[0].shape) for node in graph.nodes if node.op.name == "batch_norm"]
    temporaries = 2 * 4 * max(norms, default=0) * microbatch // 8
    assert 0.95 * estimate < peak < 1.05 * estimate + temporaries
