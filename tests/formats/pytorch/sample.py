"""Makes `sample.pt2`, a real archive for the tests that run without PyTorch: `python -m tests.formats.pytorch.sample`.

Beside what `torch.export.save` writes, it holds an input of other sizes and the module's outputs for that.
"""

import io
import json
import zipfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(10, 4)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Conv1d(4, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.ReLU(True))])
        self.head = nn.Linear(4, 10)
        self.head.weight = self.tokens.weight
        self.head.bias.requires_grad_(False)
        self.spare = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        self.register_buffer("positions", torch.randn(4, 300).T, persistent=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        x[:, 0, :2] *= torch.tensor([2.0, 3.0])
        with torch.no_grad():
            scale = x.abs().amax(-1, keepdim=True)
        x = self.blocks[0]((x / scale).mT).mT
        q, k = x.chunk(2, -1)
        return self.head(x), F.scaled_dot_product_attention(q, k, k).reshape(ids.shape[0], -1)


def without_stacks(fields):
    return {key: value for key, value in fields.items() if key not in ("stack_trace", "from_node", "torch_fn")}


if __name__ == "__main__":
    torch.manual_seed(0)
    module, ids, saved = Sample().eval(), torch.randint(10, (2, 7)), io.BytesIO()
    sizes = {"ids": {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}}
    program = torch.export.export(module, (torch.randint(10, (3, 12)),), dynamic_shapes=sizes)
    expected = {"ids": ids.tolist(), "outputs": [y.tolist() for y in module(ids)]}
    torch.export.save(program, saved, extra_files={"expected.json": json.dumps(expected)})
    path = Path(__file__).with_suffix(".pt2")
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("models/model.json"):
                data = json.dumps(json.loads(data, object_hook=without_stacks))
            target.writestr(name, data)
