import copy
import pickle

import pytest
from hypothesis import given

from ffcli.errors import Error
from ffcli.sp import BinaryParallel, BinarySeries, Parallel, Series, decompose, leaves, to_binary, to_nary
from ffcli.sp.tree import critical_path, map_leaves, walk
from tests.sp.oracle import dags, orderings

TREE = Series("a", Parallel("b", "c", "d"), "e")


def test_order_matters_in_series_and_not_in_parallel():
    assert Series(1, 2) != Series(2, 1)
    assert {Parallel(1, Series(2, 3))} == {Parallel(Series(2, 3), 1)}
    assert Parallel(1, 1, 2) != Parallel(1, 2, 2)
    assert Series(1, 2) not in (Parallel(1, 2), BinarySeries(1, 2), Series("1", "2"), (1, 2))


@pytest.mark.parametrize("children", [(), ("a",), ("a", Series("b", "c"))])
def test_a_tree_that_is_not_flat_is_refused(children):
    with pytest.raises(Error, match="two or more children"):
        Series(*children)


def test_a_tree_prints_as_the_code_that_makes_it():
    assert repr(TREE) == "Series('a', Parallel('b', 'c', 'd'), 'e')"


def test_a_walk_enters_and_leaves_each_composition():
    tree = Series(1, 2)
    assert list(walk(tree)) == [("enter", tree), ("leaf", 1), ("leaf", 2), ("exit", tree)]


def test_binary_trees_nest_to_the_side_asked_for():
    left, right = to_binary(TREE, "left"), to_binary(TREE, "right")
    assert left == BinarySeries(BinarySeries("a", BinaryParallel(BinaryParallel("b", "c"), "d")), "e")
    assert right == BinarySeries("a", BinarySeries(BinaryParallel("b", BinaryParallel("c", "d")), "e"))
    assert (left.right, right.left, to_binary(left, "right")) == ("e", "a", right)
    with pytest.raises(Error, match="unknown associativity"):
        to_binary(TREE, "up")


@pytest.mark.parametrize("side", ["left", "right"])
@given(dags())
def test_a_binary_tree_orders_alike_and_converts_back(side, dag):
    tree = decompose(dag).tree
    assert orderings(to_binary(tree, side)) == orderings(tree)
    assert to_nary(to_binary(tree, side)) == tree


@pytest.mark.slow
def test_a_tree_far_deeper_than_the_call_stack_is_an_ordinary_value():
    tree = 0
    for i in range(1, 20_001):
        tree = (Series if i % 2 else Parallel)(i, tree)
    twin = pickle.loads(pickle.dumps(tree))
    assert {tree} == {twin}
    assert repr(copy.deepcopy(tree)).count("(") == 20_000
    assert leaves(map_leaves(to_binary(tree), str))[-1] == "0"
    assert critical_path(tree, lambda leaf: 1) == 10_001
