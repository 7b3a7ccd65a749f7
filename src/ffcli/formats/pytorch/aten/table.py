"""The table from ATen's operators to ours.

A rule is a function of a `Lowering` and of the operator's arguments, with ATen's defaults, since a program leaves
those out. It returns a tensor, or a list that may stop short of results which only a backward pass needs. The
in-place form of an operator, and its `_copy` form, use the same rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ffcli.formats.pytorch.program import Instruction, TensorMeta

F = TypeVar("F", bound=Callable[..., Any])

#: Whether a result shares its first operand's memory, from the instruction and what is recorded of the two.
AliasTest: TypeAlias = Callable[[Instruction, TensorMeta, TensorMeta], bool]


class AtenRule(NamedTuple):
    function: Callable[..., Any]
    is_view: AliasTest | None = None


RULES: dict[str, AtenRule] = {}


def always(instruction: Instruction, operand: TensorMeta, result: TensorMeta) -> bool:
    """The sharing of a true view."""
    return True


def aten(names: str, *, view: AliasTest | None = None) -> Callable[[F], F]:
    """Declare the rule for some operators: for each overload of `max`, or for `max.dim` alone."""

    def declare(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), AtenRule(function, view)))
        return function

    return declare
