"""What one GPU can show. Where each process of a plan can have its own, the other tests here run over NCCL."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ffcli
from ffcli.run import pieces, whole
from ffcli.run.pytorch.verification.launch import launch
from ffcli.run.pytorch.verification.verify import verify_on_torch
from tests import strategies
from tests.run.pytorch.plans import MODELS, plan

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def on_the_gpu_too(op, at, operands, compute=whole.compute):
    expected = compute(op, at, operands)
    single = op.name in ("fake_quantize_per_tensor_affine", "nan_to_num")
    with torch.device("cuda"):
        found = op.pytorch(at, *(torch.tensor(x.copy(), dtype=torch.float32 if single else None) for x in operands))
    for tensor, array in zip(found if isinstance(found, tuple) else (found,), expected, strict=True):
        assert tensor.is_cuda
        np.testing.assert_allclose(tensor.numpy(force=True).astype(array.dtype), array, rtol=1e-6, atol=1e-7)
    return expected


@pytest.mark.filterwarnings("ignore::ffcli.errors.Notice")
@pytest.mark.parametrize("name", [name for name in strategies.NAMES if name not in ("input", "weight")])
@settings(max_examples=10)
@given(data=st.data())
def test_an_operator_on_the_gpu_agrees_with_numpy_whole_and_on_pieces(name, data):
    graphs = [data.draw(strategies.layers(name)).graph()]
    graphs += data.draw(strategies.laid_out(name)) if name in strategies.COMPUTING else []
    with mock.patch.object(whole, "compute", on_the_gpu_too), mock.patch.object(pieces, "compute", on_the_gpu_too):
        assert all(ffcli.verify(graph).ok for graph in graphs)


@pytest.mark.parametrize("name", MODELS)
def test_a_plan_for_one_device_is_verified_over_nccl(name):
    verdict = verify_on_torch(plan(name, 1, microbatch=4, recompute="full"))
    assert (verdict.transport, verdict.failure) == ("nccl", None)


def check_with_tensors_on_the_gpu(plans):
    from ffcli.run.pytorch.verification.check import check

    torch.set_default_device("cuda")
    return [check(graph, 0) for graph in plans], torch.cuda.max_memory_allocated()


def test_processes_that_share_a_gpu_compute_what_one_does():
    plans = [plan(name, data=2, tensor=2, microbatch=2) for name in ("llama", "gpt2", "dlrm")]
    plans.append(plan("resnet50", data=4, microbatch=2))
    job = "tests.run.pytorch.test_cuda:check_with_tensors_on_the_gpu"
    verdicts, allocated = launch(4, job, [plans], 200)[0]
    assert [(verdict.failure, verdict.traffic_agrees) for verdict in verdicts] == [(None, True)] * len(plans)
    assert allocated
