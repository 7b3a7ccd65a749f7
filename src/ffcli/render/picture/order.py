"""An order of steps that depends on structure alone, so that like blocks read alike whatever a file's order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence

from ffcli.ir.names import common_prefix
from ffcli.render.picture.steps import Face, Step, reordered

#: Like steps that read one tensor belong to different blocks if they are this many steps apart.
_BLOCK_DEPTH = 4


def canonical(steps: Sequence[Step]) -> list[Step]:
    """Each step as late as it can come, but for those that many blocks share, which come first.

    An exporter computes a mask where the first layer needs it, which would make that layer unlike the rest.
    Such steps leave the layer's scope too.
    """
    overall = _depths(steps, ())
    shared = _shared(steps, overall)
    # A long way to a shared step would order the first block's operands unlike those of the later ones.
    depth = _depths(steps, shared)
    read = {source for step in steps for source, _ in step.reads}
    sinks = [index for index in range(len(steps)) if index not in read]
    deepest = sorted(sinks, key=overall.__getitem__)[-1:]
    order = _depth_first(steps, depth, [*sorted(shared, key=overall.__getitem__), *deepest, *sinks])
    return reordered(_hoisted(steps, shared), order)


def _depths(steps: Sequence[Step], ignored: Container[int]) -> list[int]:
    """The longest chain that ends at each step, among those that pass no ignored one."""
    depth: list[int] = []
    for step in steps:
        depth.append(1 + max((depth[source] for source, _ in step.reads if source not in ignored), default=0))
    return depth


def _shared(steps: Sequence[Step], depth: Sequence[int]) -> dict[int, list[int]]:
    """The steps that several blocks read in the same way, each with those readers.

    Readers that are far apart from the inputs are in different blocks. So may those be that are far apart only
    from the outputs, as with an encoder's result; but a query and a value are too, and that happens in each block.
    """
    uses: dict[tuple[int, Face, int], list[int]] = {}
    height = [0] * len(steps)
    for index in reversed(range(len(steps))):
        for position, (source, _) in enumerate(steps[index].reads):
            uses.setdefault((source, steps[index].face, position), []).append(index)
            height[source] = max(height[source], height[index] + 1)
    forks = {use: readers for use, readers in uses.items() if len(readers) > 1}
    kinds = {use: (steps[use[0]].face, *use[1:], _spread(readers, height)) for use, readers in forks.items()}
    times = Counter(kinds.values())
    shared: dict[int, list[int]] = {}
    for use, readers in reversed(forks.items()):
        if _spread(readers, depth) >= _BLOCK_DEPTH or (times[kinds[use]] == 1 and kinds[use][-1] >= _BLOCK_DEPTH):
            shared.setdefault(use[0], []).extend(readers)
    return shared


def _spread(indices: Sequence[int], levels: Sequence[int]) -> int:
    return max(levels[i] for i in indices) - min(levels[i] for i in indices)


def _depth_first(steps: Sequence[Step], depth: Sequence[int], roots: Sequence[int]) -> list[int]:
    """A step after all that it reads, the longest chain first."""
    order = []
    seen = bytearray(len(steps))
    stack = list(reversed(roots))
    while stack:
        index = stack.pop()
        if index < 0:
            order.append(~index)
        elif not seen[index]:
            seen[index] = True
            sources = [source for source, _ in reversed(steps[index].reads)]
            stack += [~index, *sorted(sources, key=depth.__getitem__)]
    return order


def _hoisted(steps: Sequence[Step], shared: dict[int, list[int]]) -> list[Step]:
    """Move a shared step out of the scope of one of its readers, and with it the steps that only feed it."""
    result = list(steps)
    moving: dict[int, tuple[str, ...]] = {}
    staying: set[int] = set()
    for index in reversed(range(len(steps))) if shared else ():
        step = steps[index]
        outer = None if index in staying else moving.get(index)
        if index in shared:
            scopes = [steps[reader].scope for reader in shared[index]]
            common = common_prefix(scopes)
            branches = {scope[: len(common) + 1] for scope in scopes}
            if len(branches) > 1 and step.scope[: len(common) + 1] in branches:
                outer = step.scope[: len(common) + 1]
        if outer and step.scope[: len(outer)] == outer:
            result[index] = step._replace(scope=outer[:-1])
            moving.update((source, outer) for source, _ in step.reads)
        else:
            staying.update(source for source, _ in step.reads)
    return result
