import pytest

from ffcli.errors import Error
from ffcli.rewrite.rule import Rule
from ffcli.rewrite.substitute import apply_rules, find_sites
from tests.rewrite.graphs import check_same, graph, ops

STACK = (["p = x @ u", "q = x @ v"], ["p, q = split(x @ concat(u, v, axis=1), axis=1, sizes=[u.shape[1], v.shape[1]])"])


def rule(match, replace, where=(), name="mine"):
    return Rule(name, "", match, replace, where, origin="rules.json")


def rewritten(model, *rules, at=None):
    result = apply_rules(model, rules, at).graph
    check_same(model, result)
    return result


def test_a_shared_intermediate_stays_for_its_other_reader():
    model = graph(lambda b, x: [b.neg(h := b.neg(x, name="h")), b.exp(h)], x=[3])
    result = rewritten(model, rule("neg(neg(x))", "x * 1"))
    assert ops(result) == ["neg", "scalar_mul", "exp"]


def test_an_intermediate_that_nothing_else_reads_goes():
    model = graph(lambda b, x: b.exp(b.neg(b.neg(x))), x=[3])
    assert ops(rewritten(model, rule("--x", "x"))) == ["exp"]


def test_dead_nodes_that_a_rule_did_not_touch_stay():
    model = graph(lambda b, x: (b.exp(x), b.relu(b.relu(x)))[1], x=[3])
    assert ops(rewritten(model, rule("relu(relu(x))", "relu(x)"))) == ["exp", "relu"]


def test_one_match_replaces_several_outputs():
    model = graph(lambda b, x, u, v: [b.exp(b.matmul(x, u)), b.matmul(x, b.exp(v))], x=["n", 3], u=[3, 4], v=[3, 5])
    assert ops(rewritten(model, rule(*STACK))) == ["exp", "concat", "matmul", "split", "exp"]


def test_a_match_that_would_make_a_cycle_is_left():
    model = graph(lambda b, x, u: b.matmul(x, b.relu(b.matmul(x, u))), x=[3, 3], u=[3, 3])
    outcome = apply_rules(model, [rule(*STACK)])
    assert outcome.graph == model
    assert "cycle" in outcome.reason


def test_two_rewrites_that_would_make_a_cycle_together_are_not_both_made():
    def crossed(b, x, y, u):
        first, second = b.matmul(x, u), b.matmul(y, u)
        return b.matmul(x, b.exp(b.exp(second))), b.matmul(y, b.exp(first))

    assert ops(rewritten(graph(crossed, x=[3, 3], y=[3, 3], u=[3, 3]), rule(*STACK))).count("matmul") == 3


def test_a_pattern_tells_the_outputs_of_one_node_apart():
    def halves(b, x):
        first, second = b.split(x, [2, 2])
        return b.exp(b.concat([first, second])), b.concat([second, first])

    result = rewritten(graph(halves, x=[4]), rule(["a, b = split(x, axis=k)", "concat(a, b, axis=k)"], "x"))
    assert ops(result) == ["split", "exp", "concat"]


def test_one_output_of_a_node_can_be_replaced_while_another_stays():
    model = graph(lambda b, x: b.split(x, [1, 3]), x=[4])
    first = rule("a, b = split(x, sizes=s)", "a = slice(x, axes=0, starts=0, ends=s[0])", "a.uses > 0")
    assert sorted(ops(rewritten(model, first))) == ["slice", "split"]


def test_two_outputs_may_become_the_same_tensor():
    model = graph(lambda b, x: [b.exp(x), b.exp(x)], x=[4])
    assert ops(rewritten(model, rule(["p = exp(x)", "q = exp(x)"], ["p = exp(x)", "q = p"]))) == ["exp", "identity"]


def test_a_repeated_name_is_the_same_tensor():
    model = graph(lambda b, x, y: [b.add(x, x), b.add(x, y)], x=[3], y=[3])
    assert ops(rewritten(model, rule("a + a", "a * 2"))) == ["scalar_mul", "add"]


def test_a_number_matches_a_constant_on_either_side_and_a_scalar_operator():
    model = graph(lambda b, x: [b.mul(b.constant(value=2), x), b.scalar_mul(x, 2), b.scalar_mul(x, 3)], x=[3])
    assert ops(rewritten(model, rule("x * 2", "x + x"))) == ["add", "add", "scalar_mul"]


def test_a_constant_that_adds_axes_is_not_a_number():
    model = graph(lambda b, x: b.mul(x, b.constant(value=[[2]])), x=[3])
    assert rewritten(model, rule("x * 2", "x + x")) == model


def test_a_condition_on_symbols_must_hold_for_every_value():
    twice = rule("relu(relu(x))", "relu(x)", "x.shape[0] > 1")
    for size, left in [("n", 2), ("n + 2", 1), (1, 2), (2, 1)]:
        assert len(ops(rewritten(graph(lambda b, x: b.relu(b.relu(x)), x=[size]), twice))) == left


def test_a_rule_that_would_add_a_constraint_is_left_at_every_match():
    model = graph(lambda b, x: [b.exp(x), b.exp(x)], x=["n"])
    halved = rule("exp(x)", "reshape(exp(reshape(x, shape=[2, -1])), shape=x.shape)", "x.rank == 1")
    assert rewritten(model, halved) == model


@pytest.mark.parametrize(
    ("replace", "words"),
    [
        ("transpose(x)", r'rule "mine".* changes the shape of "y" from \[n, 4\] to \[4, n\]'),
        ("reduce_sum(x)", "changes the shape"),
        ("cast(x, dtype='int64')", "changes the type"),
        ("x @ full(shape=[5, 4])", "columns"),
        ("linear(x, out_features=4)", "makes no weights"),
        ("weight(shape=x.shape)", "makes no inputs or weights"),
        ("3", "not a tensor"),
        ("reshape(x, shape=[1] * 99999999999)", "expected numbers"),
        ("reshape(x, shape=order(99999999999))", "past the limit"),
        ("x * 9 ** 9 ** 9", "has no value"),
        ("replicate(degree=2)", "expected 1 input"),
    ],
)
def test_a_replacement_that_does_not_fit_is_refused(replace, words):
    with pytest.raises(Error, match=words):
        apply_rules(graph(lambda b, x: b.relu(x, name="y"), x=["n", 4]), [rule("relu(x)", replace)])


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([rule("a + b", "b + a", name="swap")], 'rule "swap" never ends'),
        ([rule("relu(x)", "relu(relu(x)) + relu(x)", name="grow")], 'rule "grow" never ends'),
        ([rule("relu(x)", "abs(x)", name="there"), rule("abs(x)", "relu(x)", name="back")], '"back", "there" never'),
        ([rule("relu(x)", "abs(x)", name="fine"), rule("abs(x)", "abs(-x)", name="loop")], 'rule "loop" never'),
    ],
)
def test_rules_that_never_end_are_stopped_and_named(rules, words):
    with pytest.raises(Error, match=words):
        apply_rules(graph(lambda b, x: b.add(b.relu(x), x), x=[3]), rules)


def test_a_long_chain_of_rewrites_is_not_taken_for_an_endless_one():
    def chain(b, x):
        for _ in range(1500):
            x = b.relu(x)
        return x

    assert ops(apply_rules(graph(chain, x=[3]), [rule("relu(relu(x))", "relu(x)")]).graph) == ["relu"]


def test_at_rewrites_the_one_match_that_holds_a_node():
    model = graph(lambda b, x, y: [b.neg(b.neg(x, name="inner")), b.neg(b.neg(y, name="other"))], x=[3], y=[3])
    twice = rule("--x", "x * 1")
    assert ops(rewritten(model, twice, at="other")) == ["neg", "neg", "scalar_mul"]
    assert [site.nodes for site in find_sites(model, [twice])] == [("neg", "inner"), ("neg_1", "other")]


def test_a_rule_that_would_never_end_can_be_applied_once():
    model = graph(lambda b, x, y: b.add(x, y, name="sum"), x=[3], y=[3])
    assert rewritten(model, rule("a + b", "b + a"), at="sum").producers["sum"].inputs == ("y", "x")
