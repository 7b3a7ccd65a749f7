"""A user's rules file, and the JSON that lists rules and their matches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from ffcli.errors import Error, within
from ffcli.formats.files import Name, label, read_file
from ffcli.formats.graph_file import check_version
from ffcli.formats.json_layout import layout_json
from ffcli.formats.json_text import parse_json
from ffcli.ir.fields import ANY_CASE, ONE_OR_MORE, Count, Record
from ffcli.rewrite.catalogue import Entry
from ffcli.rewrite.engine import Site
from ffcli.rewrite.rule import Rule
from ffcli.text import quote

VERSION = 1
MAX_RULES = 1000
MAX_LINES = 64

_Lines = Annotated[tuple[str, ...], Field(max_length=MAX_LINES), ONE_OR_MORE]


class _RuleEntry(Record):
    name: Annotated[str, Field(min_length=1)]
    about: str = ""
    match: Annotated[_Lines, Field(min_length=1)]
    where: _Lines = ()
    replace: Annotated[_Lines, Field(min_length=1)]


class _RulesFile(Record):
    format: Annotated[Literal["ffcli-rules"], ANY_CASE] = "ffcli-rules"
    version: Count = VERSION
    rules: list[Any]


def load_rules(path: Name) -> list[Rule]:
    """The rules in a file, each one checked as far as it can be without a graph."""
    with within(label(path)):
        document = parse_json(read_file(path))
        if not isinstance(document, dict) or "rules" not in document:
            raise Error(f'expected an object with "rules", but found {quote(document, 40)}')
        check_version(document, VERSION)
        entries = _RulesFile.parse(document).rules
        if not 0 < len(entries) <= MAX_RULES:
            raise Error(f"a file has from 1 to {MAX_RULES:,} rules, but this has {len(entries):,}")
        return [_rule(fields, index, label(path)) for index, fields in enumerate(entries)]


def _rule(fields: Any, index: int, origin: str) -> Rule:
    name = fields.get("name") if isinstance(fields, dict) else None
    with within(f"rule {quote(name)}" if isinstance(name, str) else f"rules[{index}]"):
        if not isinstance(fields, dict):
            raise Error(f'expected an object with "name", "match" and "replace", found {quote(fields, 40)}')
        entry = _RuleEntry.parse(fields)
        rule = Rule(entry.name.strip(), entry.about, entry.match, entry.replace, entry.where, origin=origin)
        _ = rule.compiled
        return rule


def rules_to_json(entries: Iterable[Entry]) -> str:
    """The catalogue of rules, as `list-rules` prints it."""
    return layout_json({"rules": [entry._asdict() for entry in entries]})


def sites_to_json(sites: Iterable[Site]) -> str:
    """The places where rules match, as JSON."""
    return layout_json({"matches": [site._asdict() for site in sites]})
