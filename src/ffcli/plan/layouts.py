"""Choosing every node's split along the tensor axis at once, to make the sum of their costs least.

There is a variable for each node, with a table for its own cost and one for each redistribution. Readers of
one tensor pay only once for a placement that they share, so such a tensor has a variable too: the placement
that is made for them all. That is exact unless a tensor is shared in two placements besides its own.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

from ffcli.lazy import Array, np
from ffcli.parallel.collectives import Placement, steps
from ffcli.parallel.splits import COPY
from ffcli.plan.choices import Choices
from ffcli.plan.elimination import Eliminator
from ffcli.plan.entries import Compute, Cost, Move, Setting, Store, gathers
from ffcli.plan.options import Option, is_layer, left, node_options, stored, weight_options
from ffcli.plan.program import FLOAT_BYTES, Data, Layouts, Program, Task
from ffcli.plan.schedule import STATE_BYTES, UPDATE_TRAFFIC, updated

#: Seconds charged for a redistribution that the choices rule out. Finite, so that there is always an answer.
_RULED_OUT = 1e4


class Prices(NamedTuple):
    """How the parts of a cost that do not simply add up are weighed against seconds of computation."""

    #: The share of the traffic for weights that is not hidden.
    exposure: float = 1.0
    #: Seconds for each byte of memory.
    memory: float = 0.0
    #: Where the gradients' sync outlasts the last backward pass, the share of that pass which costs nothing.
    shelter: float = 0.0


class _Node(NamedTuple):
    task: Task
    substantial: bool
    #: The operands that are weights of this node alone, and the outputs that are the model's.
    own_weights: tuple[int, ...]
    results: tuple[int, ...]


class _End(NamedTuple):
    """One operand or output of a kind of node; or, with no node, a weight that several read."""

    node: _Node | None
    slot: int
    data: Data


class _Shared(NamedTuple):
    maker: _End
    readers: tuple[_End, ...]


class _Edge(NamedTuple):
    maker: _End
    reader: _End
    shared: _Shared | None


class LayoutProblem:
    """The structure of the problem, which is the same on every mesh."""

    def __init__(self, program: Program) -> None:
        self.program = program
        readers: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for place, node in enumerate(program.nodes):
            for index, name in enumerate(node.operands):
                readers[name].append((place, index))
        self._nodes = [self._kind(place, readers) for place in range(len(program.nodes))]
        self._terms: list[tuple[Hashable, tuple[int, ...]]] = [(kind, (i,)) for i, kind in enumerate(self._nodes)]
        self._variables = len(self._nodes)
        self._tied: dict[str, int] = {}
        for place, node in enumerate(program.nodes):
            for index, tensor in enumerate(node.outputs):
                self._connect(_End(self._nodes[place], index, program.data[tensor.name]), place, readers[tensor.name])
        for name, slots in readers.items():
            if name in program.weights and len(slots) > 1:
                self._tied[name] = variable = self._new_variable()
                self._terms.append((weight := _End(None, 0, program.data[name]), (variable,)))
                self._connect(weight, variable, slots)
        self._eliminator = Eliminator(self._variables, self._terms)

    def solve(self, choices: Choices, on: Setting, prices: Prices) -> tuple[int, ...]:
        """The option of each variable, as `layouts` takes them."""
        if choices.tensor == 1:
            return (0,) * self._variables
        return tuple(self._eliminator.minimize(_Tables(choices, on, prices).of))

    def layouts(self, values: tuple[int, ...], choices: Choices) -> Layouts:
        program, options = self.program, _options_under(choices)
        store = cache(lambda data, placement: stored(data, placement, choices))
        made: dict[str, Placement] = {}
        read = []
        for node, kind, value in zip(program.nodes, self._nodes, values, strict=False):
            option = options(kind)[value]
            read.append(option.read)
            made.update(zip((tensor.name for tensor in node.outputs), option.made, strict=True))
            made.update((node.operands[i], store(kind.task.operands[i], option.read[i])) for i in kind.own_weights)
        for name, variable in self._tied.items():
            made[name] = store(program.data[name], weight_options(program.data[name], choices)[values[variable]])
        computed = (name for name in program.graph.outputs if name in program.computed)
        return Layouts(made, read, {name: left(made[name]) for name in computed})

    def splits_only_the_batch(self, values: tuple[int, ...], choices: Choices) -> bool:
        options = _options_under(choices)
        taken = dict.fromkeys(zip(self._nodes, values, strict=False))
        return all(
            options(kind)[v].split == kind.task.batch or options(kind)[v].split.name == COPY for kind, v in taken
        )

    def domains(self, choices: Choices) -> list[int]:
        """How many options each variable has that `layouts` reads."""
        options = _options_under(choices)
        sizes = [len(options(kind)) for kind in self._nodes] + [1] * (self._variables - len(self._nodes))
        for name, variable in self._tied.items():
            sizes[variable] = len(weight_options(self.program.data[name], choices))
        return sizes

    def every_solution(self, choices: Choices, on: Setting, most: int) -> list[tuple[int, ...]]:
        """All that the choices allow, if there are no more than `most` to try, and otherwise none."""
        domains = self.domains(choices)
        if math.prod(domains) > most:
            return []
        table = cache(_Tables(choices, on, Prices()).of)
        edges = [(table(kind), scope) for kind, scope in self._terms if isinstance(kind, _Edge)]
        every = itertools.product(*map(range, domains))
        return [v for v in every if all(costs[tuple(v[i] for i in scope)] < _RULED_OUT for costs, scope in edges)]

    def _kind(self, place: int, readers: dict[str, list[tuple[int, int]]]) -> _Node:
        program, node = self.program, self.program.nodes[place]
        own = (i for i, name in enumerate(node.operands) if name in program.weights and len(readers[name]) == 1)
        results = (i for i, tensor in enumerate(node.outputs) if tensor.name in program.results)
        return _Node(program.tasks[place], node.outputs[0].name in program.substantial, tuple(own), tuple(results))

    def _new_variable(self) -> int:
        self._variables += 1
        return self._variables - 1

    def _connect(self, maker: _End, variable: int, slots: list[tuple[int, int]]) -> None:
        if maker.node and not maker.node.substantial:
            return  # it is in copies, from which any piece can be taken at no cost
        ends = [(_End(self._nodes[place], index, maker.data), place) for place, index in slots]
        if len(ends) < 2 or maker.node is None:
            self._terms += [(_Edge(maker, end, None), (variable, place)) for end, place in ends]
            return
        shared, hub = _Shared(maker, tuple(dict.fromkeys(end for end, _ in ends))), self._new_variable()
        self._terms.append((shared, (variable, hub)))
        self._terms += [(_Edge(maker, end, shared), (variable, hub, place)) for end, place in ends]


def _options_under(choices: Choices) -> Callable[[_Node], list[Option]]:
    return cache(lambda node: node_options(node.task, choices, substantial=node.substantial))


class _Tables:
    """The problem's tables for one mesh, in seconds for each microbatch."""

    def __init__(self, choices: Choices, on: Setting, prices: Prices) -> None:
        self.choices, self.on, self.prices = choices, on, prices
        self._options = _options_under(choices)
        self._move = cache(self._move_uncached)

    def of(self, kind: Hashable) -> Array:
        if isinstance(kind, _Node):
            return [self._node(kind, option) for option in self._options(kind)]
        if isinstance(kind, _End):
            return [self._weight(kind.data, at, False) for at in weight_options(kind.data, self.choices)]
        if isinstance(kind, _Shared):
            return [
                [self._move(kind.maker.data, have, *hub) if hub else 0 for hub in self._hubs(kind)]
                for have in self._made(kind.maker)
            ]
        assert isinstance(kind, _Edge)
        return self._edge(kind)

    def _node(self, node: _Node, option: Option) -> float:
        task = node.task
        total = self._seconds(Compute(task, option.read, option.made).cost(self.on))
        for index in node.own_weights:
            data, want = task.operands[index], option.read[index]
            total += self._weight(data, want, index in task.saved)
        for index in node.results:
            total += self._move(task.outputs[index], option.made[index], left(option.made[index]), False)
        return total

    def _weight(self, data: Data, want: Placement, saved: bool) -> float:
        have = stored(data, want, self.choices)
        return self._seconds(Store(data, have).cost(self.on)) + self._move(data, have, want, saved)

    def _edge(self, edge: _Edge) -> Array:
        reader = edge.reader.node
        assert reader
        saved = edge.reader.slot in reader.task.saved
        wants = [option.read[edge.reader.slot] for option in self._options(reader)]
        haves = self._made(edge.maker)
        alone = np.array([[self._move(edge.maker.data, have, want, saved) for want in wants] for have in haves])
        own = _RULED_OUT * np.array([[self._ruled_out(edge, have, want) for want in wants] for have in haves])
        if saved and not edge.maker.data.weight:
            kept = [[have if gathers(have, want) else want for want in wants] for have in haves]
            own += self.prices.memory * np.array([[self.on.held(edge.maker.data, at) for at in row] for row in kept])
        if edge.shared is None:
            return alone + own
        served = [
            [
                [
                    hub is not None and hub[0] == want and (hub[1] or not saved or not gathers(have, want))
                    for want in wants
                ]
                for hub in self._hubs(edge.shared)
            ]
            for have in haves
        ]
        return np.where(served, 0, alone[:, None]) + own[:, None]

    def _hubs(self, shared: _Shared) -> list[tuple[Placement, bool] | None]:
        """What may be made once for all readers: nothing, or a placement, gathered again for backward or not."""
        wants = dict.fromkeys(o.read[end.slot] for end in shared.readers if end.node for o in self._options(end.node))
        gathered = (want for want in wants if ("tensor", "copy") in want)
        return [None, *((want, False) for want in wants), *((want, True) for want in gathered)]

    def _made(self, end: _End) -> list[Placement]:
        if end.node is None:
            return [stored(end.data, at, self.choices) for at in weight_options(end.data, self.choices)]
        return [option.made[end.slot] for option in self._options(end.node)]

    def _ruled_out(self, edge: _Edge, have: Placement, want: Placement) -> bool:
        """Activations are never made into partial sums, and are sliced anew only with sequence parallelism."""
        before, after = dict(have).get("tensor"), dict(want).get("tensor")
        if edge.maker.data.weight or before == after or not steps(have, want):
            return False
        assert edge.reader.node
        free = self.choices.mixed or self.choices.sequence_parallel or is_layer(edge.reader.node.task)
        return after == "sum" or (after != "copy" and not free)

    def _move_uncached(self, data: Data, have: Placement, want: Placement, saved: bool) -> float:
        return 0 if have == want else self._seconds(Move(data, have, want, saved and gathers(have, want)).cost(self.on))

    def _seconds(self, cost: Cost) -> float:
        choices, on, prices = self.choices, self.on, self.prices
        full, state = choices.recompute == "full", float(updated(cost, choices))
        again = cost.forward + cost.collectives_again if full else cost.attention * (choices.recompute == "selective")
        traffic = cost.fetches + cost.fetches_again * full + cost.sync / on.microbatches
        update = state * UPDATE_TRAFFIC / on.bandwidth / on.microbatches
        memory = cost.weights + cost.parameters * FLOAT_BYTES + state * STATE_BYTES + cost.saved + cost.scores
        seconds: float = (
            cost.forward + cost.backward * (1 - prices.shelter / on.microbatches) + cost.collectives + again + update
        )
        return seconds + prices.exposure * traffic + prices.memory * memory
