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
from typing import TypeAlias

from ffcli.parallel.collectives import Placement
from ffcli.parallel.splits import COPY
from ffcli.plan.choices import Choices
from ffcli.plan.elimination import Eliminator
from ffcli.plan.entries import Setting
from ffcli.plan.options import Option, left, node_options, stored, weight_options
from ffcli.plan.program import Layouts, Program
from ffcli.plan.tables import RULED_OUT, Edge, Hub, NodeKind, Port, Prices, Tables, Term, TiedWeight

#: The value of each variable. The first ones are the nodes', each an index into its options.
Solution: TypeAlias = tuple[int, ...]


class LayoutProblem:
    """The structure of the problem, which is the same on every mesh."""

    def __init__(self, program: Program) -> None:
        self.program = program
        #: For each tensor, the place of each node that reads it, and which operand it is there.
        self._readers: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for place, operands in enumerate(program.operands):
            for slot, name in enumerate(operands):
                self._readers[name].append((place, slot))
        self._nodes = list(map(self._kind, range(len(program.nodes))))
        self._terms: list[tuple[Term, tuple[int, ...]]] = [(kind, (i,)) for i, kind in enumerate(self._nodes)]
        self._variables = len(self._nodes)
        for place, kind in enumerate(self._nodes):
            if kind.substantial:  # the rest make copies, from which any piece can be taken at no cost
                self._connect_outputs(place)
        tied = [name for name, slots in self._readers.items() if name in program.weights and len(slots) > 1]
        self._tied = {name: self._connect_weight(name) for name in tied}
        self._eliminator = Eliminator(self._variables, self._terms)
        self._known_options: dict[Hashable, Callable[[NodeKind], list[Option]]] = {}

    def options_key(self, choices: Choices) -> Hashable:
        """All that the nodes' options depend on."""
        data = choices.data > 1, choices.data == self.program.batch.size
        return choices.tensor, choices.sequence_parallel, choices.mixed, choices.shares_batch, data

    def solve(self, choices: Choices, on: Setting, prices: Prices) -> Solution:
        if choices.tensor == 1:
            return (0,) * self._variables
        return tuple(self._eliminator.minimize(Tables(self._options(choices), choices, on, prices).of))

    def layouts(self, solution: Solution, choices: Choices) -> Layouts:
        program, options = self.program, self._options(choices)
        store = cache(lambda data, placement: stored(data, placement, choices))
        made: dict[str, Placement] = {}
        read = []
        for node, operands, kind, value in zip(program.nodes, program.operands, self._nodes, solution, strict=False):
            option = options(kind)[value]
            read.append(option.read)
            for tensor, placement in zip(node.outputs, option.made, strict=True):
                made[tensor.name] = placement
            for slot in kind.own_weights:
                made[operands[slot]] = store(kind.task.operands[slot], option.read[slot])
        for name, variable in self._tied.items():
            made[name] = store(program.data[name], weight_options(program.data[name], choices)[solution[variable]])
        computed = (name for name in program.graph.outputs if name in program.computed)
        return Layouts(made, read, {name: left(made[name]) for name in computed})

    def splits_only_the_batch(self, solution: Solution, choices: Choices, *, or_copies: bool) -> bool:
        """Whether each node splits its batch along the tensor axis, or makes copies: if it must, or if `or_copies`."""
        options = self._options(choices)
        for kind, value in dict.fromkeys(zip(self._nodes, solution, strict=False)):
            split, batch = options(kind)[value].split, kind.task.batch
            may_copy = or_copies or batch is None or not kind.substantial
            if split != batch and not (split.name == COPY and may_copy):
                return False
        return True

    def domains(self, choices: Choices) -> list[int]:
        """How many values each variable has. A hub counts as one, since `layouts` does not read it."""
        options = self._options(choices)
        sizes = [len(options(kind)) for kind in self._nodes] + [1] * (self._variables - len(self._nodes))
        for name, variable in self._tied.items():
            sizes[variable] = len(weight_options(self.program.data[name], choices))
        return sizes

    def every_solution(self, choices: Choices, on: Setting, most: int) -> list[Solution]:
        """All that the choices allow, if there are no more than `most` to try, and otherwise none."""
        domains = self.domains(choices)
        if math.prod(domains) > most:
            return []
        table = cache(Tables(self._options(choices), choices, on, Prices()).of)
        edges = [(table(term), scope) for term, scope in self._terms if isinstance(term, Edge)]

        def is_allowed(solution: Solution) -> bool:
            return all(costs[tuple(solution[variable] for variable in scope)] < RULED_OUT for costs, scope in edges)

        return list(filter(is_allowed, itertools.product(*map(range, domains))))

    def _options(self, choices: Choices) -> Callable[[NodeKind], list[Option]]:
        if (key := self.options_key(choices)) not in self._known_options:
            self._known_options[key] = cache(lambda n: node_options(n.task, choices, substantial=n.substantial))
        return self._known_options[key]

    def _kind(self, place: int) -> NodeKind:
        program, node = self.program, self.program.nodes[place]
        own = (i for i, name in enumerate(node.operands) if name in program.weights and len(self._readers[name]) == 1)
        results = (i for i, tensor in enumerate(node.outputs) if tensor.name in program.results)
        return NodeKind(program.tasks[place], node.outputs[0].name in program.substantial, tuple(own), tuple(results))

    def _connect_outputs(self, place: int) -> None:
        for slot, tensor in enumerate(self.program.nodes[place].outputs):
            maker, reads = Port(self._nodes[place], slot, self.program.data[tensor.name]), self._reads(tensor.name)
            if len(reads) < 2:
                self._terms += [(Edge(maker, port), (place, reader)) for port, reader in reads]
                continue
            hub, variable = Hub(maker, tuple(dict.fromkeys(port for port, _ in reads))), self._new_variable()
            self._terms.append((hub, (place, variable)))
            self._terms += [(Edge(maker, port, hub), (place, variable, reader)) for port, reader in reads]

    def _connect_weight(self, name: str) -> int:
        weight, variable = TiedWeight(self.program.data[name]), self._new_variable()
        self._terms.append((weight, (variable,)))
        self._terms += [(Edge(weight, port), (variable, reader)) for port, reader in self._reads(name)]
        return variable

    def _reads(self, name: str) -> list[tuple[Port, int]]:
        return [(Port(self._nodes[place], slot, self.program.data[name]), place) for place, slot in self._readers[name]]

    def _new_variable(self) -> int:
        self._variables += 1
        return self._variables - 1
