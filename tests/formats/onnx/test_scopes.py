import pytest

from tests.formats.onnx.oracle import model, read


def scope_of(name, modules=None):
    proto = model("(float[2] x) => () { y = Relu(x) }")
    proto.graph.node[0].name = name
    if modules:
        proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(modules))
    return read(proto).producers["y"].scope


def test_the_exporters_metadata_comes_first():
    assert scope_of("/a/Relu", ["", "layers.0", "layers.0.mlp", "relu"]) == ("layers", "0", "mlp")


@pytest.mark.parametrize(
    ("name", "scope"),
    [
        ("/encoder/layer.0/attention/Relu", ("encoder", "layer", "0", "attention")),
        ("/down.3/down.3.2/Relu", ("down", "3", "2")),
        ("/encoder/MatMul/MatmulTransposeFusion/", ("encoder",)),
        ("/VisionTransformer/Relu", ("VisionTransformer",)),
        ("Relu_7", ()),
    ],
)
def test_a_nodes_name_is_a_path(name, scope):
    assert scope_of(name) == scope


def test_with_bare_names_a_node_is_in_the_block_of_the_weights_around_it():
    text = """(float[2] x) => () { a = Mul(x, "h.0.ln.weight")  b = Relu(a)  c = Mul(b, "h.0.fc.weight")  d = Relu(c)
        e = Mul(d, "h.1.ln.weight")  f = Relu(e)  g = Mul(f, "norm.weight") }"""
    graph = read(model(text, **{f"{name}.weight": (2,) for name in ("h.0.ln", "h.0.fc", "h.1.ln", "norm")}))
    scopes = [".".join(graph.producers[name].scope) for name in "abcdefg"]
    assert scopes == ["h.0.ln", "h.0", "h.0.fc", "h.0", "h.1.ln", "h.1", "norm"]


def scopes_of(text, outputs, **stored):
    graph = read(model(f"(float[2,2] x) => () {{ {text} }}", **stored))
    return [".".join(graph.producers[name].scope) for name in outputs]


NORMS = {"h.0.ln.weight": (2,), "h.1.ln.weight": (2,), "val_1": (2, 2)}


def test_a_weight_with_no_name_goes_with_its_bias():
    text = 'a = Mul(x, "h.0.ln.weight")  b = MatMul(a, val_1)  c = Add(b, "head.bias")'
    assert scopes_of(text, "abc", **NORMS, **{"head.bias": (2,)}) == ["h.0.ln", "head", "head"]


@pytest.mark.parametrize(
    ("summed", "scope"),
    [("Add(x, b)", "h.0"), ("Add(a, b)", "h.1"), ("Relu(b)", "h")],
    ids=["after a block's norm", "before the next block's norm", "between blocks"],
)
def test_a_weight_with_no_name_is_in_a_block_only_if_a_skip_connection_says_so(summed, scope):
    text = f'a = Mul(x, "h.0.ln.weight")  b = MatMul(a, val_1)  c = {summed}  d = Mul(c, "h.1.ln.weight")'
    assert scopes_of(text, "b", **NORMS) == [scope]


def test_a_folded_weight_is_in_the_scope_of_the_parameter_that_it_came_from():
    proto = model("(float[2,2] x) => () { y = MatMul(x, val_1) }", val_1=(2, 2))
    note = proto.graph.value_info.add(name="val_1").metadata_props
    note.add(key="pkg.onnxscript.optimizer.folded_from", value="['lm_head.weight', 'val_0']")
    assert read(proto).producers["y"].scope == ("lm_head",)
