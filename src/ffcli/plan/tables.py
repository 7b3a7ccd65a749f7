"""The kinds of term in the layout problem, and each one's table of costs on one mesh."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

from ffcli.lazy import Array, np
from ffcli.parallel.collectives import Placement, steps
from ffcli.plan.choices import Choices
from ffcli.plan.entries import Compute, Cost, Move, Setting, Store, gathers
from ffcli.plan.options import Option, is_layer, left, stored, weight_options
from ffcli.plan.program import FLOAT_BYTES, Data, Task
from ffcli.plan.schedule import STATE_BYTES, UPDATE_TRAFFIC, updated

#: Seconds charged for a redistribution that the choices rule out. Finite, so that there is always an answer.
RULED_OUT = 1e4


class Prices(NamedTuple):
    """How the parts of a cost that do not simply add up are weighed against seconds of computation."""

    #: The share of the traffic for weights that is not hidden.
    exposure: float = 1.0
    #: Seconds for each byte of memory.
    memory: float = 0.0
    #: Where the gradients' sync outlasts the last backward pass, the share of that pass which costs nothing.
    shelter: float = 0.0


class NodeKind(NamedTuple):
    """Nodes that have the same options at the same costs. Its table is indexed by option."""

    task: Task
    substantial: bool
    #: The operands that are weights of this node alone, and the outputs that are the model's.
    own_weights: tuple[int, ...]
    results: tuple[int, ...]


class TiedWeight(NamedTuple):
    """A weight that is read more than once. Its table is indexed by `weight_options`."""

    data: Data


class Port(NamedTuple):
    """One operand or output of a kind of node."""

    node: NodeKind
    slot: int
    data: Data


class Hub(NamedTuple):
    """A tensor with several readers. Its table is indexed by the maker's option and by what is made for them all."""

    maker: Port
    readers: tuple[Port, ...]


class Edge(NamedTuple):
    """One read. Its table is indexed by the maker's option, the hub's if there is one, and the reader's."""

    maker: Port | TiedWeight
    reader: Port
    hub: Hub | None = None


Term: TypeAlias = NodeKind | TiedWeight | Hub | Edge


class _Offer(NamedTuple):
    """A placement that is made once for all readers, and whether it is gathered again for the backward pass."""

    placement: Placement
    regathered: bool

    def serves(self, have: Placement, want: Placement, saved: bool) -> bool:
        return self.placement == want and (self.regathered or not saved or not gathers(have, want))


class Tables:
    """Costs are in seconds for each microbatch."""

    def __init__(
        self, options: Callable[[NodeKind], list[Option]], choices: Choices, on: Setting, prices: Prices
    ) -> None:
        self.choices, self.on, self.prices = choices, on, prices
        self._options = options
        self._move = cache(self._price_move)
        self._offers = cache(self._list_offers)

    def of(self, term: Term) -> Array:
        if isinstance(term, NodeKind):
            return [self._node(term, option) for option in self._options(term)]
        if isinstance(term, TiedWeight):
            return [self._weight(term.data, at, False) for at in weight_options(term.data, self.choices)]
        return self._hub(term) if isinstance(term, Hub) else self._edge(term)

    def _node(self, node: NodeKind, option: Option) -> float:
        task = node.task
        total = self._seconds(Compute(task, option.read, option.made).cost(self.on))
        for index in node.own_weights:
            total += self._weight(task.operands[index], option.read[index], index in task.saved)
        for index in node.results:
            total += self._move(task.outputs[index], option.made[index], left(option.made[index]), False)
        return total

    def _weight(self, data: Data, want: Placement, saved: bool) -> float:
        have = stored(data, want, self.choices)
        return self._seconds(Store(data, have).cost(self.on)) + self._move(data, have, want, saved)

    def _hub(self, hub: Hub) -> Array:
        """The hub's first value is to offer nothing."""
        data, offers = hub.maker.data, self._offers(hub)
        return [[0, *(self._move(data, have, *offer) for offer in offers)] for have in self._made(hub.maker)]

    def _edge(self, edge: Edge) -> Array:
        node, slot, data = edge.reader
        saved = slot in node.task.saved
        haves, wants = self._made(edge.maker), [option.read[slot] for option in self._options(node)]
        moving = np.array([[self._move(data, have, want, saved) for want in wants] for have in haves])
        reading = np.array([[self._read(edge.reader, have, want) for want in wants] for have in haves])
        if edge.hub is None:
            return moving + reading
        offers = self._offers(edge.hub)
        served = [
            [[False] * len(wants), *([offer.serves(have, want, saved) for want in wants] for offer in offers)]
            for have in haves
        ]
        return np.where(served, 0, moving[:, None]) + reading[:, None]

    def _read(self, reader: Port, have: Placement, want: Placement) -> float:
        """What a reader pays even if the redistribution is made for it."""
        node, slot, data = reader
        if data.weight:
            return 0
        kept = self.on.held(data, have if gathers(have, want) else want) if slot in node.task.saved else 0
        return self.prices.memory * kept + RULED_OUT * self._is_ruled_out(node.task, have, want)

    def _is_ruled_out(self, reader: Task, have: Placement, want: Placement) -> bool:
        """Activations are never made into partial sums, and are sliced anew only with sequence parallelism."""
        before, after = dict(have).get("tensor"), dict(want).get("tensor")
        if before == after or after == "copy" or not steps(have, want):
            return False
        return after == "sum" or not (self.choices.mixed or self.choices.sequence_parallel or is_layer(reader))

    def _list_offers(self, hub: Hub) -> list[_Offer]:
        wants = dict.fromkeys(option.read[port.slot] for port in hub.readers for option in self._options(port.node))
        gathered = (want for want in wants if ("tensor", "copy") in want)
        return [*(_Offer(want, False) for want in wants), *(_Offer(want, True) for want in gathered)]

    def _made(self, maker: Port | TiedWeight) -> list[Placement]:
        if isinstance(maker, TiedWeight):
            return [stored(maker.data, at, self.choices) for at in weight_options(maker.data, self.choices)]
        return [option.made[maker.slot] for option in self._options(maker.node)]

    def _price_move(self, data: Data, have: Placement, want: Placement, saved: bool) -> float:
        if have == want:
            return 0
        if saved and not gathers(have, want):
            return self._move(data, have, want, False)
        return self._seconds(Move(data, have, want, saved).cost(self.on))

    def _seconds(self, cost: Cost) -> float:
        """A cost as one figure: the schedule's sums, made linear by the prices."""
        choices, on, prices = self.choices, self.on, self.prices
        full, state = choices.recompute == "full", float(updated(cost, choices))
        again = cost.forward + cost.collectives_again if full else cost.attention * (choices.recompute == "selective")
        backward = cost.backward * (1 - prices.shelter / on.microbatches)
        update = state * UPDATE_TRAFFIC / on.bandwidth / on.microbatches
        traffic = cost.fetches + cost.fetches_again * full + cost.sync / on.microbatches
        memory = cost.weights + cost.parameters * FLOAT_BYTES + state * STATE_BYTES + cost.saved + cost.scores
        waiting = cost.forward + backward + cost.collectives + again + update
        return waiting + prices.exposure * traffic + prices.memory * memory
