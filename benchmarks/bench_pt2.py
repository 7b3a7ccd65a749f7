"""`infer-shapes` of a 32-layer `.pt2` archive, against a process that only calls `torch.export.load` on it."""

from __future__ import annotations

import subprocess
import sys
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measure import Row, ffcli, process

#: A Llama of 107M parameters, with a symbolic batch and length.
_EXPORT = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    hidden_size=512, intermediate_size=1376, num_hidden_layers=32, num_attention_heads=8, vocab_size=6000)
class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = transformers.LlamaForCausalLM(config)
    def forward(self, ids):
        return self.lm(input_ids=ids, use_cache=False).logits
sizes = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]
program = torch.export.export(Logits().eval(), (torch.zeros(3, 12, dtype=torch.int64),), dynamic_shapes=sizes)
torch.export.save(program, sys.argv[1])
"""


def rows(folder: Path) -> Iterator[Row]:
    if not (find_spec("torch") and find_spec("transformers")):
        return
    path = folder / "llama.pt2"
    subprocess.run([sys.executable, "-W", "ignore", "-c", _EXPORT, path], check=True)
    with zipfile.ZipFile(path) as archive:
        weights = sum(entry.file_size for entry in archive.infolist() if "/weight_" in entry.filename)
    ours = ffcli("infer-shapes", path)
    theirs = process(sys.executable, "-c", "import sys, torch; torch.export.load(sys.argv[1])", path, repeats=1)
    yield Row("torch.export.load / infer-shapes, 32 layers", theirs.seconds, ours.seconds, "s", at_least=3)
    yield Row("infer-shapes' memory / the weights", ours.peak_bytes / 1e6, weights / 1e6, "MB", at_most=0.25)
