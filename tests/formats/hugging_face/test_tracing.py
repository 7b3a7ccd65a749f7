"""Configurations with no built-in, against transformers' own models."""

import sys
from dataclasses import replace

import pytest

import ffcli
from ffcli.analysis.summary import summarize
from ffcli.builder.binding import bind
from ffcli.errors import Notice
from ffcli.formats.hugging_face import tracing
from ffcli.formats.hugging_face.tracing import trace_config
from ffcli.ir.arrays import Values

TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OLMO = {"model_type": "olmo2", "num_key_value_heads": 1, **TINY, **TOKENS}
VISION = {**TINY, "image_size": 8, "patch_size": 4}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FFCLI_CACHE", str(tmp_path))


@pytest.fixture
def transformers():
    pytest.importorskip("torch", reason="PyTorch is not installed")
    return pytest.importorskip("transformers", reason="transformers is not installed")


def input_shapes(graph):
    return {node.name: list(map(str, node.op.shape)) for node in graph.nodes if node.op.name == "input"}


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ffcli.Error, match=r"pip install 'ffcli\[transformers\]'"):
        trace_config(OLMO, {})


@pytest.mark.slow
def test_a_trace_gives_the_models_logits_and_is_then_cached(transformers, monkeypatch):
    import torch

    from ffcli.formats.hugging_face import export
    from ffcli.formats.pytorch.modules import array_of
    from tests.formats.pytorch.oracle import assert_same_outputs

    graph = trace_config(OLMO | {"num_hidden_layers": 9}, {"num_hidden_layers": "2"})
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**OLMO | {"num_hidden_layers": 2})
    )
    values = Values.of({name: array_of(weight) for name, weight in model.named_parameters()})
    ids = torch.randint(32, (2, 5))
    assert_same_outputs(replace(graph, values=graph.values | values), lambda ids: model(ids).logits, (ids,))
    attention = [node for node in graph.nodes if node.op.name == "attention"]
    assert [(node.op.causal, len(node.inputs)) for node in attention] == [(True, 3)] * 2

    monkeypatch.delattr(export, "trace_model")
    assert trace_config(OLMO | {"num_hidden_layers": 9}, {"num_hidden_layers": "2"}) == graph
    assert len(list(tracing.cache_folder().iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "inputs"),
    [
        ({"model_type": "vit", **VISION}, {"pixel_values": ["batch", "3", "8", "8"]}),
        (
            {"model_type": "t5", "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
            {"input_ids": ["batch", "seq"], "decoder_input_ids": ["batch", "seq"]},
        ),
    ],
    ids=["images", "encoder-decoder"],
)
def test_each_kind_of_model_gets_its_own_inputs(transformers, config, inputs):
    assert input_shapes(trace_config(config, {})) == inputs


@pytest.mark.slow
def test_a_vision_language_model_is_traced_on_text_and_says_what_is_left_out(transformers):
    config = {"model_type": "llava", "text_config": OLMO, "vision_config": VISION}
    with pytest.warns(Notice, match=r"leaves out model\.vision_tower, model\.multi_modal_projector"):
        graph = trace_config(config, {})
    model = transformers.LlavaForConditionalGeneration(transformers.AutoConfig.for_model(**config))
    assert summarize(graph).total.parameters.value == model.num_parameters()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::ffcli.errors.Notice")
def test_a_trace_of_mamba_2_holds_for_one_chunk_and_for_many(transformers):
    from ffcli.formats.pytorch.modules import array_of
    from tests.formats.pytorch.oracle import assert_same_outputs

    torch = pytest.importorskip("torch")
    sizes = {"hidden_size": 8, "num_heads": 2, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 16}
    config = {"model_type": "mamba2", "num_hidden_layers": 1, "vocab_size": 32, **sizes}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).eval()
    graph = trace_config(config, {})
    values = Values.of({name: array_of(weight) for name, weight in model.named_parameters()})
    graph = replace(graph, values=graph.values | values)
    for length in (5, 70):
        assert_same_outputs(graph, lambda ids: model(ids).logits, (torch.randint(32, (2, length)),))


@pytest.mark.slow
def test_code_that_loops_over_the_sequence_is_traced_for_the_length_asked_for(transformers):
    config = {"model_type": "rwkv", "hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 16}
    graph = bind(trace_config(config, {}, {"seq": 3, "batch": 2}), {"seq": 3, "batch": 2})
    assert graph.tensors[graph.outputs[0]].shape == (2, 3, 16)
    with pytest.warns(Notice, match="holds only where seq == 13; --dim seq=N"):
        trace_config(config, {})
    with pytest.raises(ffcli.Error, match="a step for each position"):
        trace_config(config, {}, {"seq": 100_000})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoModel": "modeling.Mine"}}, {}, "is never run"),
        ({"model_type": "olmmo2"}, {}, 'did you mean "olmo2"'),
        (OLMO | {"architectures": ["Mine"]}, {}, "try Olmo2ForCausalLM"),
        (OLMO, {"hiden_size": "8"}, 'did you mean "hidden_size"'),
        (OLMO, {"num_hidden_layers": "100000"}, "past the limit of 512"),
        (OLMO | {"hidden_size": "wide"}, {}, "transformers cannot make a model of it"),
    ],
)
def test_a_configuration_that_cannot_be_traced_is_refused_by_its_cause(transformers, config, settings, message):
    with pytest.raises(ffcli.Error, match=message):
        trace_config(config, settings)
