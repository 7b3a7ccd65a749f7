import pytest

from ffcli.errors import Error
from ffcli.ir.dim_syntax import to_constraint, to_dim


@pytest.mark.parametrize("written", [256, 256.0, "256", " 256 ", "2*128"])
def test_an_integer_may_be_spelt_as_people_do(written):
    assert to_dim(written) == 256


@pytest.mark.parametrize(
    ("written", "cause"),
    [("a / 2", "uses /"), ("a // 0", "by zero"), ("a.b", "not a formula"), ("f(a)", "not a formula"), (1.5, "integer")],
)
def test_what_is_no_size_is_refused_with_the_cause(written, cause):
    with pytest.raises(Error, match=cause):
        to_dim(written)


@pytest.mark.parametrize("text", ["a == b", "a + 1 >= b", "batch % 4 == 0", "(a + b) % (2*c) == 0"])
def test_a_constraint_is_written_as_it_was_read(text):
    assert str(to_constraint(text)) == text
