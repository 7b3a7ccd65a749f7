import pytest


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "inputs": inputs, "attrs": attrs}


X = node("x", "input", shape=["batch", 256])


def shapes(result):
    return {output["name"]: output["shape"] for node in result.json["nodes"] for output in node["outputs"]}


def test_nodes_come_in_any_order_and_leave_in_topological_order(cli):
    graph = {"nodes": [node("z", "relu", "y"), node("y", "linear", "x", out_features=4), X]}
    found = shapes(cli("infer-shapes", "-", stdin=graph))
    assert list(found.items()) == [
        ("x", ["batch", 256]),
        ("y.weight", [4, 256]),
        ("y.bias", [4]),
        ("y", ["batch", 4]),
        ("z", ["batch", 4]),
    ]


def test_a_derived_weight_can_be_shared_by_its_name(cli):
    graph = {
        "nodes": [node("b", "linear", "x", "a.weight", out_features=4), node("a", "linear", "x", out_features=4), X]
    }
    assert [name for name in shapes(cli("infer-shapes", "-", stdin=graph)) if "." in name] == [
        "a.weight",
        "a.bias",
        "b.bias",
    ]


def test_a_derived_weight_avoids_a_name_that_the_file_uses(cli):
    graph = {"nodes": [X, node("fc", "linear", "x", out_features=4), node("fc.bias", "relu", "fc")]}
    assert shapes(cli("infer-shapes", "-", stdin=graph))["fc.bias"] == ["batch", 4]


def test_a_stated_size_may_be_spelt_in_another_way(cli):
    x = node("x", "input", shape=["n"]) | {"outputs": [{"name": "x", "shape": ["n//2 + (n + 1)//2"]}]}
    assert shapes(cli("infer-shapes", "-", stdin={"nodes": [x]})) == {"x": ["n"]}


def test_constants_keep_infinities_nans_and_formulas(cli):
    value = [["inf", "-inf"], ["nan", 0.5]]
    graph = {"nodes": [node("c", "constant", value=value), node("n", "constant", value=["seq + 1"], dtype="int64")]}
    once = cli("export-json", "-", stdin=graph)
    assert [found["attrs"]["value"] for found in once.json["nodes"]] == [value, ["seq + 1"]]
    assert cli("export-json", "-", stdin=once.data).data == once.data


def test_an_error_shows_the_node_its_operands_and_a_way_out(cli):
    graph = {"nodes": [X, node("w", "weight", shape=[64, 128]), node("fc2", "linear", "x", "w", out_features=64)]}
    assert cli("infer-shapes", "-", stdin=graph).err == (
        'error: standard input: node "fc2" (linear): the input has 256 features but the weight expects 128\n'
        "  input   x  [batch, 256]\n"
        "  weight  w  [64, 128]\n"
        "  hint: leave the weight out to have its shape derived\n"
    )


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({"nodes": [X, node("a", "rleu", "x")]}, 'node "a": unknown operator "rleu"; did you mean "relu"?'),
        ({"nodes": [X, node("a", "softmax", "x", axes=1)]}, 'unknown attribute "axes"; did you mean "axis"?'),
        ({"nodes": [X, node("a", "linear", "x")]}, 'attribute "out_features" is missing'),
        ({"nodes": [X, node("a", "softmax", "x", axis=2)]}, "axis 2 is out of range for a tensor of rank 2"),
        ({"nodes": [X, node("a", "relu", "h")]}, 'node "a" (relu): unknown tensor "h"'),
        ({"nodes": [node("a", "relu", "b"), node("b", "relu", "a")]}, 'cycle: "b" -> "a" -> "b"'),
        ({"nodes": [X, X]}, 'the node name "x" is used twice'),
        ({"nodes": [X | {"outputs": [{"shape": ["batch", 5]}]}]}, "is stated to be [batch, 5], but is [batch, 256]"),
        ({"nodes": [X | {"input": []}]}, 'node "x": unknown key "input"; did you mean "inputs"?'),
        ({"nodes": [node("x", "input", shape=[-1])]}, 'name a size that varies, as in "batch"'),
        ({"nodes": [node("x", "input", shape=["n/2"])]}, "divide with //"),
        ({"nodes": [X], "outputs": ["y"]}, 'outputs: unknown tensor "y"'),
        ({"nodes": [X], "version": 2, "novelty": 1}, "format version 2, but this ffcli reads only up to version 1"),
        ({"nodes": [X, node("s", "split", "x", axis=1, sizes=[1, 255]), node("a", "relu", "s")]}, '["s.0", "s.1"]'),
        ([1, 2], "expected a model"),
    ],
)
def test_a_mistake_gets_one_message_and_no_result(cli, graph, message):
    result = cli("infer-shapes", "-", stdin=graph if isinstance(graph, dict) else str(graph))
    assert (result.code, result.out) == (1, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["transfomer"], 1, 'did you mean "transformer"?'),
        (["missing.json"], 1, "missing.json: cannot read it: no such file"),
        (["bert", "--set", "hiden_size=1"], 1, 'did you mean "hidden_size"?'),
        (["gpt2", "--dim", "bach=1"], 1, 'did you mean "batch"?'),
        (["gpt2", "--dim", "batch=-1"], 1, "--dim batch: expected a size"),
        (["gpt2", "--dim", "batch"], 2, "NAME=VALUE"),
        (["gpt2", "--no-such-flag"], 2, "No such option"),
    ],
)
def test_a_wrong_model_or_option_is_named(cli, arguments, code, message):
    result = cli("infer-shapes", *arguments)
    assert (result.code, result.out) == (code, "")
    assert message in result.err


def layer_on(shape, op, **attrs):
    source = {"name": "x", "op": "input", "attrs": {"shape": shape}}
    return {"nodes": [source, {"name": "y", "op": op, "inputs": ["x"], "attrs": attrs}]}


@pytest.mark.parametrize(
    ("op", "attrs"),
    [("Conv2d", {"out_channels": 2, "kernel": 3}), ("max_pool2d", {"kernel": 2}), ("BatchNorm2d", {})],
)
def test_an_alias_with_a_rank_refuses_an_image_with_no_batch(cli, op, attrs):
    assert cli("infer-shapes", "-", stdin=layer_on([1, 3, 8, 8], op, **attrs)).code == 0
    refused = cli("infer-shapes", "-", stdin=layer_on([3, 8, 8], op, **attrs))
    assert "takes an input of 4 dimensions, but this has 3" in refused.err


def test_batch_norm1d_needs_no_length(cli):
    assert cli("infer-shapes", "-", stdin=layer_on([4, 8], "batch_norm1d")).code == 0


def test_what_pytorch_must_be_told_of_the_input_is_to_be_left_out(cli):
    refused = cli("infer-shapes", "-", stdin=layer_on([4, 8], "linear", in_features=8, out_features=2))
    assert 'unknown attribute "in_features"\n  hint: leave it out' in refused.err


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_an_onnx_node_has_the_rank_checks_of_its_equivalent(cli, kind):
    graph = layer_on([], "onnx", type=kind, opset=22)
    graph["nodes"][1]["inputs"].append("w")
    graph["nodes"].append({"name": "w", "op": "weight", "attrs": {"shape": [1, 2, 3, 3]}})
    assert "dimensions" in cli("infer-shapes", "-", stdin=graph).err


def test_a_files_constraints_stay_as_written_and_inference_adds_only_what_they_lack(cli):
    nodes = [
        {"name": "x", "op": "input", "attrs": {"shape": ["n", "m"]}},
        {"name": "even", "op": "input", "attrs": {"shape": ["2*(n//2)", 8]}},
        {"name": "y", "op": "add", "inputs": ["x", "even"]},
    ]
    saved = cli("export-json", "-", stdin={"constraints": ["n == 2*(n//2)"], "nodes": nodes}).json
    assert saved["constraints"] == ["n == 2*(n//2)", "m == 8 or m == 1"]
    assert cli("export-json", "-", stdin=saved).json == saved
