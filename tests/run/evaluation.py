"""A graph's numbers, for comparing with an oracle's."""

from dataclasses import replace

from ffcli.run.whole import Run, narrowed


def evaluate(graph, values, wanted=None):
    """The graph's outputs, or the `wanted` tensors, each in its own type."""
    run = Run(replace(graph, outputs=tuple(wanted or graph.outputs)), values)
    for _ in run:
        pass
    return {name: narrowed(run.arrays[name], graph.tensors[name].type.dtype) for name in run.graph.outputs}
