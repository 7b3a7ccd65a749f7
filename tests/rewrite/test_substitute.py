import pytest

from ffcli.errors import Error
from ffcli.rewrite.catalogue import Catalogue
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.rules.parallelizing import Division
from ffcli.rewrite.substitute import apply_rules, find_sites, substitute
from tests.rewrite.graphs import check_same, graph, ops
from tests.rewrite.samples import layer_norm_export, newer_export

MESH = {"data": 2, "tensor": 4}


def mlp(b, x):
    return b.linear(b.relu(b.linear(x, 8, name="up"), name="act"), 4, name="down")


def divided(model, name, at=None, **division):
    result = apply_rules(model, Catalogue(division=Division(**division)).select([name]), at).graph
    check_same(model, result)
    return result


def node(model, name):
    return next(node for node in model.nodes if node.name == name)


def test_a_fused_layer_keeps_its_name_and_makes_the_activations_tensor():
    fused = node(substitute(graph(mlp, x=[2, 4]), ["Fuse_Activation "]), "up")
    assert (fused.op.activation, fused.inputs, fused.outputs[0].name) == ("relu", ("x", "up.weight", "up.bias"), "act")


def test_an_activation_is_not_fused_where_the_layer_would_run_twice():
    model = graph(lambda b, x: [h := b.linear(x, 3), b.relu(h), b.gelu(b.linear(x, 3), "tanh")], x=[2, 4])
    assert substitute(model, ["fuse-activation"]) == model


def test_layers_are_not_merged_when_one_makes_the_others_weight():
    model = graph(lambda b, x: b.linear(x, b.linear(x, 4, use_bias=False), 4, use_bias=False), x=[4, 4])
    assert substitute(model, ["merge-linears"]) == model


def test_merging_and_splitting_layers_together_never_ends():
    with pytest.raises(Error, match='"merge-linears", "split-linear" never end'):
        substitute(graph(lambda b, x: [b.linear(x, 2), b.linear(x, 3)], x=[4]), ["merge-linears", "split-linear"])


def test_matches_lists_each_place_once():
    model = graph(lambda b, x: [b.linear(x, 2, name=name) for name in "qkv"], x=[4])
    assert find_sites(model, Catalogue().select(["algebraic"])) == [("merge-linears", "q", ("q", "k", "v"))]


def test_exported_attention_becomes_one_node_on_the_unrepeated_heads():
    result = substitute(graph(newer_export, x=["n", "s", 8]), ["recognize"])
    assert ops(result) == [*["linear", "reshape", "transpose"] * 3, "attention"]
    query, key, value, mask = result.operand_types(result.nodes[-1])
    assert (query.shape[1], key.shape[1], value.shape[1], mask.dtype) == (4, 2, 2, "bool")
    assert result.nodes[-1].op.scale is None


def test_recognition_at_any_node_of_a_match_takes_in_all_of_it():
    model = graph(lambda b, x: layer_norm_export(b, layer_norm_export(b, x)), x=[2, 8])
    result = substitute(model, ["recognize-layer-norm"], at="sqrt")
    assert ops(result)[:2] == ["layer_norm", "reduce_mean"]


def test_a_scale_along_another_axis_is_not_taken_for_a_norms_weight():
    model = graph(lambda b, x: b.mul(b.layer_norm(x, [0], affine=False), b.weight(shape=[4])), x=[4, 4])
    assert substitute(model, ["recognize"]) == model


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("partition-linear-combine", ((4, 1), 1)),
        ("replicate-linear-combine", ((1, 4), 1)),
        ("partition-linear-reduce", ((1, 1), 4)),
    ],
)
def test_each_form_divides_a_linear_layer_its_own_way(name, degrees):
    result = divided(graph(mlp, x=["batch", 4]), name, at="up", degree=4)
    assert node(result, "up").outputs[0].type.parallel[:2] == degrees
    assert not node(result, "down").mapping


def test_a_symbolic_size_that_is_sliced_gets_a_constraint():
    assert list(map(str, divided(graph(mlp, x=["batch", 4]), "parallelize").constraints)) == ["batch % 2 == 0"]


def test_the_axis_is_the_first_that_fits_or_the_one_that_is_named():
    model = graph(lambda b, x: b.softmax(x, name="y"), x=[3, 4, 4, 4])
    assert node(divided(model, "partition-softmax-combine"), "y").mapping[0].inputs == (1,)
    assert node(divided(model, "partition-softmax-combine", axis=-2), "y").mapping[0].inputs == (2,)
    with pytest.raises(Error, match="no such way"):
        divided(model, "partition-softmax-combine", at="y", axis=3)


def test_rules_divide_over_one_mesh_axis_after_another():
    result = divided(divided(graph(mlp, MESH, x=[4, 4]), "partition-combine"), "replicate-linear-combine")
    assert node(result, "up").outputs[0].type.parallel.layout.shard == (("data",), ("tensor",))
    with pytest.raises(Error, match="needs a mesh axis of that size"):
        divided(result, "partition-combine", at="up", degree=3)


def test_dividing_and_cancelling_give_megatrons_layout():
    model = graph(mlp, x=[4, 4])
    result = divided(divided(model, "replicate-combine", at="up"), "partition-reduce", at="down")
    result = substitute(result, ["redistribute"])
    check_same(model, result)
    assert [op for op in ops(result) if op in ("combine", "reduction")] == ["reduction"]


@pytest.mark.parametrize(
    "steps",
    [
        lambda b, w: b.combine(b.repartition(w, 0, 2), 0, 2),
        lambda b, w: b.replicate(b.combine(b.repartition(w, 0, 2), 0, 2), 2),
        lambda b, w: b.combine(b.repartition(w, 0, 4), 0, 2),
        lambda b, w: b.replicate(b.repartition(b.combine(b.repartition(w, 0, 2), 0, 2), 0, 2), 2),
    ],
)
def test_nothing_cancels_across_the_end_of_a_stored_run(steps):
    model = graph(lambda b: b.relu(steps(b, b.weight(shape=[4, 4]))))
    assert substitute(model, ["redistribute"]) == model


def test_operators_within_a_stored_run_merge():
    model = graph(lambda b, x: b.relu(b.replicate(b.replicate(x, 2), 3)), x=[4])
    assert ops(substitute(model, ["merge-parallel"])) == ["replicate", "relu"]


def test_a_reduction_does_not_move_past_what_is_not_linear():
    model = graph(lambda b, x: b.relu(b.reduction(b.linear(b.repartition(x, 0, 2), 3), 2)), x=[4])
    assert substitute(model, ["move-parallel-down"]) == model


def test_one_name_may_stand_for_a_list_of_rules_or_operators():
    model = graph(lambda b, x: b.gelu(b.identity(x)), x=[3])
    assert ops(substitute(model, "cleanup")) == ["gelu"]
    assert decompose_ops(model, only="gelu") == decompose_ops(model, only=["gelu"]) != model
