"""A transformer block with Megatron's tensor parallelism, on a 2 x 4 mesh. It prints the graph file.

    python examples/megatron_block.py | ffcli verify -

Only the input's layout and two all-reduces are written down. Copies of a linear layer's input become slices
of its output features, slices of its input features become partial sums, and every weight's layout follows.
"""

import ffcli
from ffcli import GraphBuilder, Tensor

DATA, TENSOR = 2, 4
FEATURES, HEADS = 64, 8


def all_reduce(b: GraphBuilder, x: Tensor) -> Tensor:
    total = b.reduction(x, TENSOR, mesh_axes=["tensor"], name="total")
    return b.replicate(total, TENSOR, mesh_axes=["tensor"], name="copies")


def attention(b: GraphBuilder, x: Tensor) -> Tensor:
    def heads(name: str) -> Tensor:
        split = b.reshape(b.linear(x, FEATURES, name=name), ["batch", "seq", HEADS, FEATURES // HEADS])
        return b.transpose(split, [0, 2, 1, 3])

    y = b.attention(heads("query"), heads("key"), heads("value"), causal=True)
    merged = b.reshape(b.transpose(y, [0, 2, 1, 3]), ["batch", "seq", FEATURES])
    return b.linear(merged, FEATURES, name="out")


def mlp(b: GraphBuilder, x: Tensor) -> Tensor:
    return b.linear(b.linear(x, 4 * FEATURES, activation="gelu", name="up"), FEATURES, name="down")


def build() -> ffcli.Graph:
    b = GraphBuilder("megatron_block", mesh={"data": DATA, "tensor": TENSOR})
    x = b.repartition(b.input(["batch", "seq", FEATURES], name="x"), 0, DATA, mesh_axes=["data"])
    x = b.replicate(x, TENSOR, mesh_axes=["tensor"])
    for branch in (attention, mlp):
        with b.scope(branch.__name__):
            x = b.add(x, all_reduce(b, branch(b, b.layer_norm(x, name="norm"))), name="residual")
    return b.build(x)


if __name__ == "__main__":
    print(ffcli.to_json(build()), end="")
