import json

import pytest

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


def test_a_plain_layout_has_flags_for_both_trainers():
    pins = {"data": 2, "tensor": 2, "pipeline": 2, "interleave": 2, "microbatch": 1, "recompute": "full"}
    found = exported("llama", 8, **pins, sequence_parallel=True, shard_optimizer=True)
    assert found["megatron"]["flags"] == [
        "--tensor-model-parallel-size=2",
        "--pipeline-model-parallel-size=2",
        "--global-batch-size=8",
        "--micro-batch-size=1",
        "--num-virtual-stages-per-pipeline-rank=2",
        "--sequence-parallel",
        "--use-distributed-optimizer",
        "--recompute-granularity=full",
        "--recompute-method=uniform",
        "--recompute-num-layers=1",
    ]
    assert set(found["torchtitan"]["flags"]) >= {
        "--parallelism.data_parallel_shard_degree=2",
        "--parallelism.fsdp_reshard_after_forward=never",
        "--parallelism.pipeline_parallel_schedule=Interleaved1F1B",
        "--parallelism.pipeline_parallel_microbatch_size=1",
        "--training.local_batch_size=4",
    }
    assert "cannot shard the optimizer alone" in found["torchtitan"]["notes"][0]


def test_torchtitans_defaults_are_turned_off_where_the_plan_lacks_them():
    assert set(exported("llama", data=2, tensor=2, microbatch=2)["torchtitan"]["flags"]) >= {
        "--parallelism.data_parallel_replicate_degree=2",
        "--parallelism.data_parallel_shard_degree=1",
        "--parallelism.no-enable-sequence-parallel",
        "--activation_checkpoint.mode=none",
        "--training.local_batch_size=2",
    }


@pytest.mark.parametrize("pins", [{"tensor": 4, "mixed": True}, {"pipeline": 2, "branches": True}])
def test_a_layout_that_is_not_plain_has_no_flags_and_says_why(pins):
    found = exported("dlrm", **pins)
    for trainer in ("torchtitan", "megatron"):
        assert found[trainer]["flags"] is None and found[trainer]["notes"]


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
