"""Real exports from both of PyTorch's exporters have the parameters of their module."""

import warnings

import pytest

import ffcli
from ffcli.analysis.summary import summarize

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow


class Gated(nn.Module):
    """Learned scalars beside literals, and norms with weights beside norms with none."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, bias=False)
        self.plain = nn.Sequential(nn.GroupNorm(2, 4, affine=False), nn.InstanceNorm2d(4))
        self.norms = nn.Sequential(nn.LayerNorm(6, elementwise_affine=False), nn.LayerNorm(6, bias=False))
        self.alpha, self.logit_scale = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(1.0))
        self.gamma, self.beta = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(1))
        self.head = nn.Linear(6, 5)
        for parameter in self.parameters():  # exporters merge tensors that are equal
            nn.init.normal_(parameter)

    def forward(self, x):
        x = self.norms(self.plain(self.conv(x / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)))) * self.alpha
        x = x.tanh() * self.logit_scale.exp() + self.gamma.view(1, 4, 1, 1)
        return self.head(x.sin() * self.beta.view(1, 1, 1, 1) + torch.arange(6.0)) * 0.7


@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": False},
        {"dynamo": False, "keep_initializers_as_inputs": True},
        {"dynamo": False, "do_constant_folding": False, "opset_version": 11},
        {"dynamo": True},
        {"dynamo": True, "optimize": False, "keep_initializers_as_inputs": True},
    ],
    ids=str,
)
def test_an_export_has_the_parameters_and_inputs_of_its_module(tmp_path, options):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    module, path = Gated().eval(), tmp_path / "gated.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.randn(2, 3, 8, 8),), path, input_names=["x"], verbose=False, **options)
    graph = ffcli.load(path)
    assert summarize(graph).total.parameters.value == sum(p.numel() for p in module.parameters())
    assert [node.name for node in graph.nodes if node.op.name == "input"] == ["x"]
