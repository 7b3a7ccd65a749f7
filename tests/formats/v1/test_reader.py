"""V1 files as FlexFlow and people write them, and broken ones."""

from contextlib import suppress

import pytest

from ffcli import Error, GraphBuilder
from ffcli.formats.v1.reader import read_v1


@pytest.fixture
def file(written):
    """Nodes 0 to 4: x, fc.weight, fc.bias, fc, drop."""
    b = GraphBuilder()
    b.dropout(b.linear(b.input([2, 4], name="x", create_grad=False), 3, name="fc"), 0.1, name="drop")
    return written(b.build())


def untagged(value):
    if isinstance(value, dict):
        return {key: untagged(item) for key, item in value.items() if key != "__type"}
    return list(map(untagged, value)) if isinstance(value, list) else value


def places(value):
    """Every container in a document, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_type_keys_the_wrapper_and_the_order_of_lists_do_not_matter(file):
    expected = file.read()
    for items in (file.raw["node_labels"], file.raw["output_labels"], *untagged(file.raw["graph"]).values()):
        items.reverse()
    assert read_v1({"computation_graph": untagged(file.document), "sp_decomposition": None}) == expected


def test_create_grad_survives(file):
    assert [name for name, tensor in file.read().tensors.items() if not tensor.create_grad] == ["x"]


def test_missing_and_repeated_names_are_made_unique(file):
    for (_, label), name in zip(file.raw["node_labels"], [None, None, None, "input", "input"], strict=True):
        label["name"] = name
    names = [node.name for node in file.read().nodes]
    assert names == ["input_1", "input.weight", "input.bias", "input", "input_2"]


def test_a_float32_reads_as_the_number_that_was_typed(file):
    file.ops["drop"]["value"]["rate"] = 0.10000000149011612
    assert file.read().nodes[-1].op.rate == 0.1


def test_letter_case_and_numbers_as_text_are_forgiven(file):
    expected = file.read()
    file.ops["fc"] |= {"type": " Linear"}
    file.ops["fc"]["value"]["out_channels"] = "3"
    file.raw["graph"]["edges"][0] |= {"dstSlot": "input", "srcNode": 0.0}
    assert file.read() == expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.raw.pop("node_labels"), '"node_labels" is missing'),
        (lambda f: f.raw["node_labels"].pop(), "node 4: it has no entry in node_labels"),
        (lambda f: f.raw["graph"]["nodes"].append(4), "4 is listed twice"),
        (lambda f: f.raw["graph"]["edges"][0].update(srcNode=9), "edge to INPUT of node 3: there is no node 9"),
        (lambda f: f.raw["graph"]["edges"][0].update(srcSlot="X"), "node 0 has no output X"),
        (lambda f: f.raw["graph"]["edges"][0].update(srcNode=4), "cycle"),
        (lambda f: f.raw["graph"]["edges"][0].update(dstSlot="BIAS"), "BIAS of node 3 is given twice"),
        (lambda f: f.raw["graph"]["edges"][0].update(dstSlot="FILTER"), 'no input slot "FILTER"'),
        (lambda f: f.raw["graph"]["edges"].pop(1), "linear needs an edge to its WEIGHT slot"),
        (lambda f: f.ops["fc"].update(type="linaer"), 'node 3: unknown V1 operator "linaer"; did you mean "linear"'),
        (lambda f: f.ops["fc"]["value"].pop("use_bias"), 'node 3: linear: "use_bias" is missing'),
        (lambda f: f.ops["fc"]["value"].update(activation="RLEU"), 'activation: unknown value "RLEU"'),
        (lambda f: f.ops["fc"]["value"].update(out_channels=5), r"must be \[5, 4\]"),
        (lambda f: f.operand("drop", "INPUT")["shape"].update(data_type="HALF"), "float16, but is float32"),
    ],
)
def test_a_broken_file_is_refused_with_the_place_and_the_cause(file, spoil, message):
    spoil(file)
    with pytest.raises(Error, match=message):
        file.read()


def test_no_wrong_value_anywhere_gives_a_traceback(written):
    b = GraphBuilder(mesh={"data": 2})
    x = b.layer_norm(b.repartition(b.input([2, 4]), 0, 2, "data"), affine=False)
    b.silu(b.transpose(x))
    document = untagged(written(b.build()).document)
    tried = 0
    for container, key in list(places(document)):
        right = container[key]
        for container[key] in (None, -1, "x", []):
            with suppress(Error):
                read_v1(document)
            tried += 1
        container[key] = right
    assert tried > 500
