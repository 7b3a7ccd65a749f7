import pytest

from ffcli.units import spell_bytes, spell_count, spell_seconds

#: The unit as the web page names it, a value, and its spelling.
SPELLINGS = [
    ("", 0, "0"),
    ("", 999, "999"),
    ("", 2048, "2.05k"),
    ("", 999_600, "1.00M"),
    ("", 8_030_261_248, "8.03G"),
    ("B", 1023, "1023 B"),
    ("B", 80 << 30, "80.0 GiB"),
    ("s", 8.539, "8.54 s"),
    ("s", 0.0371, "37.1 ms"),
    ("s", 5e-6, "5.00 us"),
]


@pytest.mark.parametrize(("unit", "value", "text"), SPELLINGS)
def test_an_amount_is_rounded_to_its_unit(unit, value, text):
    assert {"": spell_count, "B": spell_bytes, "s": spell_seconds}[unit](value) == text


def test_a_count_past_the_last_prefix_has_an_exponent():
    assert spell_count(10**400) == "1.00e+400"
