"""Values for the symbols that a run is not given: the smallest that the models accept, from some floor up.

This is a small constraint-satisfaction problem. The variables are the symbols. The hard constraints are the models'
own, such as `height % 16 == 0`. The soft ones make a run tell more: no tensor is empty, sizes differ from one another
so that mixed-up axes show, and a mask spans the cache and the new positions. Symbols that an equation gives outright
are eliminated, the rest fall into independent groups, and each group is solved by backtracking over a few candidates.
If that fails, the soft constraints are dropped in turn.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ffcli.builder.binding import bind
from ffcli.errors import CannotRun, Error
from ffcli.ir.constraints import Condition, Constraint
from ffcli.ir.dim import Dim, Expr, at_most, exact_quotient, substitute, symbol, symbols, terms
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Shape
from ffcli.ops.source import Input
from ffcli.run.inputs.uses import Kind, uses
from ffcli.run.whole import is_supplied
from ffcli.text import listing

#: Below this, a mix-up of two axes or a wrong broadcast may not show.
USUAL_FLOOR = 3

_SIGNAL_LENGTHS = (64, 512, 4096)
#: The search looks so far above each floor in turn, and tries so many values in all before it looks further.
_REACHES = (16, 64, 512, 8192)
_TRIES = 2000


def bind_all(graphs: Sequence[Graph]) -> tuple[list[Graph], dict[str, int]]:
    """The graphs with every symbol bound but those that depend on data, and the small values that were chosen."""
    sizing = Sizing(graphs)
    values = sizing.smallest()
    return sizing.bind(values), values


class Sizing:
    """The symbols of some graphs that are run side by side, and what their values must and should meet."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._graphs = graphs
        self._own = [free_symbols(graph) for graph in graphs]
        self.names = sorted({name for free in self._own for name in free})
        self._bound: dict[tuple[int, ...], list[Graph]] = {}
        self._stated = [constraint for graph in graphs for constraint in graph.constraints]
        #: A constraint's first option is the usual case. The others are a size of 1 that is broadcast.
        usual: list[Condition] = [constraint.options[0] for constraint in self._stated]
        matched = list(_same_sources(graphs))
        nonempty = [Constraint(size, ">=", 1) for graph in graphs for size in _formulas(graph)]
        tied = {name for c in (*usual, *matched) if c.options[0].relation == "==" for name in c.symbols}
        covering = [c for g in graphs for c in _mask_lengths(g, self.names) if symbols([c.left]).isdisjoint(tied)]
        #: The best set of constraints first, and then what to fall back on.
        self._wishes: list[list[Condition]] = [
            [*usual, *matched, *nonempty, *covering],
            [*self._stated, *matched, *nonempty],
            [*self._stated, *matched],
        ]

    def smallest(self) -> dict[str, int]:
        """Values that differ from one another and from 1 where they can, and that suit the inputs' defaults."""
        best, failure = self._wishes[0], None
        defaults = [constraint for graph in self._graphs for constraint in _default_sizes(graph)]
        usual = dict.fromkeys(self.names, USUAL_FLOOR)
        attempts = [(wishes, usual) for wishes in (*self._wishes, self._stated)]
        if defaults:
            attempts.insert(0, ([*best, *defaults], usual))
        # What a subgraph needs is no constraint of the model's, since it may never run. Signals are long there.
        inputs = [node.op for graph in self._graphs for node in graph.nodes if isinstance(node.op, Input)]
        last = symbols(op.shape[-1] for op in inputs if op.shape)
        attempts += [(best, {name: n if name in last else 1 for name in self.names}) for n in _SIGNAL_LENGTHS]
        for wishes, floors in attempts:
            if (values := self._search(wishes, floors)) is None:
                continue
            try:
                self.bind(values)
                return values
            except Error as error:
                failure = failure or error
        raise CannotRun(
            f"found no small values of {listing(self.names)} that the model accepts",
            details=str(failure).splitlines()[:1] if failure else [f"it needs {listing(map(str, self._stated))}"],
            hint="add " + " ".join(f"--dim {name}=N" for name in self.names[:6]),
        )

    def from_floors(self, floors: Mapping[str, int]) -> dict[str, int] | None:
        """Values that are at least `floors` where the models allow it, or None if none are found."""
        for wishes in self._wishes[:2]:
            if (values := self._search(wishes, floors)) is not None:
                try:
                    self.bind(values)
                    return values
                except Error:
                    continue
        return None

    def bind(self, values: Mapping[str, int]) -> list[Graph]:
        """The graphs with these values."""
        key = tuple(values[name] for name in self.names)
        if key not in self._bound:
            pairs = zip(self._graphs, self._own, strict=True)
            self._bound[key] = [bind(graph, {name: values[name] for name in free}) for graph, free in pairs]
        return self._bound[key]

    def _search(self, wishes: Sequence[Condition], floors: Mapping[str, int]) -> dict[str, int] | None:
        names = set(self.names)
        constraints = [c for c in dict.fromkeys(wishes) if c.symbols and c.symbols <= names]
        try:
            constraints, formulas = _eliminated(constraints)
        except Error:  # a division by zero
            return None
        if any(c.holds is False for c in constraints):
            return None
        free = {name: floors[name] for name in self.names if name not in formulas}
        for name, formula in formulas.items():  # the symbols of a formula take over the floor of the one it stands for
            if isinstance(formula, Expr) and not _holds(Constraint(formula, ">=", floors[name]), free):
                free |= {part: max(free[part], floors[name]) for part in formula.symbols}
        values: dict[str, int] = {}
        for due in _groups(list(free), [c for c in constraints if c.symbols]):
            if (found := _solve(due, free, set(values.values()))) is None:
                return None
            values |= found
        return {name: int(str(substitute(formulas.get(name, symbol(name)), values))) for name in self.names}


def free_symbols(graph: Graph) -> list[str]:
    """The symbols that a run must be given: all but those that an operator's result brings in."""
    free: set[str] = set()
    fresh: set[str] = set()
    for node in graph.nodes if graph.symbols else ():
        free |= node.op.symbols() - fresh
        fresh |= symbols(size for tensor in node.outputs for size in tensor.type.shape or ()) - free
    return [name for name in graph.symbols if name not in fresh]


def _formulas(graph: Graph) -> list[Dim]:
    sizes = (size for tensor in graph.tensors.values() for size in tensor.type.shape or ())
    return list(dict.fromkeys(size for size in sizes if isinstance(size, Expr)))


def _same_sources(graphs: Sequence[Graph]) -> Iterator[Constraint]:
    """An input or weight that two graphs have gets one array, so a size in one settles a symbol in the other."""
    for first, second in itertools.pairwise(graphs):
        for tensor in (node.outputs[0] for node in first.nodes if is_supplied(node.op)):
            if tensor.name in second.tensors and is_supplied(second.producers[tensor.name].op):
                pairs = zip(tensor.type.shape or (), second.tensors[tensor.name].type.shape or (), strict=False)
                yield from (Constraint(a, "==", b) for a, b in pairs if a != b)


def _default_sizes(graph: Graph) -> Iterator[Constraint]:
    for op in (node.op for node in graph.nodes):
        if isinstance(op, Input) and op.default is not None:
            yield from (
                Constraint(a, "==", b) for a, b in zip(op.shape or (), op.default.shape, strict=False) if a != b
            )


def _mask_lengths(graph: Graph, names: Sequence[str]) -> Iterator[Constraint]:
    """A mask with a length of its own spans a cache and the new positions, and exporters do not say so."""
    used = uses(graph) if names else {}
    masks: list[Shape] = []
    others: list[Shape] = []
    for tensor in (node.outputs[0] for node in graph.nodes if is_supplied(node.op) and node.outputs[0].name in used):
        use = used[tensor.name]
        masks_like = use.tested or use.kind in (Kind.MASK, Kind.OPAQUE) or "mask" in tensor.name.lower()
        (masks if masks_like else others).append(tensor.type.shape or ())
    elsewhere = symbols(size for shape in others for size in shape)
    lengths = elsewhere - symbols(shape[0] for shape in masks if len(shape) > 1)
    for length in (shape[-1] for shape in masks if shape):
        if isinstance(length, Expr) and length.symbols.isdisjoint(elsewhere):
            yield Constraint(length, "==", sum(symbol(name) for name in names if name in lengths))


def _eliminated(constraints: Sequence[Condition]) -> tuple[list[Condition], dict[str, Dim]]:
    """The constraints without the symbols that an equation gives outright, and the formula for each of those."""
    formulas: dict[str, Dim] = {}
    # For each symbol, those whose formulas have it.
    users: defaultdict[str, set[str]] = defaultdict(set)
    for constraint in constraints:
        if not (definitions := _definitions(constraint.substitute(formulas))):
            continue
        # Taking the least used symbol keeps a long chain of equations from rewriting every formula at each link.
        name = min(definitions, key=lambda name: len(users[name]))
        formulas[name] = symbol(name)
        for user in {name, *users.pop(name)}:
            formulas[user] = substitute(formulas[user], {name: definitions[name]})
            for part in symbols([formulas[user]]):
                users[part].add(user)
    return [constraint.substitute(formulas) if formulas else constraint for constraint in constraints], formulas


def _definitions(condition: Condition) -> dict[str, Dim]:
    """Each symbol that an equation gives a formula which cannot be negative, as `total == past + seq` does."""
    if not isinstance(condition, Constraint) or condition.relation != "==":
        return {}
    found: dict[str, Dim] = {}
    gap = condition.left - condition.right
    for monomial, coefficient in terms(gap):
        if len(monomial) == 1 and monomial[0].kind == "symbol":
            name = monomial[0].text
            formula = exact_quotient(coefficient * symbol(name) - gap, coefficient)
            if formula is not None and name not in symbols([formula]) and at_most(0, formula):
                found[name] = formula
    return found


def _groups(names: Sequence[str], constraints: Sequence[Condition]) -> Iterator[dict[str, list[Condition]]]:
    """Each set of symbols that constraints tie together, with each constraint under the last of its symbols."""
    group = {name: [name] for name in names}
    due: dict[str, list[Condition]] = {name: [] for name in names}
    for constraint in constraints:
        due[max(constraint.symbols)].append(constraint)
        largest = max((group[name] for name in constraint.symbols), key=len)
        for name in constraint.symbols:
            if (members := group[name]) is not largest:
                largest += members
                group.update(dict.fromkeys(members, largest))
    for members in {id(members): members for members in group.values()}.values():
        yield {name: due[name] for name in sorted(members)}


def _solve(due: Mapping[str, Sequence[Condition]], floors: Mapping[str, int], taken: set[int]) -> dict[str, int] | None:
    """Values for one group of symbols, which avoid those that are `taken` if they can."""
    for reach in _REACHES:
        candidates = {name: _candidates(name, due[name], floors[name], reach) for name in due}
        unused = {name: [n for n in each if n == 1 or n not in taken] for name, each in candidates.items()}
        if values := _backtrack(due, unused, distinct=True) or _backtrack(due, candidates, distinct=False):
            return values
    return None


def _candidates(name: str, constraints: Sequence[Condition], floor: int, reach: int) -> list[int]:
    """A few values that meet the constraints on a symbol alone: from its floor up, or down if it has a limit."""
    alone = [c for c in constraints if len(c.symbols) == 1]
    bounds = [c for c in alone if isinstance(c, Constraint) and c.relation == ">="]
    limits = [c for c in bounds if _holds(c, {name: 1}) and not _holds(c, {name: floor + reach})]
    end = bisect_left(range(floor + reach), True, 1, key=lambda n: not all(_holds(c, {name: n}) for c in limits))
    tried = list(range(floor, end))
    if limits or reach == _REACHES[-1]:
        tried += range(min(floor, end) - 1, 0, -1)[:reach]
    if reach == _REACHES[-1]:  # a fixed size may be further off than any search goes
        sides = (side for c in constraints for option in c.options for side in (option.left, option.right))
        tried += sorted({abs(coefficient) for side in sides for _, coefficient in terms(side)} - {0})
    fitting = (n for n in dict.fromkeys(tried) if all(_holds(c, {name: n}) for c in alone))
    return list(itertools.islice(fitting, reach))


def _backtrack(
    due: Mapping[str, Sequence[Condition]], candidates: Mapping[str, Sequence[int]], distinct: bool
) -> dict[str, int] | None:
    """Values in the order of `due`. If they are to be `distinct`, only 1 may come twice."""
    names = list(due)
    values: dict[str, int] = {}
    stack = [iter(candidates[names[0]])]
    uses: Counter[int] = Counter()
    for _ in range(_TRIES + len(names)):
        name = names[len(stack) - 1]
        if name in values:
            uses[values.pop(name)] -= 1
        if (value := next(stack[-1], None)) is None:
            stack.pop()
            if not stack:
                return None
            continue
        values[name] = value
        uses[value] += 1
        if all(_holds(constraint, values) for constraint in due[name]):
            if len(values) == len(names):
                return values
            following = candidates[names[len(stack)]]
            stack.append(iter([n for n in following if n == 1 or not uses[n]] if distinct else following))
    return None


def _holds(constraint: Condition, values: Mapping[str, int]) -> bool:
    try:
        return bool(constraint.substitute(values).holds)
    except Error:  # a division by zero
        return False
