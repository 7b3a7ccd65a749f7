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
