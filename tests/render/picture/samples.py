"""Small models for the tests of pictures, and ways to read what was drawn."""

import xml.etree.ElementTree as ET

from ffcli import GraphBuilder
from ffcli.render.picture.folding.boxes import Box, span
from ffcli.render.picture.outline import outline_of

AWKWARD_NAMES = [
    'say "hi"',
    "back\\slash \\N \\l \\\\",
    "<b>&amp;</b>",
    "{a|b}",
    "</script><!--",
    "слой 层 😀",
    "$data ${title}",
]


def residual(b, x, hidden=16, activation="relu"):
    up = b.apply(activation, b.linear(b.layer_norm(x), hidden))[0]
    return b.add(x, b.linear(up, 8))


def stack(*blocks, scoped=False):
    """A residual block for each dictionary of its options."""
    b = GraphBuilder("stack")
    x = b.input(["batch", 8], name="x")
    for i, options in enumerate(blocks):
        with b.scope(*(("layers", i) if scoped else ())):
            x = residual(b, x, **options)
    return b.build(b.linear(x, 2, name="head"))


def awkward():
    b = GraphBuilder("</title><i>")
    x = b.input([4], name="x")
    for size, name in enumerate(AWKWARD_NAMES, 5):
        x = b.linear(x, size, name=name)
    with b.scope('<scope "\\G">'):
        return b.build(b.relu(b.tanh(x)))


def megatron():
    b = GraphBuilder("mlp", mesh={"data": 2, "tensor": 4})
    x = b.repartition(b.input([8, 16], name="x"), 0, 2, mesh_axes=["data"], name="slices")
    x = b.replicate(x, 4, mesh_axes=["tensor"], name="copies")
    x = b.linear(b.linear(x, 32, use_bias=False, name="up"), 16, use_bias=False, name="down")
    x = b.reduction(x, 4, mesh_axes=["tensor"], name="total")
    return b.build(b.replicate(x, 4, mesh_axes=["tensor"], name="y"))


def boxes(item):
    if isinstance(item, Box):
        yield item
        for child in item.children:
            yield from boxes(child)


def repeats(graph, **options):
    """The number of copies in each repeat, and the leaves in one."""
    found = (box for box in boxes(outline_of(graph, **options).root) if box.kind == "repeat")
    return [(len(box.children), len(span(box.children[0]))) for box in found]


def groups(svg, kind):
    """The lines of text in each of an SVG's elements of a class."""
    found = (element for element in ET.fromstring(svg).findall(".//{*}g") if element.get("class") == kind)
    return [[text.text for text in element.findall(".//{*}text")] for element in found]


def tiles(svg):
    return {lines[0]: lines[1:] for lines in groups(svg, "node") if lines}


def texts(svg):
    return [element.text for element in ET.fromstring(svg).findall(".//{*}text")]
