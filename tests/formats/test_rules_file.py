import json

import pytest

from ffcli.errors import Error
from ffcli.formats.rules_file import load_rules


def load(tmp_path, document):
    (tmp_path / "r.json").write_text(json.dumps(document))
    return load_rules(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"match": "rleu(x)"}, 'r.json: rule "r": match: .* did you mean "relu"'),
        ({"match": "relu(x"}, "never closed"),
        ({"match": "x"}, "expected an operator"),
        ({"match": "relu(x, y)"}, "relu takes 1 input"),
        ({"match": "softmax(x, axsi=1)"}, 'did you mean "axis"'),
        ({"match": ["relu(x)", "exp(y)"]}, "share no tensor"),
        ({"match": ["a = relu(x)", "a = exp(a)"]}, "already in use"),
        ({"match": ["a0 = x + x", *(f"a{i + 1} = a{i} + a{i}" for i in range(40))]}, "limit of 64 operators"),
        ({"match": "-" * 200 + "x"}, "limit of 40 levels"),
        ({"match": []}, "at least 1"),
        ({"replace": "relu(y)"}, 'unknown name "y"'),
        ({"replace": "y = relu(x)"}, "replaces nothing"),
        ({"replace": "softmax(x, dim=1)"}, 'unknown attribute "dim"'),
        ({"replace": "open('file')"}, 'unknown operator "open"'),
        ({"replace": "x.builder"}, 'unknown property "builder"'),
        ({"replace": "[x for x in x]"}, "not something that a rule can say"),
        ({"replace": "import os"}, "expected one formula"),
        ({"where": "x.rank = 2"}, "compare with =="),
        ({"wehre": []}, 'did you mean "where"'),
        ({"replace": 3}, "replace"),
    ],
)
def test_a_mistake_in_a_rule_is_named_when_the_file_is_read(tmp_path, fields, words):
    with pytest.raises(Error, match=words):
        load(tmp_path, {"rules": [{"name": "r", "match": "relu(x)", "replace": "x"} | fields]})


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ([], 'expected an object with "rules"'),
        ({"rules": []}, "from 1 to"),
        ({"rules": [3]}, r"rules\[0\]"),
        ({"version": 2, "rules": [], "new": 1}, "newer release"),
        ({"format": "ffcli", "rules": []}, "ffcli-rules"),
    ],
)
def test_a_file_that_is_not_a_rules_file_is_refused(tmp_path, document, words):
    with pytest.raises(Error, match=words):
        load(tmp_path, document)
