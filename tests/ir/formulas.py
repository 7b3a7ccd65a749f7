"""Random formulas as text, and Python's own value for them."""

import itertools

from hypothesis import strategies as st

POINTS = [{"a": a, "b": b} for a, b in itertools.product([0, 1, 2, 3, 7, 40], [0, 1, 2, 5, 33])]


def _combined(parts):
    binary = st.sampled_from(["({} + {})", "({} - {})", "({} * {})", "min({}, {})", "max({}, {})"])
    by_constant = st.sampled_from(["({} // {})", "({} % {})"])
    return st.one_of(
        st.builds(str.format, binary, parts, parts),
        st.builds(str.format, by_constant, parts, st.sampled_from([-3, 2, 3, 4, 6])),
    )


formulas = st.recursive(st.sampled_from(["a", "b", "a", "b", "0", "1", "2", "5", "-3"]), _combined, max_leaves=7)


def value_of(text, point):
    return eval(str(text), {"__builtins__": {"min": min, "max": max}}, dict(point))
