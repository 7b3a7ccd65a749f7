"""The definitions, by brute force, for tests to hold the algorithms against."""

import random
from itertools import combinations, permutations

import networkx as nx
from hypothesis import strategies as st

from ffcli.sp import Composition, Dag


def paths(dag):
    graph = nx.DiGraph(dag.edges)
    return {(u, v) for u in graph for v in nx.descendants(graph, u)}


def pasts(tree, past=frozenset()):
    """Each leaf with the leaves that the tree puts before it."""
    if not isinstance(tree, Composition):
        return [(tree, past)]
    found = []
    for child in tree.children:
        below = pasts(child, past)
        found += below
        if tree.kind == "series":
            past = past | {leaf for leaf, _ in below}
    return found


def orderings(tree):
    return {(u, v) for v, past in pasts(tree) for u in past}


def is_n(four, order):
    a, b, c, d = four
    among = {pair for pair in permutations(four, 2) if pair in order}
    return len(set(four)) == 4 and among == {(a, c), (a, d), (b, d)}


def has_n(order):
    return any(is_n((a, b, c, d), order) for (a, c), (b, d) in permutations(order, 2) if (a, d) in order)


def all_dags(size):
    pairs = list(combinations(range(size), 2))
    for chosen in range(2 ** len(pairs)):
        yield Dag(range(size), [pair for i, pair in enumerate(pairs) if chosen >> i & 1])


def random_dag(rng, most):
    names = rng.sample(range(100), rng.randint(1, most))
    density = rng.uniform(0.5, 6) / len(names)
    edges = [pair for pair in combinations(names, 2) if rng.random() < density]
    return Dag(sorted(names), edges, {name: rng.randint(0, 9) for name in names})


def dags(most=14):
    return st.integers(0, 2**32).map(lambda seed: random_dag(random.Random(seed), most))


def nest(depth, core=(("core",), ())):
    """Each level opens, runs the next level beside one node and closes, and has a shortcut edge."""
    nodes, edges = list(core[0]), list(core[1])
    first = last = core[0]
    for i in range(depth):
        start, side, end = f"open{i}", f"side{i}", f"close{i}"
        nodes += [start, side, end]
        edges += [(start, v) for v in (*first, side, end)] + [(u, end) for u in (*last, side)]
        first, last = [start], [end]
    return Dag(nodes, edges)


N_EDGES = (("a", "c"), ("a", "d"), ("b", "d"))
N = Dag("abcd", N_EDGES)
