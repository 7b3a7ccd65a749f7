"""Heavy libraries, imported when they are first used so that start-up does not pay for them."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["Array", "F", "LazyModule", "np", "torch"]

#: A NumPy array or a PyTorch tensor.
Array: TypeAlias = Any


class LazyModule:
    """Stands for a module, which is imported when one of its attributes is first asked for."""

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
    np = LazyModule("numpy")

torch: Any = LazyModule("torch")
F: Any = LazyModule("torch.nn.functional")
