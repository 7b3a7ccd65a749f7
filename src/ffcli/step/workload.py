"""What is trained, and how: the software, the precision, the optimizer, the loss and any adapters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from ffcli.ir.fields import ANY_CASE, Count, Integer, Record


def _names(value: Any) -> Any:
    """A list of names may be typed as one word, with commas."""
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    return value


class Workload(Record):
    """The `workload` of a plan. docs/planner.md describes each key."""

    mode: Annotated[Literal["training"], ANY_CASE] = "training"
    #: The type of activations. It follows from `precision`.
    dtype: Annotated[Literal["bfloat16", "float32"], ANY_CASE] = "bfloat16"
    optimizer: Annotated[Literal["adam", "adam8bit", "sgd"], ANY_CASE] = "adam"
    batch: Count | None = None
    #: The axis of each input that has the samples. None leaves them to be found.
    batch_axes: dict[str, Integer] | None = None
    stack: Annotated[Literal["pytorch", "megatron"], ANY_CASE] = "pytorch"
    precision: Annotated[Literal["mixed", "bf16", "fp8", "fp32"], ANY_CASE] = "mixed"
    loss: Annotated[Literal["auto", "cross-entropy", "chunked", "none"], ANY_CASE] = "auto"
    #: The rank of LoRA's adapters, and the last part of the name of each layer that has one, if not all do.
    lora: Count | None = None
    lora_targets: Annotated[tuple[str, ...] | None, BeforeValidator(_names)] = None
    #: The bits that each frozen weight of a linear layer is stored in, as in QLoRA.
    base_bits: Count | None = None

    def changed(self, given: Mapping[str, Any]) -> Self:
        """With some keys replaced, as by flags or keyword arguments. Those that are None stay as they are."""
        given = {key: value for key, value in given.items() if value is not None}
        if not given:
            return self
        return self.parse(self.model_dump(exclude={"dtype"}) | given, "option")

    @model_validator(mode="before")
    @classmethod
    def _with_dtype(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "dtype" not in fields and str(fields.get("precision")).lower() == "fp32":
            return fields | {"dtype": "float32"}
        return fields

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if (self.dtype == "float32") != (self.precision == "fp32"):
            raise ValueError(f"dtype {self.dtype} is not that of precision {self.precision}; leave dtype out")
        if self.lora is None and (self.lora_targets is not None or self.base_bits is not None):
            raise ValueError("lora_targets and base_bits describe LoRA, so they need its rank, such as --lora 16")
        if self.lora_targets == ():
            raise ValueError("lora_targets names no layer")
        if self.base_bits not in (None, 4, 8):
            raise ValueError(f"base_bits must be 4 or 8, but is {self.base_bits}")
        return self

    @property
    def has_master_weights(self) -> bool:
        """Whether the optimizer updates float32 copies of weights that are used in 16 bits."""
        return self.precision in ("mixed", "fp8")

    def __str__(self) -> str:
        precision = {"mixed": "mixed precision", "bf16": "pure bfloat16", "fp8": "fp8", "fp32": "float32"}
        optimizer = {"adam": "Adam", "adam8bit": "8-bit Adam", "sgd": "SGD"}
        parts = [f"{self.stack} stack", precision[self.precision], optimizer[self.optimizer]]
        if self.lora:
            method = f"QLoRA ({self.base_bits}-bit)" if self.base_bits else "LoRA"
            targets = f" on {', '.join(self.lora_targets)}" if self.lora_targets else ""
            parts.append(f"{method} of rank {self.lora}{targets}")
        return ", ".join(parts)
