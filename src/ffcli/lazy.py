"""Heavy libraries, imported when they are first used so that start-up does not pay for them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["Array", "F", "np", "torch"]

#: A NumPy array or a PyTorch tensor.
Array: TypeAlias = Any


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # inspection, as by pytest or pydoc, is no reason to import
            raise AttributeError(attribute)
        value = getattr(import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _Module("numpy")

torch: Any = _Module("torch")
F: Any = _Module("torch.nn.functional")
