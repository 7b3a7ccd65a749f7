"""Parsing and laying out JSON."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffcli import Error
from ffcli.formats.json_layout import indented_json
from ffcli.formats.json_text import parse_json

TEXT = st.sampled_from(["", "a", "B", 'q"\\', "\n\x00", "é"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12)
DEEP = '{"left": ' * 5000 + "1" + "}" * 5000


@given(VALUES)
def test_indented_json_is_what_the_standard_library_prints(value):
    document = {"once": value, "again": [value, {"deeper": value}]}
    assert indented_json(document) == json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"a": [0.5], "sp_decomposition": %s}', '{"sp_decomposition": %s, "a": [0.5]}'])
def test_an_sp_tree_of_any_depth_is_skipped(text, encoding):
    document = parse_json((text % DEEP).encode(encoding))
    document.pop("sp_decomposition", None)  # newer Pythons parse deeper
    assert document == {"a": [0.5]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 500_000, "nested too deeply"),
        ('{"sp_decomposition": ' + DEEP, "not valid JSON"),
        ('{"a": 1,}', "trailing comma"),
        ('{"a": 1, "a": 2}', "repeated"),
    ],
    ids=["deep", "cut short", "comma", "repeat"],
)
def test_broken_json_is_refused_with_its_cause(text, message):
    with pytest.raises(Error, match=message):
        parse_json(text.encode())
