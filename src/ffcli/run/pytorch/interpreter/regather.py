"""Dropping gathered tensors that autograd would keep, and gathering them again for the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch


class Regathering(torch.autograd.graph.saved_tensors_hooks):  # type: ignore[misc]
    """Within this context, autograd saves the way to make a tensor in place of each one that is `dropped`."""

    def __init__(self) -> None:
        # By storage, since operators save views of what they are given.
        self._makers: WeakKeyDictionary[Any, Callable[[], torch.Tensor]] = WeakKeyDictionary()
        makers = self._makers

        def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
            if (make := makers.get(tensor.untyped_storage())) is None:
                kept = tensor.detach()  # the tensor itself may refer to the node that saves it
                return lambda: kept
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: make().as_strided(*view)

        super().__init__(pack, lambda packed: packed())

    def dropped(self, tensor: torch.Tensor, make: Callable[[], torch.Tensor]) -> None:
        """All who save the tensor share one call of `make`, whose result lives until the last has used it."""
        self._makers[tensor.untyped_storage()] = cache(make)
