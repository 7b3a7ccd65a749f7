"""The weights that FlexFlow shapes by rules of its own."""

import pytest

from ffcli import GraphBuilder


def spread(label):
    """Each dimension's size and degree, and the copies."""
    dims = label["shape"]["dims"]
    copies = dims["replica_dims"]["discard_copy_degree"]["value"]
    return [(dim["size"], dim["degree"]) for dim in dims["shard_dims"]], copies


def sizes(label):
    return label["shape"]["dims"]["ff_ordered"]


def attention(b, x):
    return b.multi_head_attention(x, x, x, embed_dim=8, num_heads=4, kdim=3, vdim=5, name="y")


def test_layer_norms_weights_have_the_sizes_that_are_not_normalized(written):
    b = GraphBuilder()
    b.layer_norm(b.input([2, 3, 4, 5]), axes=[1, 3], name="y")
    file = written(b.build())
    assert sizes(file.operand("y", "GAMMA")) == sizes(file.operand("y", "BETA")) == [2, 4]
    assert file.read().tensors["y.weight"].shape == (3, 5)


def test_attention_has_one_input_bias_for_all_heads(written):
    b = GraphBuilder()
    attention(b, b.input([2, 6, 8]))
    file = written(b.build())
    assert sizes(file.operand("y", "INPUT_BIAS")) == [11]
    assert file.read().tensors["y.input_bias"].shape == (11, 4)


def test_the_right_shape_is_read_too(written):
    b = GraphBuilder()
    b.layer_norm(b.input([2, 3, 4]), name="y")
    file = written(b.build())
    sizes(file.operand("y", "GAMMA"))[:] = [4]
    file.ops["y.weight"]["value"]["tensor_shape"]["dims"]["ff_ordered"] = [4]
    assert {file.read().tensors[name].shape for name in ("y.weight", "y.bias")} == {(4,)}


@pytest.mark.parametrize("mesh", [None, {"data": 2, "tensor": 4}])
def test_parallel_weights_are_spread_by_flexflows_rules_and_back_by_ours(written, mesh):
    b = GraphBuilder(mesh=mesh)
    x = b.repartition(b.input([2, 6, 8]), 0, 2, mesh and "data")
    attention(b, b.replicate(b.layer_norm(x, name="norm"), 4, mesh and "tensor"))
    graph = b.build()
    file = written(graph)
    assert spread(file.operand("norm", "GAMMA")) == ([(2, 2), (6, 1)], 1)
    assert spread(file.operand("y", "INPUT_BIAS")) == ([(11, 1)], 8)
    back = file.read()
    for name in ("norm", "y"):
        assert back.operand_types(back.producers[name]) == graph.operand_types(graph.producers[name])
    assert (len(back.nodes), back.mesh) == (len(graph.nodes), graph.mesh)


@pytest.mark.parametrize(("other", "kind"), [([2, 3, 4], "layer_norm"), ([5, 3, 4], "ffcli")])
def test_a_shared_weight_is_translated_only_if_all_its_users_agree(written, other, kind):
    b = GraphBuilder()
    scale = b.weight([4], name="scale")
    b.layer_norm(b.input([2, 3, 4]), scale, name="first")
    b.layer_norm(b.input(other), scale, name="second")
    file = written(b.build())
    assert file.ops["first"]["type"] == file.ops["second"]["type"] == kind
    assert {name: t.shape for name, t in file.read().tensors.items()} == {
        name: t.shape for name, t in b.build().tensors.items()
    }


def test_a_scale_that_is_computed_makes_the_norm_our_own(written):
    b = GraphBuilder()
    b.layer_norm(b.input([2, 4]), b.exp(b.weight([4], initializer="zero")), name="y")
    file = written(b.build())
    assert (file.ops["y"]["type"], file.read().nodes) == ("ffcli", b.build().nodes)
