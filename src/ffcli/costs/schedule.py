"""From the costs of segments to the time and the peak memory of a whole step.

Microbatches go through the stages in the one-forward-one-backward order (1F1B), interleaved where a rank has several
stages (Narayanan et al., 2021). They are counted, not unrolled:

- **Time.** The busiest rank runs every microbatch. It also waits while one microbatch goes through all the other
  stages, which is the bubble, and interleaving divides that. Then gradients are reduced and weights updated.
- **Memory.** A rank keeps the saved activations of every microbatch in flight. On top of those, one microbatch goes
  forward and back through a stage's segments, and the peak is the most that is live anywhere along that walk.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.costs.segments import Live, SegmentCost
from ffcli.costs.state import StateCost
from ffcli.step.choices import Choices
from ffcli.step.segments import Pipeline, RankWork

#: A stage's segments in order, as runs of like ones: each is a kind of segment, and how many follow each other.
Runs = tuple[tuple[int, int], ...]

_NO_STATE = StateCost(*[0.0] * len(StateCost._fields))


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
    #: The pipeline rank, the stage that it is running, and which segment of that stage.
    rank: int
    stage: int
    segment: int
    phase: str
    #: The running node, as it is called in the first segment of its kind. None for the loss and for the update.
    node: str | None


class RankTime(NamedTuple):
    """One rank's seconds for one microbatch, and then for what it does once a step."""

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
        """The seconds that one microbatch takes."""
        computing = self.forward + self.backward + self.recomputation + self.loss
        return computing + self.activation_collectives + self.weight_collectives + self.stage_sends


class Schedule:
    """A step, priced. `segments` and `states` have an entry for each kind of segment.

    `tied` has the cost of each weight that several ranks hold, by a kind that reads it and its index among
    that kind's parameters.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        segments: Sequence[SegmentCost],
        states: Sequence[StateCost],
        tied: Mapping[tuple[int, int], StateCost],
        choices: Choices,
        hardware: Hardware,
    ) -> None:
        self.pipeline, self.segments, self.states, self.tied = pipeline, segments, states, tied
        self.choices, self.hardware = choices, hardware
        self.microbatches = choices.microbatches(pipeline.partition.model.batch.size)
        self._stride = choices.stage_devices

    def time(self) -> StepTime:
        """The step's time, by cause."""
        times, through_all = [], 0.0
        for rank, count in self.pipeline.distinct_ranks:
            times.append(self.rank_time(self.pipeline.ranks[rank]))
            through_all += count * times[-1].microbatch
        busiest = max(times, key=lambda time: time.microbatch)
        last = max(times, key=lambda time: time.gradient_sync + time.optimizer)
        if self.pipeline.branches:
            through_all = self._longest_path(
                [self.rank_time(RankWork((runs,), (), ())).microbatch for runs in self.pipeline.stages]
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

    def rank_time(self, work: RankWork) -> RankTime:
        """The seconds of one rank."""
        forward = backward = recompute = loss = collectives = 0.0
        fetching = refetching = reduction = gathering = update = 0.0
        segment_count = 0
        for runs in work.stages:
            for kind, count in runs:
                cost, state = self.segments[kind], self.states[kind]
                segment_count += count
                forward += count * cost.forward
                backward += count * (cost.backward + (state.accumulating if self.microbatches > 1 else state.casting))
                recompute += count * cost.recompute
                loss += count * cost.loss
                collectives += count * (cost.forward_collectives + cost.backward_collectives)
                fetching += count * state.forward_traffic
                refetching += count * state.backward_traffic
                reduction += count * state.reduction
                gathering += count * state.gathering
                update += count * state.update

        exposed, network = self.hardware.exposed, self.hardware.network
        tying = 0.0
        for kind, index, is_counted in work.tied:
            state = self.tied[kind, index]
            if not is_counted:
                reduction += state.reduction
                gathering += state.gathering
                update += state.update
            if state.gradients:
                tying += network.seconds("all_reduce", state.gradients, 2, self._stride * (self.pipeline.degree // 2))
        sends = 0.0
        for (kind, output, is_backward), count in work.sends:
            size, has_gradient = self.segments[kind].outputs[output]
            if has_gradient or not is_backward:
                sends += count * network.seconds("send", size, self.pipeline.degree, self._stride)

        # A segment's traffic runs beside its neighbour's computation, so the first to run has nothing to hide behind.
        share = 1 - 1 / segment_count if segment_count else 0.0
        going, returning = share * forward, share * (backward + recompute)
        return RankTime(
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
        """A quick lower bound on the peak: the first rank's weights and state, and what it saves."""
        work = self.pipeline.ranks[0]
        total = 0.0
        for in_flight, runs in zip(self.in_flight(0), work.stages, strict=True):
            for kind, count in runs:
                state = self.states[kind]
                persistent = state.weights + state.optimizer + (0.0 if self._makes_gradients_anew else state.gradients)
                total += count * (persistent + in_flight * self.segments[kind].saved.total)
        return total

    def peak(self) -> Peak:
        """The fullest moment of the fullest device."""
        peaks = (self.rank_peak(rank) for rank, _ in self.pipeline.distinct_ranks)
        return max(peaks, key=lambda peak: peak.bytes)

    def rank_peak(self, rank: int) -> Peak:
        """The fullest moment of one pipeline rank."""
        work = self.pipeline.ranks[rank]
        persistent = self.persistent(work)
        best = Peak(sum(persistent), persistent, rank, rank, 0, "update", None)
        between = self._between_passes(rank, persistent)
        for runs in dict.fromkeys(work.stages):
            extra, moment = max(self._moments(runs), key=lambda found: found[0])
            own = self._saved(runs)
            if sum(between) - own + extra > best.bytes:
                stage = rank + self.pipeline.degree * work.stages.index(runs)
                memory = moment.added_to(between._replace(activations=between.activations - own))
                best = Peak(sum(memory), memory, rank, stage, moment.segment, moment.phase, moment.live.node)
        return best

    def persistent(self, work: RankWork) -> StepMemory:
        """What a rank keeps from step to step, with all its gradients."""
        weights = gradients = optimizer = 0.0
        workspaces: dict[tuple[float, float], float] = {}
        counted = [(self.tied[kind, index], 1) for kind, index, is_counted in work.tied if not is_counted]
        for runs in work.stages:
            for kind, count in runs:
                counted.append((self.states[kind], count))
                workspaces |= self.segments[kind].workspaces
        for state, count in counted:
            weights += count * state.weights
            gradients += count * state.gradients
            optimizer += count * state.optimizer
        return StepMemory(weights, gradients, optimizer, 0.0, 0.0, 0.0, sum(workspaces.values()))

    def in_flight(self, rank: int) -> list[int]:
        """For each of a rank's stages, how many microbatches it has run forward and not yet backward, at most."""
        degree, stages = self.pipeline.degree, len(self.pipeline.ranks[rank].stages)
        later = degree - 1 - rank
        if self.pipeline.branches:
            return [min(self.microbatches, round(self._longest_path([1.0] * self.pipeline.stage_count)))] * stages
        if self.choices.interleave == 1:
            return [min(self.microbatches, later + 1)] * stages
        # It warms up with `degree` microbatches of each stage in turn, and goes round again if there is time.
        warm_up = min(2 * later + (stages - 1) * degree + 1, self.microbatches * stages)
        rounds, rest = divmod(warm_up, stages * degree)
        return [rounds * degree + min(degree, max(0, rest - stage * degree)) for stage in range(stages)]

    def walk(self, stage: int) -> list[tuple[Moment, StepMemory]]:
        """What is live at the peak of each of a stage's segments, forward and then back, in the fullest microbatch."""
        rank, runs = stage % self.pipeline.degree, self.pipeline.stages[stage]
        between = self._between_passes(rank, self.persistent(self.pipeline.ranks[rank]))
        between = between._replace(activations=between.activations - self._saved(runs))
        one_by_one = tuple((kind, 1) for kind, count in runs for _ in range(count))
        moments = [moment for _, moment in self._moments(one_by_one)]
        return [(moment, moment.added_to(between)) for moment in moments[::2] + moments[::-2]]

    def _between_passes(self, rank: int, persistent: StepMemory) -> StepMemory:
        """What a rank holds with all its microbatches in flight, between two passes."""
        stages = zip(self.in_flight(rank), self.pipeline.ranks[rank].stages, strict=True)
        held = sum([count * self._saved(runs) for count, runs in stages])
        return persistent._replace(
            activations=held, gradients=0.0 if self._makes_gradients_anew else persistent.gradients
        )

    @property
    def _makes_gradients_anew(self) -> bool:
        """Whether a gradient exists only from its backward kernel on, as in PyTorch with one microbatch."""
        return self.microbatches == 1 and not self.hardware.stack.accumulates_in_place

    def _saved(self, runs: Runs) -> float:
        return sum([count * self.segments[kind].saved.total for kind, count in runs])

    def _moments(self, runs: Runs) -> Iterator[tuple[float, Moment]]:
        """The moments that may be a stage's peak, each with its bytes. Within a run, those are at its ends."""
        anew = self._makes_gradients_anew
        to_come = sum([count * self.states[kind].gradients for kind, count in runs]) if anew else 0.0
        before, segment = 0.0, 0
        for index, (kind, count) in enumerate(runs):
            cost, state = self.segments[kind], self.states[kind]
            saved, made = cost.saved.total, state.gradients if anew else 0.0
            for offset in (0, count - 1) if count > 1 else (0,):
                # FSDP has this segment's weights and prefetches the next to run, and is still reducing the last.
                earlier = state if offset > 0 else self._state_of_run(runs, index - 1)
                later = state if offset < count - 1 else self._state_of_run(runs, index + 1)
                held = before + offset * saved
                gathered = state.gathered + later.gathered
                yield (
                    held + gathered + cost.forward_peak.total,
                    Moment(segment + offset, "forward", cost.forward_peak, held, 0.0, gathered),
                )
                gathered = state.gathered + earlier.gathered
                gradients = to_come - (offset + 1) * made + later.reducing
                yield (
                    held + gathered + gradients + cost.backward_peak.total,
                    Moment(segment + offset, "backward", cost.backward_peak, held, gradients, gathered),
                )
            before, to_come, segment = before + count * saved, to_come - count * made, segment + count

    def _state_of_run(self, runs: Runs, index: int) -> StateCost:
        return self.states[runs[index][0]] if 0 <= index < len(runs) else _NO_STATE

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
