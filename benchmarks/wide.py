"""Graphs that grow in other ways than in depth, as graph files of about `n` nodes each."""


def node(name, op, inputs=(), **attrs):
    return {"name": name, "op": op, "inputs": list(inputs), "attrs": attrs}


def fan_out(n):
    """One tensor that every layer reads."""
    layers = [node(f"y{i}", "linear", ["x"], out_features=4, use_bias=False) for i in range(n // 2)]
    return [node("x", "input", shape=[8, 4]), *layers, node("z", "concat", [y["name"] for y in layers], axis=1)]


def many_outputs(n):
    """One node with an output for each of the others."""
    parts = node("parts", "split", ["x"], sizes=[2] * n, axis=1)
    return [node("x", "input", shape=[8, 2 * n]), parts, *(node(f"y{i}", "relu", [f"parts.{i}"]) for i in range(n))]


def free_symbols(n):
    inputs = [node(f"x{i}", "input", shape=[f"s{i}", 2]) for i in range(n // 2)]
    return [*inputs, *(node(f"y{i}", "relu", [f"x{i}"]) for i in range(n // 2))]


def tied_symbols(n):
    """Each input has a symbol of its own, which must equal its neighbour's."""
    inputs = [node(f"x{i}", "input", shape=[f"s{i}", 2]) for i in range(n // 2)]
    return [*inputs, *(node(f"y{i}", "concat", [f"x{i - 1}", f"x{i}"], axis=1) for i in range(1, n // 2))]
