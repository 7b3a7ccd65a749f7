"""Sizes through integer, float and truth-valued arithmetic, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffcli.builder.binding import bind
from ffcli.ir import dim
from ffcli.ir.values import is_known
from tests.formats.onnx.oracle import exact, feeds, model, observed, read, shape

_START = "(float[n] x, float[m] z) => () { n = Shape(x)  m = Shape(z) "
_POINTS = [{"n": n, "m": m} for n, m in [(1, 1), (3, 7), (10, 4), (49, 10), (30, 3)]]


def assert_known_values_are_right(proto):
    graph = read(proto)
    for point in _POINTS:
        for name, array in observed(proto, feeds(proto, point)).items():
            if is_known(tensor := graph.tensors[name].type):
                ours = [x if isinstance(x, float) else dim.substitute(x, point) for x in tensor.value]
                assert ours == array.tolist(), (name, tensor.value)
    return graph


_FLOAT_STEPS = st.tuples(
    st.sampled_from(["Add", "Sub", "Mul", "Div", "Max", "Min", "Floor", "Ceil", "Neg", "Round", "Sqrt", "Abs"]),
    st.sampled_from([0.5, 2, 3, 0.1, 0.7, 1.5, -4, 7, "m"]),
)


@given(st.lists(_FLOAT_STEPS, min_size=1, max_size=4))
def test_a_size_that_goes_through_floats_is_right_or_unknown(steps):
    text, stored = _START + "v0 = Cast<to=1>(n)  f = Cast<to=1>(m) ", {}
    for index, (op, other) in enumerate(steps):
        stored[f"c{index}"] = np.float32(1 if other == "m" else other)
        second = (", f" if other == "m" else f", c{index}") * (op in ("Add", "Sub", "Mul", "Div", "Max", "Min"))
        text += f"v{index + 1} = {op}(v{index}{second})  i{index} = Cast<to=7>(v{index + 1}) "
    assert_known_values_are_right(model(text + "}", **stored))


_INTEGER_STEPS = st.tuples(
    st.sampled_from(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal", "GreaterOrEqual"]),
    st.sampled_from([-3, 2, 5, "m"]),
)


@given(st.lists(_INTEGER_STEPS, min_size=1, max_size=4))
def test_integer_arithmetic_and_comparisons_on_sizes_are_exact(steps):
    text, stored = _START + "v0 = Identity(n) ", {}
    for index, (op, other) in enumerate(steps):
        stored[f"c{index}"] = 1 if other == "m" else other
        text += (
            f"t{index} = {op}(v{index}, {'m' if other == 'm' else f'c{index}'})  v{index + 1} = Cast<to=7>(t{index}) "
        )
    assert is_known(assert_known_values_are_right(model(text + "}", **stored)).tensors[f"v{len(steps)}"].type)


@pytest.mark.parametrize(
    ("steps", "number", "formula"),
    [
        ("g = Mul(f, c)  h = Floor(g)", 0.5, "n//2"),
        ("g = Div(f, c)  h = Ceil(g)", 7, "(n + 6)//7"),
        ("g = Mul(f, c)  h = Floor(g)", 1.5, "(3*n)//2"),
    ],
)
def test_a_scaled_size_has_a_formula(steps, number, formula):
    text = f"{_START} f = Cast<to=1>(n)  {steps}  s = Cast<to=7>(h)  y = ConstantOfShape(s) }}"
    assert shape(exact(model(text, c=np.float32(number)), *_POINTS), "y") == [formula]


def test_a_size_with_no_formula_is_a_fresh_symbol_until_the_inputs_are_bound():
    text = f"""{_START} f = Cast<to=1>(n)  r = Sqrt(f)  s = Cast<to=7>(r)  y = ConstantOfShape(s)
        t = Shape(y)  u = Concat<axis=0>(t, t)  square = ConstantOfShape(u) }}"""
    graph = read(model(text))
    assert shape(graph, "square") == ["u0", "u0"]
    assert shape(bind(graph, {"n": 50}), "square") == [7, 7]


def test_pytorchs_division_is_a_floor_on_the_listed_assumption_that_it_made():
    proto = model(f"{_START} d = Sub(n, ten)  q = Div(d, five)  y = ConstantOfShape(q) }}", ten=10, five=5)
    assert not read(proto).constraints
    proto.producer_name = "pytorch"
    graph = exact(proto, {"n": 27, "m": 1})
    assert (shape(graph, "y"), list(map(str, graph.constraints))) == (["n//5 - 2"], ["n >= 10"])
