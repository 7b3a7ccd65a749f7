"""The order of a picture's leaves. It is always topological, so boxes over ranges of it never form a cycle.

A repeat is found as a periodic stretch of this order, and a scope's box is a stretch of it. So the order has two jobs:

- `canonical_order` depends on structure alone, so that like blocks are listed alike whatever a file's order. It is a
  depth-first post-order from the outputs, with what many blocks share (a mask, rotary tables) moved to the front.
- `order_by_scope` then brings each scope's leaves together, as far as the edges let it.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from ffcli.ir.names import common_prefix
from ffcli.render.picture.folding.scopes import moved_out
from ffcli.render.picture.leaves.leaf import Appearance, Leaf, SharedComputation, reordered

#: Like leaves that read one tensor belong to different blocks if they are this many edges apart.
_BLOCK_DEPTH = 4
#: A shared computation with fewer leaves gets no box.
_LEAST_SHARED = 3


def canonical_order(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Each leaf as late as it can come, but for those that many blocks share, which come first.

    An exporter computes a mask where the first layer needs it, which would make that layer unlike the rest.
    Such leaves leave the layer's scope too.
    """
    overall = _depths(leaves, ())
    shared = _shared(leaves, overall)
    # A long way to a shared leaf would order the first block's operands unlike those of the later ones.
    depth = _depths(leaves, shared)
    read = {source for leaf in leaves for source, _ in leaf.reads}
    sinks = [index for index in range(len(leaves)) if index not in read]
    deepest = sorted(sinks, key=overall.__getitem__)[-1:]
    order = _depth_first(leaves, depth, [*sorted(shared, key=overall.__getitem__), *deepest, *sinks])
    return reordered(_with_shared_computations(_with_shared_moved_out(leaves, shared), shared), order)


def _depths(leaves: Sequence[Leaf], ignored: Container[int]) -> list[int]:
    """The longest chain that ends at each leaf, among those that pass no ignored one."""
    depth: list[int] = []
    for leaf in leaves:
        depth.append(1 + max((depth[source] for source, _ in leaf.reads if source not in ignored), default=0))
    return depth


def _shared(leaves: Sequence[Leaf], depth: Sequence[int]) -> dict[int, list[int]]:
    """The leaves that several blocks read in the same way, each with those readers.

    Readers that are far apart from the inputs are in different blocks. So may those be that are far apart only
    from the outputs, as with an encoder's result; but a query and a value are too, and that happens in each block.
    """
    uses: dict[tuple[int, Appearance, int], list[int]] = {}
    height = [0] * len(leaves)
    for index in reversed(range(len(leaves))):
        for position, (source, _) in enumerate(leaves[index].reads):
            uses.setdefault((source, leaves[index].appearance, position), []).append(index)
            height[source] = max(height[source], height[index] + 1)
    forks = {use: readers for use, readers in uses.items() if len(readers) > 1}
    kinds = {use: (leaves[use[0]].appearance, *use[1:], _spread(readers, height)) for use, readers in forks.items()}
    times = Counter(kinds.values())
    shared: dict[int, list[int]] = {}
    for use, readers in reversed(forks.items()):
        if _spread(readers, depth) >= _BLOCK_DEPTH or (times[kinds[use]] == 1 and kinds[use][-1] >= _BLOCK_DEPTH):
            shared.setdefault(use[0], []).extend(readers)
    return shared


def _spread(indices: Sequence[int], levels: Sequence[int]) -> int:
    return max(levels[i] for i in indices) - min(levels[i] for i in indices)


def _depth_first(leaves: Sequence[Leaf], depth: Sequence[int], roots: Sequence[int]) -> list[int]:
    """A leaf after all that it reads, the longest chain first."""
    order = []
    seen = bytearray(len(leaves))
    stack = list(reversed(roots))
    while stack:
        index = stack.pop()
        if index < 0:
            order.append(~index)
        elif not seen[index]:
            seen[index] = True
            sources = [source for source, _ in reversed(leaves[index].reads)]
            stack += [~index, *sorted(sources, key=depth.__getitem__)]
    return order


def _with_shared_moved_out(leaves: Sequence[Leaf], shared: dict[int, list[int]]) -> list[Leaf]:
    """Move a shared leaf out of the scope of one of its readers, and with it the leaves that only feed it."""
    result = list(leaves)
    moving: dict[int, tuple[str, ...]] = {}
    staying: set[int] = set()
    for index in reversed(range(len(leaves))) if shared else ():
        leaf = leaves[index]
        outer = None if index in staying else moving.get(index)
        if index in shared:
            scopes = [leaves[reader].scope for reader in shared[index]]
            common = common_prefix(scopes)
            branches = {scope[: len(common) + 1] for scope in scopes}
            if len(branches) > 1 and leaf.scope[: len(common) + 1] in branches:
                outer = leaf.scope[: len(common) + 1]
        if outer and leaf.scope[: len(outer)] == outer:
            result[index] = moved_out(leaf, outer)
            moving.update((source, outer) for source, _ in leaf.reads)
        else:
            staying.update(source for source, _ in leaf.reads)
    return result


def _with_shared_computations(leaves: list[Leaf], shared: dict[int, list[int]]) -> list[Leaf]:
    """Marks the computations that blocks share and that no layer precedes: masks, and tables of rotary angles."""
    is_light: list[bool] = []
    for leaf in leaves:
        is_a_layer = leaf.appearance.family in ("matrix", "attention", "norm", "parallel", "task") or bool(
            leaf.appearance.fault
        )
        is_light.append(not is_a_layer and not leaf.results and all(is_light[source] for source, _ in leaf.reads))
    # Each shared leaf with all behind it but the inputs. Those that have a leaf in common are joined.
    computation_of: dict[int, set[int]] = {}
    for end in filter(is_light.__getitem__, shared):
        steps, pending = set(), [end]
        while pending:
            index = pending.pop()
            if index not in steps and not leaves[index].appearance.is_input:
                steps |= computation_of.get(index, {index})
                pending += [source for source, _ in leaves[index].reads]
        computation_of.update(dict.fromkeys(steps, steps))
    for steps in {min(steps): steps for steps in computation_of.values() if len(steps) >= _LEAST_SHARED}.values():
        operators = {leaves[index].appearance.operator for index in steps}
        read_by = {leaves[reader].appearance.family for index in steps for reader in shared.get(index, ())}
        read = [leaves[source].title for index in steps for source, _ in leaves[index].reads]
        names = ["rotary tables"] if {"cos", "sin"} <= operators else []
        if (not names and "attention" in read_by) or any("mask" in name for name in read):
            names.append("mask")
        scope = common_prefix([leaves[index].scope for index in steps])
        for index in steps:
            leaves[index] = leaves[index]._replace(
                scope=scope, shared_computation=SharedComputation(min(steps), ", ".join(names))
            )
    return leaves


def order_by_scope(leaves: Sequence[Leaf], paths: Sequence[tuple[str, ...]]) -> list[int]:
    """A topological order in which the leaves of each scope lie side by side, given each leaf's path of scopes.

    That cannot be where a path leaves a scope and comes back, as with a module that is called twice. Such a scope
    is left in several parts.
    """
    order: list[int] = []
    pending = [(list(range(len(leaves))), 0)]
    while pending:
        indices, depth = pending.pop()
        if len(indices) == 1:
            order += indices
            continue
        groups: dict[str | int, list[int]] = {}
        for index in indices:
            groups.setdefault(paths[index][depth] if depth < len(paths[index]) else index, []).append(index)
        parts = list(groups.values())
        if [index for part in parts for index in part] != indices:
            parts = list(_schedule(leaves, parts))
        pending += [(part, depth + 1) for part in reversed(parts)]
    return order


def _schedule(leaves: Sequence[Leaf], groups: list[list[int]]) -> Iterator[list[int]]:
    """Kahn's algorithm on groups of leaves. Where every group waits for another, one is split."""
    group_of = {index: number for number, group in enumerate(groups) for index in group}
    waiting = [0] * len(groups)
    awaited_by: dict[int, list[int]] = {}
    for index, number in group_of.items():
        for source, _ in leaves[index].reads:
            if group_of.get(source, number) != number:
                waiting[number] += 1
                awaited_by.setdefault(source, []).append(number)

    def place(number: int) -> tuple[int, int]:
        # A scope goes where its middle is, since a few of its leaves may come far earlier or later than the rest.
        return groups[number][len(groups[number]) // 2], number

    ready = sorted(place(number) for number in range(len(groups)) if not waiting[number])
    awaited = iter(sorted(awaited_by))
    while group_of:
        if ready:
            part = groups[heapq.heappop(ready)[1]]
            for index in part:
                del group_of[index]
        else:
            # The earliest leaf that another group waits for needs only leaves of its own group.
            number = group_of[next(index for index in awaited if index in group_of)]
            part = _wanted_now(leaves, groups[number], group_of, awaited_by)
            for index in part:
                del group_of[index]
            groups[number] = [index for index in groups[number] if index in group_of]
        yield part
        for index in part:
            for number in awaited_by.get(index, ()):
                waiting[number] -= 1
                if not waiting[number]:
                    heapq.heappush(ready, place(number))


def _wanted_now(
    leaves: Sequence[Leaf], group: list[int], unplaced: Container[int], awaited: Container[int]
) -> list[int]:
    """The leaves of a group that could be placed now, less those that no other group is waiting for."""
    ready: set[int] = set()
    for index in group:
        if all(source in ready or source not in unplaced for source, _ in leaves[index].reads):
            ready.add(index)
    wanted = {index for index in ready if index in awaited}
    for index in reversed(group):
        if index in wanted:
            wanted.update(source for source, _ in leaves[index].reads if source in ready)
    return sorted(wanted)
