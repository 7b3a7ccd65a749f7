import ffcli
from ffcli.analysis.transformers_names import WeightLocation, transformers_names

TINY = {"n_layer": 1, "n_embd": 8, "n_head": 2}


def test_a_fused_projection_is_cut_where_its_parts_end():
    found = transformers_names(ffcli.load("gpt2", settings=TINY))["h.0.attn.v_proj.weight"]
    assert found == WeightLocation("transformer.h.0.attn.c_attn.weight", transposed=True, start=16, stop=24)


def test_a_part_of_a_model_that_lacks_some_of_a_fused_projection_keeps_its_own_names():
    part = ffcli.extract(ffcli.load("gpt2", settings=TINY), outputs=["h.0.attn.q"])
    assert transformers_names(part)["h.0.attn.q_proj.weight"] == WeightLocation("h.0.attn.q_proj.weight")


def test_a_traced_base_model_has_transformers_layout_already():
    b = ffcli.GraphBuilder("GPT2Model")
    weight = b.weight([8, 24], name="h.0.attn.c_attn.weight")
    graph = b.build(b.matmul(b.input([2, 8]), weight))
    assert transformers_names(graph) == {weight.name: WeightLocation(weight.name)}
