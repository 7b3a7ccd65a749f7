"""PyTorch as the judge: a module's own outputs against the NumPy run of its graph."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ffcli.builder.binding import bind
from ffcli.formats.pytorch.modules import array_of
from ffcli.ir.dim import Expr
from tests.run.evaluation import evaluate


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def dynamic_axes(first, second):
    """The sizes that differ between two sets of inputs."""
    return [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size != y.shape[axis]}
        for x, y in zip(first, second, strict=True)
    ]


def outputs_of(graph, inputs):
    """What the graph gives for these inputs, with its symbols bound to their sizes."""
    placeholders = [node.outputs[0] for node in graph.nodes if node.op.name == "input"]
    sizes, arrays = {}, dict(graph.values)
    for placeholder, x in zip(placeholders, inputs, strict=True):
        arrays[placeholder.name] = array_of(x)
        for size, found in zip(placeholder.shape, x.shape, strict=True):
            if isinstance(size, Expr) and size.text.isidentifier():
                sizes[size.text] = found
    found = evaluate(bind(graph, sizes), arrays)
    return [found[name] for name in graph.outputs]


def assert_same_outputs(graph, module, inputs, tolerance=1e-4):
    found = outputs_of(graph, inputs)
    with torch.no_grad():
        expected = tree_leaves(module(*(x.clone() for x in inputs)))
    for name, ours, theirs in zip(graph.outputs, found, expected, strict=True):
        assert (graph.tensors[name].dtype, ours.shape) == (str(theirs.dtype).removeprefix("torch."), theirs.shape), name
        wanted = array_of(theirs).astype(ours.dtype)
        np.testing.assert_allclose(ours * 1, wanted * 1, rtol=tolerance, atol=tolerance, err_msg=name)
