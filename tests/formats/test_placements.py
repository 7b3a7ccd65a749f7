import json

from ffcli.formats.graph_file import to_json
from ffcli.formats.placements import to_placements
from tests.run.pytorch.plans import on_mesh, plan

COPY, SUM = {"type": "Replicate"}, {"type": "Partial"}


def shard(dim):
    return {"type": "Shard", "dim": dim}


def exported(name, devices=4, **pins):
    return json.loads(to_placements(plan(name, devices, **pins)))


def first(entries, ending):
    return next(entry for name, entry in entries.items() if name.endswith(ending))


def test_tensor_parallelism_has_megatrons_placements():
    found = exported("llama", 8, data=2, tensor=2, pipeline=2)
    assert [axis["name"] for axis in found["mesh"]] == ["pipeline", "data", "tensor"]
    assert found["placement_axes"] == ["data", "tensor"]
    assert first(found["weights"], "up_proj.weight")["placements"] == [COPY, shard(0)]
    assert first(found["weights"], "down_proj.weight")["placements"] == [COPY, shard(1)]
    assert found["weights"]["lm_head.weight"]["stages"] == [1]
    assert found["activations"]["input_ids"]["placements"] == [shard(0), COPY]
    down = first(found["activations"], "down_proj")
    assert (down["placements"], down["redistributed_to"]) == ([shard(0), SUM], [[shard(0), COPY]])


def test_sharding_a_weight_inside_its_tensor_slice_is_a_strided_shard():
    up = first(exported("llama", data=2, tensor=2, shard_weights=True)["weights"], "up_proj.weight")
    assert up["placements"] == [{"type": "_StridedShard", "dim": 0, "split_factor": 2}, shard(0)]
    assert up["redistributed_to"] == [[COPY, shard(0)]]


def test_the_command_takes_a_plan_or_any_graph_with_a_mesh(cli):
    assert cli("export-placements", "-", stdin=to_json(plan("dlrm", data=4))).json["placement_axes"] == ["data"]
    graph = on_mesh(
        {"m": 2},
        ("x", "input", [], {"shape": [4, 6]}),
        ("copies", "replicate", ["x"], {"degree": 2, "mesh_axes": ["m"]}),
        ("fc", "linear", ["copies"], {"out_features": 8}),
    )
    assert cli("export-placements", "-", stdin=graph).json["weights"]["fc.weight"]["placements"] == [shard(0)]


def test_a_graph_with_no_mesh_is_told_how_to_get_one(cli):
    result = cli("export-placements", "dlrm")
    assert result.code == 1 and "ffcli parallelize" in result.err
