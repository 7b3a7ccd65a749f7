"""Strategies for the operators of today's decoders."""

from hypothesis import strategies as st

from tests.strategies import _shrunk, shapes, sizes


def _experts(draw, kind):
    tokens, chosen = draw(shapes(0, 2)), draw(st.sampled_from([2, 1]))
    routed = (*tokens, chosen)
    return {}, [(*tokens, draw(sizes)), (routed, "int64"), (routed, "float32")]


def _attention(draw, kind):
    batch, (queries, keys, features, values) = draw(shapes(0, 1)), draw(shapes(4, 4))
    heads, repeats = draw(st.sampled_from([2, 1, 4])), draw(st.sampled_from([2, 1]))
    rows, memory = (*batch, heads * repeats, queries), (*_shrunk(draw, batch), heads, keys)
    operands = [(*rows, features), (*memory, features), (*memory, values)]
    if draw(st.booleans()):  # the strategies put weights last, where sinks would come before a mask
        mask = (_shrunk(draw, (*rows, keys)), draw(st.sampled_from(["bool", "float32"])))
        return {"use_sinks": False}, [*operands, mask]
    return {}, operands


def _apply_rotary(draw, kind):
    rows, features = draw(shapes(0, 2)), 2 * draw(sizes)
    return {}, [(*rows, features), *[(*_shrunk(draw, rows), features)] * 2]


ENTRIES = {"apply_rotary": _apply_rotary, "attention": _attention, "experts": _experts}
