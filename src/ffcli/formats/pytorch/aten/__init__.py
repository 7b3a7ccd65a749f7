"""The rules for ATen's operators, a file per family."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ffcli.formats.pytorch.aten import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    layers,
    losses,
    movement,
    quantization,
    recurrent,
    reduction,
    spectral,
    windows,
)
from ffcli.formats.pytorch.aten.table import RULES, AtenRule, always

#: Python's operators on symbolic numbers, where ATen has another name.
_ON_NUMBERS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pos": "clone",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "sym_not": "logical_not",
    "sym_int": "clone",
    "sym_float": "clone",
    "sym_ite": "where",
    "sym_max": "maximum",
    "sym_min": "minimum",
    "sym_sqrt": "sqrt",
    "_sym_sqrt": "sqrt",
    "lshift": "__lshift__",
    "rshift": "__rshift__",
}
_AUGMENTED = {f"__i{name}__": f"__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}


class Operator(NamedTuple):
    """What an instruction's target stands for."""

    #: The operator's name, without namespace, overload or a final underscore.
    name: str
    rule: AtenRule | None
    in_place: bool = False


@lru_cache(maxsize=1 << 10)
def look_up(target: str) -> Operator:
    """Look up a target such as `aten.add_.Tensor`."""
    namespace, _, rest = target.partition(".")
    name, _, overload = rest.partition(".")
    if namespace in ("_operator", "math", "torch"):
        name = _ON_NUMBERS.get(name, name)
        return Operator(name, RULES.get(name))
    if namespace != "aten":
        return Operator(name, RULES.get(f"{namespace}::{name}"))

    in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    if in_place:
        name = _AUGMENTED.get(name, name[:-1])
    if rule := RULES.get(f"{name}.{overload}") or RULES.get(name):
        return Operator(name, rule, in_place and rule.is_view is not always)  # `t_` and the like change no element
    viewing = name.removesuffix("_copy")
    if rule := RULES.get(f"{viewing}.{overload}") or RULES.get(viewing):
        return Operator(viewing, rule._replace(is_view=None))
    return Operator(name, None, in_place)
