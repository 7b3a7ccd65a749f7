import json
from pathlib import Path

import jsonschema
import pytest

import ffcli
from ffcli.builder.builtin import built_in_models
from ffcli.formats.graph_schema import graph_schema
from ffcli.ir.op import OPERATORS

MLP = Path(__file__).parents[2] / "examples" / "mlp.json"


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(graph_schema())


def test_every_listed_default_can_be_set(cli):
    models = cli("list-models").json["models"]
    assert [model["name"] for model in models] == list(built_in_models())
    for model in models:
        config = built_in_models()[model["name"]].load().Config()
        assert config.updated({key: json.dumps(value) for key, value in model["config"].items()}) == config
        assert model["description"]


def test_every_operator_is_listed_with_a_description(cli):
    operators = cli("list-ops").json["operators"]
    assert [op["name"] for op in operators if op["description"]] == sorted(OPERATORS)


def test_an_operator_is_found_by_an_alias_and_lists_every_weight(cli):
    [op] = cli("list-ops", "BatchNorm2d").json["operators"]
    assert op["weights"] == ["weight", "bias", "running_mean", "running_var"]
    assert {"name": "statistics", "required": False, "default": "batch", "choices": ["batch", "running"]} in op[
        "attributes"
    ]


def test_the_tables_show_keys_and_attributes_with_their_defaults(cli):
    assert "n_layer=12" in cli("list-models", "--format", "table").out
    assert "use_bias=true" in cli("list-ops", "--format", "table").out


@pytest.mark.parametrize(("command", "name", "meant"), [("list-ops", "rleu", "relu"), ("list-models", "lama", "llama")])
def test_a_misspelt_name_gets_the_nearest(cli, command, name, meant):
    result = cli(command, name)
    assert result.code == 1
    assert f'did you mean "{meant}"?' in result.err


@pytest.mark.slow
def test_the_schema_is_valid(cli):
    jsonschema.Draft202012Validator.check_schema(cli("schema").json)


def test_the_schema_accepts_a_file_written_by_hand(validator):
    validator.validate(json.loads(MLP.read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("model", built_in_models())
def test_the_schema_accepts_what_ffcli_writes(validator, model):
    document = json.loads(ffcli.to_json(ffcli.load(model)))
    validator.validate(document | {"nodes": list({node["op"]: node for node in document["nodes"]}.values())})


@pytest.mark.parametrize("attrs", [{}, {"out_features": 4, "bias": True}, {"out_features": [4]}])
def test_the_schema_refuses_wrong_attributes(validator, attrs):
    assert not validator.is_valid({"nodes": [{"name": "fc", "op": "linear", "inputs": ["x"], "attrs": attrs}]})
