"""Draws the picture in docs/parallel.md from the layouts that inference gives.

python docs/images/parallel.py > docs/images/parallel.svg
"""

from collections.abc import Iterator

from ffcli import Graph, GraphBuilder, Tensor
from ffcli.run.pieces import places

CELL, BOX, GAP, LEFT, TOP = 62, 44, 92, 62, 58
PANEL = 2 * CELL + GAP
COLOURS = {"copies": "#2f7d5b", "slices": "#2f6fb3", "partial sums": "#c2611f"}


def model() -> Graph:
    b = GraphBuilder(mesh={"data": 2, "tensor": 2})
    x = b.repartition(b.input([8, 8]), 0, 2, mesh_axes=["data"])
    x = b.replicate(x, 2, mesh_axes=["tensor"], name="x")
    down = b.linear(b.linear(x, 8, activation="relu", name="up"), 8, name="down")
    return b.build(b.reduction(down, 2, mesh_axes=["tensor"], name="y"))


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{words}</text>'


def panel(graph: Graph, tensor: Tensor, left: int) -> Iterator[str]:
    """A square for each device, with the part of the tensor that it holds."""
    parallel = tensor.type.degrees
    kind = "partial sums" if parallel.sum > 1 else "copies" if parallel.copy > 1 else "slices"
    rows, columns = parallel.shard
    yield text(left + CELL, TOP - 34, tensor.name, 'font-size="15" font-weight="bold"')
    for device in range(4):
        x, y = left + device % 2 * CELL, TOP + device // 2 * CELL
        yield f'<rect x="{x + 2}" y="{y + 2}" width="{CELL - 4}" height="{CELL - 4}" rx="6" fill="#eceff3"/>'
        yield f'<rect x="{x + 9}" y="{y + 9}" width="{BOX}" height="{BOX}" fill="#fff" stroke="#aab2bd"/>'
    for (data, part), (row, column, summand, _) in places(tensor.type, graph.mesh):
        width, height = BOX // columns, BOX // rows
        x, y = left + part * CELL + 9 + column * width, TOP + data * CELL + 9 + row * height
        yield f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{COLOURS[kind]}"/>'
        if parallel.sum > 1:
            yield text(x + width / 2, y + 15, ("a", "+ b")[summand], 'fill="#fff"')
    for part in range(2):
        yield text(left + (part + 0.5) * CELL, TOP - 5, f"tensor {part}", 'font-size="11" fill="#57606a"')
    yield text(left + CELL, TOP + 2 * CELL + 20, kind, f'fill="{COLOURS[kind]}" font-weight="bold"')
    yield text(left + CELL, TOP + 2 * CELL + 38, f"shard [{rows}, {columns}], sum {parallel.sum}, copy {parallel.copy}")


def picture() -> str:
    graph, width, height = model(), LEFT + 4 * PANEL - GAP + 36, TOP + 2 * CELL + 54
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts += [text(32, TOP + (i + 0.55) * CELL, f"data {i}", 'font-size="11" fill="#57606a"') for i in range(2)]
    for number, name in enumerate(("x", "up", "down", "y")):
        left = LEFT + number * PANEL
        parts += panel(graph, graph.tensors[name], left)
        if number:
            arrow = f"M{left - GAP + 10} {TOP + CELL}h{GAP - 20}l-7 -5m7 5l-7 5"
            parts.append(f'<path d="{arrow}" fill="none" stroke="#24292f"/>')
            parts.append(text(left - GAP / 2, TOP + CELL - 10, graph.producers[name].op.name))
    style = 'font-family="sans-serif" font-size="12" text-anchor="middle" fill="#24292f"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    print(picture(), end="")
