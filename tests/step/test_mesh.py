import math

from hypothesis import given
from hypothesis import strategies as st

from ffcli.step.mesh import PARALLELISMS, device_mesh

SIZES = st.sampled_from([1, 2, 3, 4, 8])


@given(st.tuples(*[SIZES] * len(PARALLELISMS)), SIZES, SIZES)
def test_every_degree_and_group_is_a_set_of_whole_axes(degrees, expert, shard_group):
    mesh = device_mesh(degrees, expert, shard_group)
    _, data, context, tensor = degrees
    if (data * context) % shard_group or (data * context * tensor) % expert:
        assert mesh is None
    if mesh is not None:
        assert mesh.size(mesh.sizes) == math.prod(degrees)
        assert tuple(mesh.size(mesh.of(kind)) for kind in PARALLELISMS) == degrees
        assert mesh.size(mesh.expert_axes) == expert
        assert mesh.size(mesh.unsharded_axes) == data * context // shard_group


def test_an_axis_is_cut_where_a_group_ends_inside_it():
    mesh = device_mesh((1, 8, 1, 2), expert=4, shard_group=4)
    assert list(mesh.sizes.items()) == [("data_outer", 2), ("data_middle", 2), ("data_inner", 2), ("tensor", 2)]
    assert mesh.expert_axes == ("data_inner", "tensor")
    assert mesh.group(mesh.unsharded_axes) == (2, 8)
