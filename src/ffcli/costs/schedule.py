"""From the costs of segments to the time and the peak memory of a whole step.

Microbatches go through the stages in the one-forward-one-backward order (1F1B), interleaved where a host has several
stages (Narayanan et al., 2021). They are counted, not unrolled:

- **Time.** The busiest host runs every microbatch. It also waits while one microbatch goes through all the other
  stages, which is the bubble, and interleaving divides that. Then gradients are reduced and weights updated.
- **Memory.** A host keeps the saved activations of every microbatch in flight. On top of those, one microbatch goes
  forward and back through a stage's segments, and the peak is the most that is live anywhere along that walk.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ffcli.costs.blocks import BlockCost, Live
from ffcli.costs.hardware import Hardware
from ffcli.costs.state import StateCost
from ffcli.step.choices import Choices
from ffcli.step.segments import Host, Pipeline

Runs = tuple[tuple[int, int], ...]


class StepTime(NamedTuple):
    """Where the busiest device's seconds go: the `time` of a plan."""

    forward: float
    backward: float
    recomputation: float
    loss: float
    activation_collectives: float
    weight_collectives: float
    stage_sends: float
    bubble: float
    gradient_sync: float
    optimizer: float


class StepMemory(NamedTuple):
    """What is live on a device at one moment: the `memory` of a plan."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    loss: float
    gathered_weights: float
    buffers: float


class Peak(NamedTuple):
    """The fullest moment of a device."""

    bytes: float
    memory: StepMemory
    #: The place along the pipeline axis, which of its stages is running, and which segment of that stage.
    host: int
    stage: int
    segment: int
    phase: str
    #: The running node, as it is called in the first segment of its kind. None for the loss and for the update.
    node: str | None


class HostTime(NamedTuple):
    """One host's seconds for one microbatch, and then for what it does once a step."""

    forward: float
    backward: float
    recomputation: float
    loss: float
    activation_collectives: float
    weight_collectives: float
    stage_sends: float
    gradient_sync: float
    optimizer: float

    @property
    def microbatch(self) -> float:
        return sum(self[:7])


class Schedule:
    """A step, priced. `blocks` and `states` have an entry for each kind of segment.

    `tied` has the cost of each weight that several hosts hold, by a kind that reads it and its place in that kind.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        blocks: Sequence[BlockCost],
        states: Sequence[StateCost],
        tied: Mapping[tuple[int, int], StateCost],
        choices: Choices,
        hardware: Hardware,
    ) -> None:
        self.pipeline, self.blocks, self.states, self.tied = pipeline, blocks, states, tied
        self.choices, self.hardware = choices, hardware
        self.microbatches = choices.microbatches(pipeline.partition.model.batch.size)
        self._stride = choices.replicas * choices.tensor

    def time(self) -> StepTime:
        """The step's time, by cause."""
        busiest = last = None
        through_all = 0.0
        for place, count in self.pipeline.distinct_hosts:
            host = self.host_time(self.pipeline.hosts[place])
            through_all += count * host.microbatch
            if busiest is None or host.microbatch > busiest.microbatch:
                busiest = host
            if last is None or host.gradient_sync + host.optimizer > last.gradient_sync + last.optimizer:
                last = host
        assert busiest is not None and last is not None
        if self.pipeline.branches:
            through_all = self._longest_path(
                [self.host_time(Host((runs,), (), ())).microbatch for runs in self.pipeline.stages]
            )
            through_all += busiest.stage_sends
        count = self.microbatches
        return StepTime(
            forward=count * busiest.forward,
            backward=count * busiest.backward,
            recomputation=count * busiest.recomputation,
            loss=count * busiest.loss,
            activation_collectives=count * busiest.activation_collectives,
            weight_collectives=count * busiest.weight_collectives,
            stage_sends=count * busiest.stage_sends,
            bubble=max(0.0, through_all - busiest.microbatch) / self.choices.interleave,
            gradient_sync=last.gradient_sync,
            optimizer=last.optimizer + self.hardware.step_seconds,
        )

    def host_time(self, host: Host) -> HostTime:
        """The seconds of one host."""
        forward = backward = recompute = loss = collectives = 0.0
        fetching = refetching = reduction = gathering = update = 0.0
        segments = 0
        for runs in host.stages:
            for kind, count in runs:
                block, state = self.blocks[kind], self.states[kind]
                segments += count
                forward += count * block.forward
                backward += count * (block.backward + (state.accumulating if self.microbatches > 1 else state.casting))
                recompute += count * block.recompute
                loss += count * block.loss
                collectives += count * (block.forward_collectives + block.backward_collectives)
                fetching += count * state.forward_traffic
                refetching += count * state.backward_traffic
                reduction += count * state.reduction
                gathering += count * state.gathering
                update += count * state.update

        exposed, network = self.hardware.exposed, self.hardware.network
        tying = 0.0
        for kind, place, is_counted in host.tied:
            state = self.tied[kind, place]
            if not is_counted:
                reduction, gathering, update = (
                    reduction + state.reduction,
                    gathering + state.gathering,
                    update + state.update,
                )
            if state.gradients:
                tying += network.seconds("all_reduce", state.gradients, 2, self._stride * (self.pipeline.width // 2))
        sends = 0.0
        for (kind, output, is_backward), count in host.sends:
            size, has_gradient = self.blocks[kind].outputs[output]
            if has_gradient or not is_backward:
                sends += count * network.seconds("send", size, self.pipeline.width, self._stride)

        # A segment's traffic runs beside its neighbour's computation, so the first to run has nothing to hide behind.
        share = 1 - 1 / segments if segments else 0.0
        going, returning = share * forward, share * (backward + recompute)
        return HostTime(
            forward=forward,
            backward=backward,
            recomputation=recompute,
            loss=loss,
            activation_collectives=collectives,
            weight_collectives=exposed(fetching, going) + exposed(refetching, returning),
            stage_sends=exposed(sends, forward + backward),
            gradient_sync=exposed(reduction, returning) + exposed(gathering, going) + tying,
            optimizer=update,
        )

    def least_bytes(self) -> float:
        """A quick lower bound on the peak: the first host's weights and state, and what it saves."""
        host = self.pipeline.hosts[0]
        total = 0.0
        for in_flight, runs in zip(self.in_flight(0), host.stages, strict=True):
            for kind, count in runs:
                state = self.states[kind]
                lasting = state.weights + state.optimizer + (0.0 if self._makes_gradients_anew else state.gradients)
                total += count * (lasting + in_flight * self.blocks[kind].saved.total)
        return total

    def peak(self) -> Peak:
        """The fullest moment of the fullest device."""
        peaks = (self.host_peak(place) for place, _ in self.pipeline.distinct_hosts)
        return max(peaks, key=lambda peak: peak.bytes)

    def host_peak(self, place: int) -> Peak:
        """The fullest moment of the host at one place along the pipeline axis."""
        host = self.pipeline.hosts[place]
        lasting = self.lasting(host)
        best = Peak(sum(lasting), lasting, place, place, 0, "update", None)
        around = self._around(place, lasting)
        for runs in dict.fromkeys(host.stages):
            extra, moment = max(self._moments(runs), key=lambda found: found[0])
            own = self._saved(runs)
            if sum(around) - own + extra > best.bytes:
                stage = place + self.pipeline.width * host.stages.index(runs)
                memory = moment.added_to(around._replace(activations=around.activations - own))
                best = Peak(sum(memory), memory, place, stage, moment.segment, moment.phase, moment.live.node)
        return best

    def lasting(self, host: Host) -> StepMemory:
        """What a host keeps from step to step, with all its gradients."""
        weights = gradients = optimizer = 0.0
        workspaces: dict[tuple[float, float], float] = {}
        counted = [(self.tied[kind, place], 1) for kind, place, is_counted in host.tied if not is_counted]
        for runs in host.stages:
            for kind, count in runs:
                counted.append((self.states[kind], count))
                workspaces |= self.blocks[kind].workspaces
        for state, count in counted:
            weights += count * state.weights
            gradients += count * state.gradients
            optimizer += count * state.optimizer
        return StepMemory(weights, gradients, optimizer, 0.0, 0.0, 0.0, sum(workspaces.values()))

    def in_flight(self, place: int) -> list[int]:
        """For each of a host's stages, how many microbatches it has run forward and not yet backward, at most."""
        width, stages = self.pipeline.width, len(self.pipeline.hosts[place].stages)
        later = width - 1 - place
        if self.pipeline.branches:
            return [min(self.microbatches, round(self._longest_path([1.0] * self.pipeline.stage_count)))] * stages
        if self.choices.interleave == 1:
            return [min(self.microbatches, later + 1)] * stages
        # It warms up with `width` microbatches of each stage in turn, and goes round again if there is time.
        warm_up = min(2 * later + (stages - 1) * width + 1, self.microbatches * stages)
        rounds, rest = divmod(warm_up, stages * width)
        return [rounds * width + min(width, max(0, rest - stage * width)) for stage in range(stages)]

    def walk(self, stage: int) -> list[tuple[Moment, StepMemory]]:
        """What is live at the peak of each of a stage's segments, forward and then backward, in its fullest microbatch."""
        place, runs = stage % self.pipeline.width, self.pipeline.stages[stage]
        around = self._around(place, self.lasting(self.pipeline.hosts[place]))
        around = around._replace(activations=around.activations - self._saved(runs))
        one_by_one = tuple((kind, 1) for kind, count in runs for _ in range(count))
        moments = [moment for _, moment in self._moments(one_by_one)]
        return [(moment, moment.added_to(around)) for moment in moments[::2] + moments[::-2]]

    def _around(self, place: int, lasting: StepMemory) -> StepMemory:
        """What a host holds with all its microbatches in flight, between two passes."""
        stages = zip(self.in_flight(place), self.pipeline.hosts[place].stages, strict=True)
        held = sum([count * self._saved(runs) for count, runs in stages])
        return lasting._replace(activations=held, gradients=0.0 if self._makes_gradients_anew else lasting.gradients)

    @property
    def _makes_gradients_anew(self) -> bool:
        """Whether a gradient exists only from its backward kernel on, as in PyTorch with one microbatch."""
        return self.microbatches == 1 and not self.hardware.stack.accumulates_in_place

    def _saved(self, runs: Runs) -> float:
        return sum([count * self.blocks[kind].saved.total for kind, count in runs])

    def _moments(self, runs: Runs) -> Iterator[tuple[float, Moment]]:
        """The moments that may be a stage's peak, each with its bytes. Within a run, those are at its ends."""
        anew = self._makes_gradients_anew
        to_come = sum([count * self.states[kind].gradients for kind, count in runs]) if anew else 0.0
        before, segment = 0.0, 0
        for index, (kind, count) in enumerate(runs):
            block, state = self.blocks[kind], self.states[kind]
            saved, made = block.saved.total, state.gradients if anew else 0.0
            for offset in (0, count - 1) if count > 1 else (0,):
                # FSDP has this segment's weights and prefetches the next to run, and is still reducing the last.
                earlier = state if offset else self.states[runs[index - 1][0]] if index else None
                later = (
                    state if offset < count - 1 else self.states[runs[index + 1][0]] if index + 1 < len(runs) else None
                )
                held = before + offset * saved
                gathered = state.gathered + (later.gathered if later else 0.0)
                yield (
                    held + gathered + block.forward_peak.total,
                    Moment(segment + offset, "forward", block.forward_peak, held, 0.0, gathered),
                )
                gathered = state.gathered + (earlier.gathered if earlier else 0.0)
                gradients = to_come - (offset + 1) * made + (later.reducing if later else 0.0)
                yield (
                    held + gathered + gradients + block.backward_peak.total,
                    Moment(segment + offset, "backward", block.backward_peak, held, gradients, gathered),
                )
            before, to_come, segment = before + count * saved, to_come - count * made, segment + count

    def _longest_path(self, seconds: Sequence[float]) -> float:
        """How long one microbatch takes through stages that run side by side where they can."""
        finish = list(seconds)
        for source, target in sorted({(transfer.source, transfer.target) for transfer in self.pipeline.transfers}):
            finish[target] = max(finish[target], finish[source] + seconds[target])
        return max(finish)


class Moment(NamedTuple):
    """The peak of one segment in one pass, and what else its stage then holds for that microbatch."""

    segment: int
    phase: str
    live: Live
    #: What earlier segments saved, the gradients of later ones, and gathered weights.
    saved: float
    gradients: float
    gathered: float

    def added_to(self, memory: StepMemory) -> StepMemory:
        """With what is live besides."""
        live = self.live
        return memory._replace(
            gradients=memory.gradients + self.gradients + live.gradients,
            activations=memory.activations + self.saved + live.activations,
            loss=live.loss,
            gathered_weights=self.gathered,
            buffers=memory.buffers + live.buffers,
        )
