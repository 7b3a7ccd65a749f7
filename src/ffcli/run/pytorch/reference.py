"""A plan's program in one process, with every tensor in one piece and no parallel rule involved."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ffcli.ir.graph import Node
from ffcli.ir.piece import LEFT_OUT, Piece, Region
from ffcli.plan.program import Program
from ffcli.run.pytorch.kernels import Kernels
from ffcli.run.pytorch.microbatches import Microbatches


class Reference:
    """Nodes run on the whole batch, up to any that pools samples; from there on, once for each microbatch."""

    def __init__(
        self, program: Program, microbatches: Microbatches, kernels: Kernels, sources: Mapping[str, torch.Tensor]
    ) -> None:
        self.program, self.microbatches, self.kernels = program, microbatches, kernels
        self._whole = dict(sources)
        #: A tensor for each microbatch, and the dimension that has only its samples.
        self._each: dict[str, tuple[tuple[torch.Tensor, ...], int | None]] = {}
        for node in program.graph.nodes:
            names = [tensor.name for tensor in node.outputs]
            if microbatches.pools(node) or any(name in self._each for name in node.operands):
                read, made = microbatches.read(node), microbatches.made(node)
                runs = [self._run(node, read, made, index) for index in range(microbatches.count)]
                self._each.update(zip(names, zip(zip(*runs, strict=True), made, strict=True), strict=True))
            elif names[0] not in sources:
                results = self._run(node, [None] * len(node.operands), [None] * len(names), 0)
                self._whole.update(zip(names, results, strict=True))

    def tensor(self, name: str, axis: int | None, index: int) -> torch.Tensor:
        """A tensor as one microbatch sees it, with only its samples along `axis`."""
        if name in self._whole:
            return self.microbatches.share(self._whole[name], axis, index)
        tensors, made = self._each[name]
        return self.microbatches.share(tensors[index], None if made == axis else axis, index)

    def _run(self, node: Node, read: list[int | None], made: list[int | None], index: int) -> list[torch.Tensor]:
        operands = [self.tensor(x, axis, index) if x else None for x, axis in zip(node.operands, read, strict=True)]
        outputs = [self._region(tensor.name, axis) for tensor, axis in zip(node.outputs, made, strict=True)]
        return self.kernels.run(node, Piece(list(map(self._region, node.operands, read)), outputs), operands)

    def _region(self, name: str, axis: int | None) -> Region:
        if not name:
            return LEFT_OUT
        shape = self.microbatches.shape(self.program.data[name].shape, axis)
        return Region.whole(shape, self.program.graph.tensors[name].dtype)
