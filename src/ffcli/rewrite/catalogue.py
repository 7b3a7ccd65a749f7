"""The rules by name and by group."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ffcli.errors import Error, unknown
from ffcli.ir.op import find_operator
from ffcli.rewrite.rule import Rule
from ffcli.rewrite.rules import algebra, cleanup, folding, fusion, redistribution
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from ffcli.rewrite.rules.onnx_formulas import DECOMPOSE_ONNX
from ffcli.rewrite.rules.parallelizing import DIVISIBLE, FIRST_FIT, FORMS, Division, parallelizing
from ffcli.rewrite.rules.recognition import RECOGNITION
from ffcli.text import quote


class Entry(NamedTuple):
    name: str
    #: The groups that apply it.
    groups: tuple[str, ...]
    about: str


class Catalogue:
    """The built-in rules, and a user's own as the group `user`."""

    def __init__(self, own: Sequence[Rule] = (), division: Division = FIRST_FIT) -> None:
        self._division = division
        self._groups: dict[str, Sequence[Rule]] = {
            "algebraic": [
                *algebra.FUSE_ACTIVATION,
                algebra.MERGE_LINEARS,
                *cleanup.MERGE_TRANSPOSES,
                cleanup.MERGE_RESHAPES,
            ],
            # It undoes merge-linears, so it is in no group.
            "": [algebra.SPLIT_LINEAR],
            "recognize": RECOGNITION,
            "cleanup": cleanup.RULES,
            "inference": [*fusion.RULES, *folding.RULES],
            "decompose": [*DECOMPOSITIONS.values(), DECOMPOSE_ONNX],
            "redistribute": redistribution.RULES,
            "parallelize": [parallelizing(*form, None, division) for form in FORMS],
        }
        self._narrowed = [parallelizing("partition", "combine", name, division) for name in sorted(DIVISIBLE)]
        taken = {*map(_spelling, self._names()), "user"}
        for rule in own:
            if _spelling(rule.name) in taken:
                cause = f"{quote(rule.name)} is the name of a built-in rule or group"
                raise Error(cause, hint="give the rule another name").within(rule.origin or "")
        if own:
            self._groups["user"] = own

    def entries(self) -> list[Entry]:
        """One for each name."""
        groups: dict[str, dict[str, None]] = {}
        for group, rules in self._groups.items():
            for rule in rules if group else ():
                groups.setdefault(rule.name, {})[group] = None
        about = {rule.name: rule.about for rule in reversed(self._rules())}
        names = dict.fromkeys(rule.name for rule in self._rules())
        return [Entry(name, tuple(groups.get(name, ())), about[name]) for name in names]

    def select(self, names: Iterable[str]) -> list[Rule]:
        """The rules that these names and groups stand for, in their order and each once."""
        return list(dict.fromkeys(rule for name in names for rule in self._named(name)))

    def _rules(self) -> list[Rule]:
        return [*(rule for rules in self._groups.values() for rule in rules), *self._narrowed]

    def _names(self) -> list[str]:
        return [*filter(None, self._groups), *dict.fromkeys(rule.name for rule in self._rules())]

    def _named(self, name: str) -> Sequence[Rule]:
        spelling = _spelling(name)
        if spelling and spelling in self._groups:
            return self._groups[spelling]
        if rules := [rule for rule in self._rules() if _spelling(rule.name) == spelling]:
            return rules
        head, *middle, tail = [*spelling.split("-"), *[""] * ("-" not in spelling)]
        if (head, tail) in FORMS:
            return [parallelizing(head, tail, find_operator("_".join(middle)).name, self._division)]
        raise unknown("rule", name, self._names(), hint="`ffcli list-rules` lists them")


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")
