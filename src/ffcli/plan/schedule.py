"""From a ledger and an assignment of nodes to stages, to the time and memory of one training step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ffcli.lazy import Array, np
from ffcli.plan.choices import Choices
from ffcli.plan.entries import Collective, Cost, Setting, Store
from ffcli.plan.ledger import Holding, Ledger
from ffcli.plan.program import FLOAT_BYTES

#: Adam keeps a 32-bit copy of each parameter, and two 32-bit moments.
STATE_BYTES = 12
#: An update reads and writes the state, reads and clears the gradient, and writes the 16-bit weight.
UPDATE_TRAFFIC = 2 * STATE_BYTES + 3 * FLOAT_BYTES


class Estimate(NamedTuple):
    """Where the slowest device's seconds go, and the fullest device's bytes."""

    time: dict[str, float]
    memory: dict[str, float]

    @property
    def step_seconds(self) -> float:
        return sum(self.time.values())

    @property
    def peak_bytes(self) -> int:
        return round(sum(self.memory.values()))


class Transfer(NamedTuple):
    """An activation that one stage sends to another, which sends its gradient back."""

    holding: Holding
    source: int
    target: int

    def collectives(self, on: Setting) -> Iterator[Collective]:
        data = self.holding.data
        elements = on.held(data, self.holding.placement) / data.element_bytes
        yield Collective("send", "pipeline", elements, data.element_bytes, "forward")
        if data.learns:
            yield Collective("send", "pipeline", elements, data.element_bytes, "backward")


class Schedule:
    """Stage s runs on the devices whose place along the pipeline axis is s modulo its size.

    Microbatches go through as in Megatron-LM's one-forward-one-backward schedule.
    """

    def __init__(self, ledger: Ledger, stages: Sequence[int], groups: int, branches: bool) -> None:
        self.ledger, self.stages, self.groups, self.branches = ledger, stages, groups, branches
        stage_of, blocks = np.array(stages), np.array(ledger.program.blocks)
        self.count = int(stage_of.max()) + 1
        self._counts = ledger.counts(stage_of)
        self._rerun = ledger.counts(stage_of, np.array(ledger.program.rerun))
        self._dropped = ledger.counts(stage_of, blocks < blocks[-1])
        self._hosts = (np.arange(self.count) % groups == np.arange(groups)[:, None]).astype(float)
        self._blocks = np.zeros((groups, blocks[-1] + 1), bool)
        self._blocks[stage_of % groups, blocks] = True
        handed_on = list(self._transfers(ledger.crossing(stage_of)))
        self._dependencies = sorted({transfer[1:] for transfer in handed_on})
        #: Those between different devices.
        self.transfers = [transfer for transfer in handed_on if (transfer.source - transfer.target) % groups]
        #: Weights that several groups of devices use, and so each hold, with those groups.
        self.shared = [
            (Store(weight.data, weight.placement), list(hosts))
            for weight in ledger.weights.values()
            if len(weight.readers) > 1 and len(hosts := dict.fromkeys(stages[i] % groups for i in weight.readers)) > 1
        ]

    def totals(self, costs: Array, on: Setting) -> Totals:
        """All that does not depend on recomputation or on the optimizer."""
        by_stage = self._counts @ costs
        sends = np.zeros(self.count)
        known: dict[tuple[object, ...], list[float]] = {}
        for transfer in self.transfers:
            if (key := (transfer.holding.data, transfer.holding.placement)) not in known:
                known[key] = list(map(on.seconds, transfer.collectives(on)))
            for stage, seconds in zip(transfer[1:], known[key], strict=False):
                sends[stage] += seconds
        by_group = self._hosts @ by_stage
        for store, hosts in self.shared:
            cost = store.cost(on)
            by_group[hosts[1:]] += cost
            by_group[hosts, Cost._fields.index("sync")] += sum(map(on.seconds, tied_collectives(store, on)))
        by_block = Cost(*self.ledger.by_block(costs).T)
        buffer = costs[:, Cost._fields.index("buffer")]
        return Totals(
            Cost(*by_stage.T),
            Cost(*(self._rerun @ costs).T),
            Cost(*(self._dropped @ costs).T),
            Cost(*by_group.T),
            sends,
            (self._blocks * (by_block.saved + by_block.scores))[:, :-1].max(1, initial=0),
            (self._blocks * by_block.fetched).max(1),
            ((self._hosts @ self._counts > 0) * buffer).max(1),
        )

    def estimate(self, totals: Totals, choices: Choices, on: Setting) -> Estimate:
        return Estimate(self._time(totals, choices, on), self._memory(totals, choices, on))

    def _time(self, totals: Totals, choices: Choices, on: Setting) -> dict[str, float]:
        stage, again, full = totals.stage, totals.rerun, choices.recompute == "full"
        overlap = on.machine.constants.overlap
        recompute = again.forward if full else stage.attention * (choices.recompute == "selective")
        computing = stage.forward + stage.backward + recompute
        fetches = stage.fetches + again.fetches_again * full
        parts = np.array(
            [
                stage.forward,
                stage.backward,
                recompute,
                stage.collectives + again.collectives_again * full,
                exposed(fetches, computing, overlap),
                exposed(totals.sends, computing, overlap),
            ]
        )
        by_group = parts @ self._hosts.T
        busiest = int(by_group.sum(0).argmax())
        waiting = max(0.0, self._longest_path(parts.sum(0)) - by_group[:, busiest].sum()) / choices.interleave
        # Gradients are complete only in the last microbatch's backward pass, so only that can hide their sync.
        sync = exposed(totals.group.sync, by_group[1] + by_group[2], overlap)
        update = on.launch + updated(totals.group, choices) * UPDATE_TRAFFIC / on.bandwidth
        last = int((sync + update).argmax())
        names = ("forward", "backward", "recomputation", "activation_collectives", "weight_collectives", "stage_sends")
        time = dict(zip(names, (by_group[:, busiest] * on.microbatches).tolist(), strict=True))
        return time | {"bubble": float(waiting), "gradient_sync": float(sync[last]), "optimizer": float(update[last])}

    def _memory(self, totals: Totals, choices: Choices, on: Setting) -> dict[str, float]:
        stage, dropped, group = totals.stage, totals.dropped, totals.group
        kept = stage.saved + stage.scores * (choices.recompute != "selective")
        working = totals.buffer + 2 * totals.fetched  # a block's gathered weights, and the next one's or the gradients
        if choices.recompute == "full":
            kept = kept - dropped.saved - dropped.scores + dropped.checkpoints
            working = working + totals.block
        parts = {
            "weights": group.weights,
            "gradients": group.parameters * FLOAT_BYTES,
            "optimizer": updated(group, choices) * STATE_BYTES,
            "activations": self._hosts @ kept * self._in_flight(choices.interleave, on.microbatches),
            "buffers": working,
        }
        fullest = int(np.argmax(sum(parts.values())))
        return {name: float(sizes[fullest]) for name, sizes in parts.items()}

    def _in_flight(self, interleave: int, microbatches: int) -> Array:
        """How many microbatches' activations each group of devices holds at once."""
        later = self.groups - 1 - np.arange(self.groups)
        if self.branches:
            return min(microbatches, self._longest_path(np.ones(self.count)))
        if interleave == 1:
            return np.minimum(microbatches, later + 1)
        return np.minimum(microbatches, (2 * later + (interleave - 1) * self.groups + 1) / interleave)

    def _longest_path(self, seconds: Array) -> float:
        """How long one microbatch takes to go through the stages and back."""
        if not self.branches:
            return float(seconds.sum())
        finish = seconds.copy()
        for source, target in self._dependencies:
            finish[target] = max(finish[target], finish[source] + seconds[target])
        return float(finish.max())

    def _transfers(self, holdings: Sequence[Holding]) -> Iterator[Transfer]:
        """In a pipeline a tensor is handed on from stage to stage; a branch's goes straight to its readers."""
        stages = self.stages
        for holding in holdings:
            source = stages[holding.maker]
            if self.branches:
                targets = dict.fromkeys(stages[reader] for reader in holding.readers)
                source = min([source, *targets])  # what several branches share is made by the first
                yield from (Transfer(holding, source, target) for target in targets if target != source)
            else:
                yield from (Transfer(holding, s, s + 1) for s in range(source, stages[max(holding.readers)]))


class Totals(NamedTuple):
    """Sums of costs: each is a `Cost` of arrays, by stage or by group of devices."""

    stage: Any
    #: Over the nodes that full recomputation runs again, and over those whose activations it drops.
    rerun: Any
    dropped: Any
    group: Any
    sends: Array
    #: For each group, the most that one block saves, that one block fetches, and that one node holds.
    block: Array
    fetched: Array
    buffer: Array


def exposed(traffic: Array, computing: Array, overlap: float) -> Array:
    """The seconds of traffic that computation does not hide."""
    return traffic - overlap * np.minimum(traffic, computing)


def updated(cost: Cost, choices: Choices) -> Array:
    """The parameters whose optimizer state a device holds."""
    return cost.parameters - cost.replicated * (1 - 1 / choices.data) * choices.shard_optimizer


def tied_collectives(store: Store, on: Setting) -> Iterator[Collective]:
    """Adding up the gradients of a weight that several stages hold."""
    if parameters := store.cost(on).parameters:
        yield Collective("all_reduce", "pipeline", parameters, FLOAT_BYTES, "update")
