"""An order of steps that depends on structure alone, so that like blocks read alike whatever a file's order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import takewhile

from ffcli.render.picture.steps import Step, reordered

#: Like steps that read one tensor belong to different blocks if they are this many steps apart.
_BLOCK_DEPTH = 4


def canonical(steps: Sequence[Step]) -> list[Step]:
    """Each step as late as it can come, but for those that many blocks share, which come first.

    An exporter computes a mask where the first layer needs it, which would make that layer unlike the rest.
    Such steps leave the layer's scope too.
    """
    depth: list[int] = []
    for step in steps:
        depth.append(1 + max((depth[source] for source, _ in step.reads), default=0))
    shared = _shared(steps, depth)
    read = {source for step in steps for source, _ in step.reads}
    sinks = [index for index in range(len(steps)) if index not in read]
    deepest = sorted(sinks, key=depth.__getitem__)[-1:]
    order = _depth_first(steps, depth, [*sorted(shared, key=depth.__getitem__), *deepest, *sinks])
    return reordered(_hoisted(steps, shared), order)


def _shared(steps: Sequence[Step], depth: Sequence[int]) -> dict[int, list[int]]:
    """The steps that several blocks read in the same way, each with those readers."""
    uses: dict[tuple[int, Hashable, int], list[int]] = {}
    for index, step in enumerate(steps):
        for position, (source, _) in enumerate(step.reads):
            uses.setdefault((source, step.face, position), []).append(index)
    shared: dict[int, list[int]] = {}
    for (source, _, _), readers in uses.items():
        if len(readers) > 1 and max(depths := [depth[i] for i in readers]) - min(depths) >= _BLOCK_DEPTH:
            shared.setdefault(source, []).extend(readers)
    return shared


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
            common = list(takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False)))
            branches = {scope[: len(common) + 1] for scope in scopes}
            if len(branches) > 1 and step.scope[: len(common) + 1] in branches:
                outer = step.scope[: len(common) + 1]
        if outer and step.scope[: len(outer)] == outer:
            result[index] = step._replace(scope=outer[:-1])
            moving.update((source, outer) for source, _ in step.reads)
        else:
            staying.update(source for source, _ in step.reads)
    return result
