"""What trainers need to know of a plan, and the form of the settings for one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph
from ffcli.ops.attention import Attention
from ffcli.ops.experts import Experts
from ffcli.search.adaptation import REPEATED
from ffcli.step.step import Step
from ffcli.step.workload import Workload


@dataclass
class Settings:
    """A trainer's command line. A flag's value is None if it takes none."""

    flags: Mapping[str, object] | None
    env: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: Keys that only this trainer has.
    more: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The entry that `export-placements` prints."""
        flags = self.flags and [f"--{flag}" if x is None else f"--{flag}={x}" for flag, x in self.flags.items()]
        return {"flags": flags, "env": dict(self.env), "notes": self.notes, **self.more}


class Job:
    """A plan in the terms of those who train transformers."""

    def __init__(self, plan: Graph, step: Step) -> None:
        record = thaw(plan.plan)
        model = step.model
        self.step, self.choices, self.workload = step, step.choices, Workload.parse(record.get("workload", {}))
        self.devices = self.choices.pipeline * self.choices.replicas * self.choices.tensor
        self.devices_per_node: int = record.get("machine", {}).get("devices_per_node") or self.devices
        self.batch, self.microbatches = model.batch.size, step.microbatches
        self.has_tied_stages = bool(step.pipeline.tied_weights)

        attention = [node_id for node_id, node in enumerate(model.nodes) if isinstance(node.op, Attention)]
        self.is_transformer = bool(attention) and model.is_transformer
        self.heads = self.key_heads = self.length = 1
        if attention:
            query, key = model.operands[attention[0]][:2]
            if (maker := model.graph.producers[key]).name.endswith(REPEATED):
                key = maker.operands[0]
            self.heads, self.length = model.info[query].shape[-3:-1]
            self.key_heads = model.info[key].shape[-3]

        stage_of = step.pipeline.stage_of_node
        #: How many layers each stage has, and whether any layer is in two.
        self.layers = [0] * self.choices.pipeline * self.choices.interleave
        self.cuts_layers = False
        for block in model.layers if self.is_transformer and not self.choices.branches else ():
            node_ids = range(model.bounds[block], model.bounds[block + 1])
            stages = {
                stage_of(node_id) for node_id in node_ids if model.kinds[node_id].macs and model.kinds[node_id].is_layer
            }
            self.layers[min(stages, default=stage_of(node_ids[-1]))] += 1
            self.cuts_layers |= len(stages) > 1

        experts = [node_id for node_id, node in enumerate(model.nodes) if isinstance(node.op, Experts)]
        self.has_experts = bool(experts)
        #: Whether the tensor axis slices each expert's features.
        self.slices_experts = any(any(step.sharding.nodes[node_id].inputs[3].shard[1:]) for node_id in experts)
        tables = [model.weights[x] for x in model.weights if len(model.info[x].shape) == 2 and x in model.readers]
        #: The shape of the first matrix, which in a language model is the vocabulary by the hidden size.
        self.embedding = tables[0].outputs[0].shape if tables else ()

    @property
    def shard_group(self) -> int:
        """The devices over which weights or optimizer state are sharded."""
        return (self.choices.shard_group or self.choices.replicas) if self.choices.shard_optimizer else 1

    def obstacles(self) -> list[str]:
        """Why no trainer can run the plan."""
        if self.choices.branches:
            return ["The plan runs branches side by side, which is not a pipeline. Plan with `--pin branches=false`."]
        if self.choices.mixed and self.choices.tensor > 1:
            return ["The plan uses its tensor axis freely. Plan with `--pin mixed=false` for plain tensor parallelism."]
        return []

    def layer_obstacles(self, *, copies_key_heads: bool) -> Iterator[str]:
        """What stands in the way of a trainer that has its own transformer, cut by heads and by layers."""
        choices = self.choices
        if not self.is_transformer:
            yield "It trains its own transformers, and this model is none. `ffcli.apply_plan` takes any module."
            return
        if self.cuts_layers:
            fewer = max(
                count
                for count in range(1, choices.pipeline + 1)
                if choices.pipeline % count == 0 and count <= sum(self.layers)
            )
            yield f"The plan's stages end within layers. Plan with `--pin pipeline={fewer} --pin interleave=1`."
        yield from self.head_obstacles(copies_key_heads=copies_key_heads)

    def head_obstacles(self, *, copies_key_heads: bool) -> Iterator[str]:
        """What stands in the way of a trainer that slices attention by whole heads and the sequence evenly."""
        tensor, context = self.choices.tensor, self.choices.context

        def divides(degree: int) -> bool:
            may_copy = copies_key_heads and degree % self.key_heads == 0
            return self.heads % degree == 0 and (self.key_heads % degree == 0 or may_copy)

        heads = f"{self.heads} heads and {self.key_heads} key heads"
        if not divides(tensor):
            best = max(degree for degree in range(1, tensor) if tensor % degree == 0 and divides(degree))
            yield f"It cannot slice {heads} {tensor} ways. Plan with `--pin tensor={best}`."
        elif self.choices.context_style == "ulysses" and self.key_heads % (tensor * context):
            yield f"Ulysses cannot slice {heads} {tensor * context} ways. Plan with `--pin context_style=ring`."
        if self.choices.context_style == "ring" and self.length % (2 * context):
            yield f"It cannot cut {self.length} tokens into {2 * context} equal parts. Plan with `--pin context=1`."

    def fsdp_obstacles(self) -> Iterator[str]:
        """What stands in the way of a trainer whose FSDP always shards over the whole context axis."""
        if self.choices.shard_optimizer and self.shard_group % self.choices.context:
            yield f"It shards over the whole context axis. Plan with `--pin shard_group={self.choices.replicas}`."

    def fsdp_degrees(self) -> tuple[int, int]:
        """The data-parallel degrees that such a trainer replicates and shards over."""
        shards = max(1, self.shard_group // self.choices.context)
        return self.choices.data // shards, shards

    def notes(self, stack: str) -> list[str]:
        """Notes that hold for any trainer whose code is that of this stack."""
        if self.workload.stack == stack:
            return []
        return [f"The plan was priced for the {self.workload.stack} stack. `--stack {stack}` prices this trainer's."]
