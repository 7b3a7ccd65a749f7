"""The NumPy references against PyTorch: each operator's own counterpart, and torch.nn's layers."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffcli import GraphBuilder
from ffcli.run import pieces, whole
from ffcli.run.inputs.drawing import SeededValues
from ffcli.run.verify import verify
from tests import strategies
from tests.run.evaluation import evaluate

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
nn = torch.nn
few = settings(max_examples=max(4, settings.default.max_examples // 12))


def in_both(op, at, operands, compute=whole.compute):
    """The NumPy reference's results, once PyTorch's have been found to match them."""
    expected = compute(op, at, operands)
    # PyTorch's own quantization is in single precision only.
    single = op.name in ("fake_quantize_per_tensor_affine", "nan_to_num")
    found = op.pytorch(at, *(torch.tensor(x.copy(), dtype=torch.float32 if single else None) for x in operands))
    for tensor, array in zip(found if isinstance(found, tuple) else (found,), expected, strict=True):
        assert tensor.shape == array.shape
        np.testing.assert_allclose(tensor.numpy().astype(array.dtype), array, rtol=1e-6, atol=1e-7)
    return expected


@pytest.mark.filterwarnings("ignore::ffcli.errors.Notice")
@pytest.mark.parametrize("name", [name for name in strategies.NAMES if name not in ("input", "weight")])
@few
@given(data=st.data())
def test_the_two_references_agree_whole_and_on_pieces(name, data):
    graphs = [data.draw(strategies.layers(name)).graph()]
    graphs += data.draw(strategies.laid_out(name)) if name in strategies.COMPUTING else []
    with mock.patch.object(whole, "compute", in_both), mock.patch.object(pieces, "compute", in_both):
        # Each library draws dropout's masks from its own generator, so only the identity can be compared.
        assert all(verify(graph, dropout=False).ok for graph in graphs)


def run(layer, shape, module, **attrs):
    """Our layer's result, and that of a module with the same weights."""
    b = GraphBuilder()
    graph = b.build(b.apply(layer, b.input(shape, name="x"), name="y", **attrs)[0])
    values = SeededValues(graph)
    state = {name[2:]: torch.tensor(values[name]) for name in values if name != "x"}
    module.double().load_state_dict(state, strict=False)
    assert set(state) <= set(module.state_dict())
    return evaluate(graph, values)["y"], module(torch.tensor(values["x"])).detach().numpy()


CONV = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True}
LAYERS = [
    ("conv", nn.Conv2d(4, 6, (3, 2), **CONV), {"out_channels": 6, "kernel": (3, 2), **CONV}),
    ("conv", nn.Conv2d(4, 6, 3, padding="same"), {"out_channels": 6, "kernel": 3, "same_padding": True}),
    (
        "conv_transpose",
        nn.ConvTranspose2d(4, 6, 3, output_padding=1, **CONV),
        {"out_channels": 6, "kernel": 3, "output_padding": 1, **CONV},
    ),
    *(("max_pool", nn.MaxPool2d(k, **POOL), {"kernel": k, **POOL}) for k in (2, 3, 4)),
    *(
        ("avg_pool", nn.AvgPool2d(k, count_include_pad=pad, **POOL), {"kernel": k, "count_include_pad": pad, **POOL})
        for k in (2, 3, 4)
        for pad in (False, True)
    ),
    ("linear", nn.Linear(8, 5), {"out_features": 5}),
    ("layer_norm", nn.LayerNorm((7, 8)), {"axes": (2, 3)}),
    ("rms_norm", nn.RMSNorm(8, eps=1e-5), {}),
    ("group_norm", nn.GroupNorm(2, 4), {"num_groups": 2}),
    ("instance_norm", nn.InstanceNorm2d(4), {}),
    ("batch_norm", nn.BatchNorm2d(4), {}),
    ("batch_norm", nn.BatchNorm2d(4).eval(), {"statistics": "running"}),
]


@pytest.mark.parametrize(("layer", "module", "attrs"), LAYERS)
def test_a_layer_computes_what_torch_nn_does(layer, module, attrs):
    np.testing.assert_allclose(*run(layer, [2, 4, 7, 8], module, **attrs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("zero", [False, True])
def test_multi_head_attention_is_torch_nns_in_another_packing(zero):
    b = GraphBuilder()
    q, kv = b.input([2, 5, 12], name="q"), b.input([2, 7, 12], name="kv")
    graph = b.build(b.multi_head_attention(q, kv, kv, 12, 3, add_zero_attn=zero, name="y"))
    values = {name: torch.tensor(array) for name, array in SeededValues(graph).items()}
    packed = values["y.weight"].T.reshape(3, 4, 48)
    module = nn.MultiheadAttention(12, 3, add_zero_attn=zero, batch_first=True).double()
    state = {
        "in_proj_weight": packed[:, :3].reshape(3, 3, 12, 4).permute(1, 0, 3, 2).reshape(36, 12),
        "in_proj_bias": values["y.input_bias"].reshape(3, 4, 3).permute(0, 2, 1).flatten(),
        "out_proj.weight": packed[:, 3].reshape(12, 12).T,
        "out_proj.bias": values["y.output_bias"],
    }
    module.load_state_dict(state)
    expected = module(values["q"], values["kv"], values["kv"])[0].detach()
    np.testing.assert_allclose(evaluate(graph, SeededValues(graph))["y"], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "make", "attrs"),
    [
        ("linear", lambda: nn.Linear(50, 6000), {"out_features": 6000}),
        ("conv", lambda: nn.Conv2d(8, 6000, 3, groups=2), {"out_channels": 6000, "kernel": 3, "groups": 2}),
        ("conv_transpose", lambda: nn.ConvTranspose2d(8, 6000, 3), {"out_channels": 6000, "kernel": 3}),
        ("layer_norm", lambda: nn.LayerNorm(50), {}),
        ("batch_norm", lambda: nn.BatchNorm2d(8), {"statistics": "running"}),
        ("embedding", lambda: nn.Embedding(90, 90), {"num_embeddings": 90, "embedding_dim": 90}),
    ],
)
def test_default_initializers_are_torch_nns(layer, make, attrs):
    b = GraphBuilder()
    b.apply(layer, b.input([2, 8, 5, 50], "int64" if layer == "embedding" else "float32"), name="y", **attrs)
    torch.manual_seed(0)
    state = make().state_dict()
    for node in b.build().nodes[1:-1]:
        ours, theirs = node.op.initializer.draw(np.random.default_rng(0), node.op.shape), state[node.name[2:]].numpy()
        assert ours.shape == theirs.shape
        quantiles = [0.05, 0.25, 0.5, 0.75, 0.95]
        np.testing.assert_allclose(*(np.quantile(x, quantiles) for x in (ours, theirs)), atol=0.25 * theirs.std())
