"""How far `synchronize` is from the best possible tree: `python -m benchmarks.sp_optimum [MOST_NODES]`.

Every partial order that is not SP is tried in each of its topological numberings, with random costs.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from functools import cache
from itertools import combinations
from statistics import fmean

from ffcli.sp import Dag, decompose


def partial_orders(size: int) -> Iterator[tuple[frozenset[int], ...]]:
    """Each as the ancestors of nodes `0 .. size - 1`."""
    if not size:
        yield ()
        return
    for ancestors in partial_orders(size - 1):
        for count in range(size):
            for below in map(frozenset, combinations(range(size - 1), count)):
                if all(ancestors[node] <= below for node in below):
                    yield (*ancestors, below)


def optimum(dag: Dag) -> float:
    """The least critical path of any tree that has each node once: try every split of every set of nodes."""
    cost = [dag.cost_of()[node] for node in dag.order]
    needs = [0]
    for sources in dag.digraph.pred:
        needs += [mask | sum(1 << source for source in sources) for mask in needs]

    @cache
    def best(part: int) -> float:
        if part.bit_count() == 1:
            return cost[part.bit_length() - 1]
        lengths = []
        first = part
        while first := (first - 1) & part:
            rest = part ^ first
            if not needs[first] & rest:
                join = sum if needs[rest] & first else max
                lengths.append(join((best(first), best(rest))))
        return min(lengths)

    return best(len(needs) - 1)


def ratios(size: int) -> Iterator[float]:
    rng = random.Random(size)
    for ancestors in partial_orders(size):
        edges = [(source, node) for node, below in enumerate(ancestors) for source in below]
        dag = Dag(range(size), edges, {node: rng.randint(1, 9) for node in range(size)})
        result = decompose(dag)
        if result.method == "synchronize":
            yield result.critical_path.tree / optimum(dag)


def main(most: int) -> None:
    print("| nodes | DAGs | optimal | mean ratio | worst ratio |\n|--:|--:|--:|--:|--:|")
    for size in range(4, most + 1):
        found = list(ratios(size))
        share = found.count(1) / len(found)
        print(f"| {size} | {len(found):,} | {share:.3%} | {fmean(found):.5f} | {max(found):.3f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
