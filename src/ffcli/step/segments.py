"""Cutting a model into segments, and dealing those out to pipeline stages.

A *segment* is the nodes that lie in one block and one stage; mostly that is a whole block, such as a layer. It is the
unit of lowering, of recomputation and of gathering weights. Segments that must cost the same have the same *kind*,
and only the first of each kind is lowered.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ffcli.step.model import Model


class Segment(NamedTuple):
    """Some nodes, by their ids, and the tensors that cross their border."""

    nodes: tuple[int, ...]
    #: The tensors that it reads from earlier segments and from sources other than weights.
    inputs: tuple[str, ...]
    #: The tensors that later segments read.
    outputs: tuple[str, ...]
    #: The inputs whose memory counts here. The rest are counted by an earlier reader, or by their maker.
    own_inputs: frozenset[str]
    #: The outputs that outlive the next segment, as skip connections do. Their memory counts here.
    lasting_outputs: frozenset[str]
    weights: tuple[str, ...]
    #: The weights that no later segment reads. Their storage counts here.
    own_weights: frozenset[str]
    #: Whether full recomputation applies. Not to the last, whose backward pass follows its forward pass at once.
    is_recomputable: bool


class Partition:
    """A model's segments, in order. Nodes with equal `labels` must have equal kinds and layouts."""

    def __init__(self, model: Model, groups: Sequence[Sequence[int]], labels: Sequence[Hashable]) -> None:
        self.model = model
        #: The segment of each node.
        self.segment_of = [0] * len(model.nodes)
        for number, node_ids in enumerate(groups):
            for node_id in node_ids:
                self.segment_of[node_id] = number
        self.segments = [self._segment(number, node_ids) for number, node_ids in enumerate(groups)]
        numbers: dict[Hashable, int] = {}
        #: The kind of each segment, and the first segment of each kind.
        self.kinds: list[int] = []
        self.examples: list[Segment] = []
        #: For each kind, a number that is the same for kinds which differ only in the nodes that make their inputs.
        self.structures: list[int] = []
        structures: dict[Hashable, int] = {}
        for segment in self.segments:
            structure = structures.setdefault(self._structure(segment, labels), len(structures))
            makers = [model.makers.get(name) for name in segment.inputs]
            key = structure, *(maker and (labels[maker[0]], maker[1]) for maker in makers)
            self.kinds.append(numbers.setdefault(key, len(numbers)))
            if len(numbers) > len(self.examples):
                self.examples.append(segment)
                self.structures.append(structure)
        #: How many segments there are of each kind.
        self.counts = [count for _, count in sorted(Counter(self.kinds).items())]

    @classmethod
    def by_stages(cls, model: Model, stages: Sequence[int], labels: Sequence[Hashable]) -> Partition:
        """The segments that these stages, one for each node, cut the blocks into."""
        groups: dict[tuple[int, int], list[int]] = {}
        for node_id, key in enumerate(zip(stages, model.blocks, strict=True)):
            groups.setdefault(key, []).append(node_id)
        return cls(model, [groups[key] for key in sorted(groups)], labels)

    def counterparts(self, number: int) -> dict[str, str]:
        """For each node of the first segment of its kind, by name, the node that has its place in this segment."""
        nodes = self.model.nodes
        pairs = zip(self.examples[self.kinds[number]].nodes, self.segments[number].nodes, strict=True)
        return {nodes[twin].name: nodes[node_id].name for twin, node_id in pairs}

    def reading_segments(self, name: str) -> list[int]:
        """The segments that read a tensor, in order."""
        return sorted({self.segment_of[node_id] for node_id, _ in self.model.readers.get(name, ())})

    def _segment(self, number: int, node_ids: Sequence[int]) -> Segment:
        model = self.model
        inputs: dict[str, None] = {}
        weights: dict[str, None] = {}
        outputs, lasting = [], set()
        for node_id in node_ids:
            for name in model.operands[node_id]:
                maker = model.makers.get(name)
                if name in model.weights:
                    weights[name] = None
                elif name and (maker is None or self.segment_of[maker[0]] != number):
                    inputs[name] = None
            for tensor in model.nodes[node_id].outputs:
                last = max(
                    [self.segment_of[reader] for reader, _ in model.readers.get(tensor.name, ())], default=number
                )
                if last > number:
                    outputs.append(tensor.name)
                if last > number + 1:
                    lasting.add(tensor.name)
        own_inputs = {name for name in inputs if self._is_counted_in(name, number)}
        own_weights = {name for name in weights if self.reading_segments(name)[-1] == number}
        is_last = model.blocks[node_ids[0]] == model.blocks[-1]
        return Segment(
            tuple(node_ids),
            tuple(inputs),
            tuple(outputs),
            frozenset(own_inputs),
            frozenset(lasting),
            tuple(weights),
            frozenset(own_weights),
            not is_last,
        )

    def _is_counted_in(self, name: str, number: int) -> bool:
        maker = self.model.makers.get(name)
        readers = self.model.readers[name]
        if maker is None:
            return self.segment_of[readers[0][0]] == number
        made_in = self.segment_of[maker[0]]
        return made_in == number - 1 and self.segment_of[readers[-1][0]] <= number

    def _structure(self, segment: Segment, labels: Sequence[Hashable]) -> Hashable:
        model = self.model
        results = set(model.results.values())
        inputs = []
        for name in segment.inputs:
            maker = model.makers.get(name)
            inputs.append((maker and model.kinds[maker[0]].saves_output, name in segment.own_inputs))
        outputs = []
        for node_id in segment.nodes:
            for index, tensor in enumerate(model.nodes[node_id].outputs):
                name = tensor.name
                if name in results or name in segment.outputs:
                    role = name if name in results else name in segment.lasting_outputs
                    outputs.append((node_id - segment.nodes[0], index, role))
        shared = [(name, name in segment.own_weights) for name in segment.weights if len(model.readers[name]) > 1]
        wiring = model.signature(segment.nodes, labels)
        holds_unused = segment.nodes[0] == 0 and bool(model.unused_weights)
        return wiring, tuple(inputs), tuple(outputs), tuple(shared), segment.is_recomputable, holds_unused


class Transfer(NamedTuple):
    """A tensor that one stage sends to another, which sends its gradient back."""

    name: str
    source: int
    target: int
    #: The kind of the segment that makes it, and which of that segment's outputs it is.
    kind: int
    output: int


class RankWork(NamedTuple):
    """What one pipeline rank runs. A rank is the devices that have one coordinate along the pipeline axis."""

    #: For each of its stages, the runs of like segments: a kind and a count.
    stages: tuple[tuple[tuple[int, int], ...], ...]
    #: How many tensors it sends for each microbatch, by their maker's kind, their output, and whether it is backward.
    sends: tuple[tuple[tuple[int, int, bool], int], ...]
    #: The weights that other ranks hold too: a kind that reads one, its index among that kind's weights, and
    #: whether its storage is counted by a segment of this rank.
    tied: tuple[tuple[int, int, bool], ...]


class Pipeline:
    """Segments dealt out to stages. Stage s runs on rank s modulo `degree`, so with interleaving a rank has several."""

    def __init__(self, partition: Partition, stage_of: Sequence[int], degree: int, branches: bool) -> None:
        self.partition, self.degree, self.branches = partition, degree, branches
        #: The stage of each segment.
        self.stage_of = stage_of
        self.stage_count = max(stage_of) + 1

    def stage_of_node(self, node_id: int) -> int:
        """The stage that runs one of the model's nodes."""
        return self.stage_of[self.partition.segment_of[node_id]]

    @cached_property
    def transfers(self) -> list[Transfer]:
        """In a chain a tensor is handed on from stage to stage. A branch's goes straight to its readers."""
        partition, found = self.partition, []
        for number, segment in enumerate(partition.segments if self.stage_count > 1 else ()):
            source = self.stage_of[number]
            for index, name in enumerate(segment.outputs):
                targets = sorted({self.stage_of[reader] for reader in partition.reading_segments(name)} - {source})
                if self.branches:
                    pairs = [(source, target) for target in targets]
                else:
                    pairs = [(stage, stage + 1) for stage in range(source, max(targets, default=source))]
                found += [Transfer(name, *pair, partition.kinds[number], index) for pair in pairs]
        return found

    @cached_property
    def tied_weights(self) -> dict[str, list[int]]:
        """The weights that several ranks read, and so each hold, with the segments that read them."""
        partition, tied = self.partition, {}
        for name in partition.model.shared_weights if self.degree > 1 else ():
            readers = partition.reading_segments(name)
            if len({self.stage_of[reader] % self.degree for reader in readers}) > 1:
                tied[name] = readers
        return tied

    @cached_property
    def stages(self) -> list[tuple[tuple[int, int], ...]]:
        """For each stage, the runs of like segments."""
        kinds: list[list[int]] = [[] for _ in range(self.stage_count)]
        for kind, stage in zip(self.partition.kinds, self.stage_of, strict=True):
            kinds[stage].append(kind)
        return [tuple((kind, len(list(run))) for kind, run in groupby(stage)) for stage in kinds]

    @cached_property
    def ranks(self) -> list[RankWork]:
        sends: list[Counter[tuple[int, int, bool]]] = [Counter() for _ in range(self.degree)]
        for transfer in self.transfers:
            if (transfer.source - transfer.target) % self.degree:
                sends[transfer.source % self.degree][transfer.kind, transfer.output, False] += 1
                sends[transfer.target % self.degree][transfer.kind, transfer.output, True] += 1
        tied: list[list[tuple[int, int, bool]]] = [[] for _ in range(self.degree)]
        for name, readers in self.tied_weights.items():
            last_on_rank = {self.stage_of[reader] % self.degree: reader for reader in readers}
            for rank, reader in last_on_rank.items():
                index = self.partition.segments[reader].weights.index(name)
                tied[rank].append((self.partition.kinds[reader], index, reader == readers[-1]))
        return [
            RankWork(tuple(self.stages[rank :: self.degree]), tuple(sends[rank].items()), tuple(tied[rank]))
            for rank in range(self.degree)
        ]

    @cached_property
    def distinct_ranks(self) -> list[tuple[int, int]]:
        """Of each set of ranks with the same work, the first and their number.

        The first is the fullest, because it has most microbatches in flight.
        """
        alike: dict[RankWork, list[int]] = {}
        for rank, work in enumerate(self.ranks):
            alike.setdefault(work, []).append(rank)
        return [(ranks[0], len(ranks)) for ranks in alike.values()]
