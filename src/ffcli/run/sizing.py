"""Small values for the symbols that a run is not given."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ffcli.builder.binding import bind
from ffcli.errors import CannotRun, Error
from ffcli.ir.constraints import Constraint
from ffcli.ir.dim import Dim, Expr, symbol, symbols, terms
from ffcli.ir.graph import Graph, Node
from ffcli.ops.attention import Attention
from ffcli.ops.pointwise import Pointwise
from ffcli.run.values import is_mask_name
from ffcli.run.whole import is_supplied
from ffcli.text import listing

#: The search tries values up to each of these in turn, and so many in all before it goes on to the next.
_CEILINGS = (16, 64, 512, 8192)
_TRIES = 10_000


def bind_all(graphs: Sequence[Graph]) -> tuple[list[Graph], dict[str, int]]:
    """The graphs with every symbol bound but those that depend on data, and the values that were chosen.

    The values meet every constraint. Where they can, they differ from one another and from 1, so that
    a mix-up of two axes shows.
    """
    own = [free_symbols(graph) for graph in graphs]
    names = sorted({name for free in own for name in free})
    if not names:
        return list(graphs), {}
    stated = [constraint.options[0] for graph in graphs for constraint in graph.constraints]
    matched = list(_same_sources(graphs))
    nonempty = [Constraint(size, ">=", 1) for graph in graphs for size in _formulas(graph)]
    aligned = [constraint for graph in graphs for node in graph.nodes for constraint in _broadcasts(graph, node)]
    tied = symbols(side for c in (*stated, *matched, *aligned) if c.relation == "==" for side in c)
    covering = [c for graph in graphs for c in _mask_lengths(graph, names) if symbols([c.left]).isdisjoint(tied)]
    failure, free_names = None, set(names)
    for wishes in ([*matched, *nonempty, *aligned, *covering], [*matched, *nonempty], matched, []):
        constraints = [c for c in dict.fromkeys((*stated, *wishes)) if symbols(c) and symbols(c) <= free_names]
        if (values := _search(names, constraints)) is None:
            continue
        try:
            return [bind(g, {name: values[name] for name in free}) for g, free in zip(graphs, own, strict=True)], values
        except Error as error:
            failure = failure or error
    raise CannotRun(
        f"found no small values of {listing(names)} that the model accepts",
        details=str(failure).splitlines()[:1] if failure else [f"it needs {listing(map(str, stated))}"],
        hint="add " + " ".join(f"--dim {name}=N" for name in names[:6]),
    )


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


def _broadcasts(graph: Graph, node: Node) -> Iterator[Constraint]:
    """Broadcasting records no constraint, since a symbol might be 1. Here none is, so sizes that meet are equal."""
    shapes, result = [t.shape or () for t in graph.operand_types(node)], node.outputs[0].type.shape or ()
    if isinstance(node.op, Attention) and result:
        shapes, result = [*shapes[3:], *((*shape[:-3], 1, 1, 1) for shape in shapes[:3])], (*result[:-1], shapes[1][-2])
    elif node.op.name in ("matmul", "multi_head_attention"):
        shapes = [(*shape[:-2], 1, 1) for shape in shapes[:3] if min(map(len, shapes[:2])) > 1]
    elif not isinstance(node.op, Pointwise) and node.op.name != "broadcast":
        return
    for shape in shapes:
        pairs = zip(reversed(shape), reversed(result), strict=False)
        yield from (Constraint(size, "==", whole) for size, whole in pairs if size not in (1, whole))


def _mask_lengths(graph: Graph, names: Sequence[str]) -> Iterator[Constraint]:
    """A mask with a length of its own spans a cache and the new positions, and exporters do not say so."""
    sources = [node.outputs[0] for node in graph.nodes if is_supplied(node.op)]
    elsewhere = symbols(size for t in sources if not is_mask_name(t.name) for size in t.type.shape or ())
    for length in (t.shape[-1] for t in sources if is_mask_name(t.name) and t.type.shape):
        if isinstance(length, Expr) and length.symbols.isdisjoint(elsewhere):
            yield Constraint(length, ">=", sum(symbol(name) for name in names if name in elsewhere))


def _search(names: Sequence[str], constraints: Sequence[Constraint]) -> dict[str, int] | None:
    """Solve each group of symbols that constraints tie together, by itself."""
    group = {name: [name] for name in names}
    due: dict[str, list[Constraint]] = {name: [] for name in names}
    for constraint in constraints:
        tied = symbols(constraint)
        due[max(tied)].append(constraint)
        largest = max((group[name] for name in tied), key=len)
        for name in tied:
            if (members := group[name]) is not largest:
                largest += members
                group.update(dict.fromkeys(members, largest))
    values: dict[str, int] = {}
    taken: set[int] = set()
    for members in {id(members): members for members in group.values()}.values():
        if (found := _solve({name: due[name] for name in sorted(members)}, taken)) is None:
            return None
        values |= found
        taken.update(found.values())
    return {name: values[name] for name in names}


def _solve(due: Mapping[str, Sequence[Constraint]], taken: set[int]) -> dict[str, int] | None:
    sides = (side for constraints in due.values() for c in constraints for side in (c.left, c.right))
    mentioned = sorted({abs(coefficient) for side in sides for _, coefficient in terms(side)})
    for distinct, ceiling in itertools.product((True, False), _CEILINGS):
        small = [n for n in range(3, ceiling + 1) if n not in taken or not distinct or len(taken) > _CEILINGS[0]]
        candidates = list(dict.fromkeys((*small, 2, 1, *mentioned))) if ceiling > _CEILINGS[1] else small
        if (values := _backtrack(due, candidates, distinct)) is not None:
            return values
    return None


def _backtrack(
    due: Mapping[str, Sequence[Constraint]], candidates: Sequence[int], distinct: bool
) -> dict[str, int] | None:
    """Values in the order of `due`, which lists each constraint under the last of its symbols."""
    names = list(due)
    values: dict[str, int] = {}
    stack = [iter(candidates)]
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
            tied = any(c.relation == "==" and len(symbols(c)) < 3 for c in due[names[len(stack)]])
            stack.append(iter([n for n in candidates if not uses[n]] if distinct and not tied else candidates))
    return None


def _holds(constraint: Constraint, values: Mapping[str, int]) -> bool:
    try:
        return bool(constraint.substitute(values).holds)
    except Error:  # a division by zero
        return False
