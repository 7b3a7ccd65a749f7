"""Operands that fit einsum, index writes, resampling, recurrent layers and complex numbers."""

from hypothesis import strategies as st

from tests.strategies import Fixed, shapes, sizes

EQUATIONS = ["ij,jk->ik", "bsd,dhe->bhse", "...ij,...jk", "ii->i", "ij,j,jk->k", "i,j->ij", "ij->", "...i,ki->k..."]


def _einsum(draw, kind):
    equation = draw(st.sampled_from(EQUATIONS))
    extents = {letter: draw(sizes) for letter in sorted(set(equation) - set(",->"))}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    return {"equation": equation}, [tuple(extents[letter] for letter in term) for term in terms]


def _grouped_matmul(draw, kind):
    rows, k, n, groups = draw(shapes(4, 4))
    return {}, [(rows, k), (groups, k, n), ((groups,), "int64")]


def _solve_triangular(draw, kind):
    batch, rows = draw(shapes(0, 1)), draw(st.sampled_from([2, 3, 1]))
    return {}, [(*batch, rows, rows), (*batch, rows, draw(sizes))]


def _gather_nd(draw, kind):
    batch, indexed, rest, rows = draw(shapes(0, 1)), draw(shapes(1, 2)), draw(shapes(0, 1)), draw(shapes(0, 1))
    return {"batch_axes": len(batch)}, [(*batch, *indexed, *rest), ((*batch, *rows, Fixed(len(indexed))), "int64")]


def _scatter_nd(draw, kind):
    indexed, rest, rows = draw(shapes(1, 2)), draw(shapes(0, 2)), draw(shapes(0, 2))
    return {}, [(*indexed, *rest), ((*rows, Fixed(len(indexed))), "int64"), (*rows, *rest)]


def _scatter(draw, kind):
    x = draw(shapes(1))
    axis = draw(st.integers(0, len(x) - 1))
    picks = tuple(draw(sizes if i == axis else st.sampled_from([n, n, (n + 1) // 2])) for i, n in enumerate(x))
    return {"axis": axis}, [x, (picks, "int64"), picks]


def _slice_scatter(draw, kind):
    x = draw(shapes(1))
    axis, bound = draw(st.integers(0, len(x) - 1)), st.none() | st.integers(-7, 7)
    start, end, step = draw(bound), draw(bound), draw(st.sampled_from([1, 2, -1]))
    updates = (*x[:axis], len(range(x[axis])[start:end:step]), *x[axis + 1 :])
    return {"axes": [axis], "starts": [start], "ends": [end], "steps": [step]}, [x, updates]


def _resize(draw, kind):
    x = draw(shapes(1))
    return {"shape": [draw(st.sampled_from([n, 2 * n, 5])) for n in x], "cubic_coefficient": -0.75}, [x]


def _grid_sample(draw, kind):
    batch, channels, rank = draw(sizes), draw(sizes), draw(st.sampled_from([2, 1, 3]))
    return {}, [(batch, channels, *draw(shapes(rank, rank))), (batch, *draw(shapes(rank, rank)), rank)]


def _recurrent(draw, kind):
    steps, batch, features, hidden = draw(shapes(4, 4, st.sampled_from([2, 4, 3, 1])))
    direction, batch_first = draw(st.sampled_from(["bidirectional", "forward", "reverse"])), draw(st.booleans())
    sides, rows = 1 + (direction == "bidirectional"), kind.gates * hidden
    x = (batch, steps, features) if batch_first else (steps, batch, features)
    state = (batch, sides, hidden) if batch_first else (sides, batch, hidden)
    operands = [x, (sides, rows, features), (sides, rows, hidden), (sides, 2 * rows), ((batch,), "int64"), state, state]
    count = draw(st.integers(3, 3 + len(kind.optional)))
    return {"direction": direction, "batch_first": batch_first}, operands[:count]


def _all_of(dtype):
    return lambda draw, kind: ({}, [(draw(shapes(1)), dtype)] * len(kind.operands))


ENTRIES = {
    **dict.fromkeys(("rnn", "gru", "lstm"), _recurrent),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), _all_of("int64")),
    **dict.fromkeys(("atan2", "complex"), _all_of("float32")),
    **dict.fromkeys(("real", "imag", "fft"), _all_of("complex128")),
    "einsum": _einsum,
    "gather_nd": _gather_nd,
    "grid_sample": _grid_sample,
    "grouped_matmul": _grouped_matmul,
    "resize": _resize,
    "scatter": _scatter,
    "scatter_nd": _scatter_nd,
    "slice_scatter": _slice_scatter,
    "solve_triangular": _solve_triangular,
}
