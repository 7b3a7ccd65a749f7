"""The flags that say what is trained and how, which the planner's commands share."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from ffcli.cli.options import option_group, pairs
from ffcli.errors import within

_PANEL = "Workload"


@dataclass(frozen=True)
class WorkloadOptions:
    """What the user gave. A key that is None has its default, or the value that a plan records."""

    given: dict[str, Any]
    headroom: int | None


def _flag(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=_PANEL, show_default=False)


@option_group(WorkloadOptions)
def _workload(
    stack: Annotated[str | None, _flag("--stack", "S", "The trainer: pytorch (the default) or megatron.")] = None,
    precision: Annotated[str | None, _flag("--precision", "P", "mixed (the default), bf16, fp8 or fp32.")] = None,
    optimizer: Annotated[str | None, _flag("--optimizer", "O", "adam (the default), adam8bit or sgd.")] = None,
    loss: Annotated[str | None, _flag("--loss", "L", "auto (the default), cross-entropy, chunked or none.")] = None,
    lora: Annotated[int | None, _flag("--lora", "RANK", "Freeze the weights, and train adapters of this rank.")] = None,
    lora_targets: Annotated[
        str | None, _flag("--lora-targets", "A,B", "The layers to adapt, such as q_proj,v_proj.")
    ] = None,
    base_bits: Annotated[
        int | None, _flag("--base-bits", "BITS", "Store frozen weights in 4 or 8 bits, as QLoRA does.")
    ] = None,
    batch_axis: Annotated[
        list[str] | None,
        _flag("--batch-axis", "[INPUT=]AXIS", "The axis that has the samples, of one input or of all."),
    ] = None,
    headroom: Annotated[
        str | None, _flag("--headroom", "BYTES", "The memory to leave free, such as 4GiB, in place of the reserve.")
    ] = None,
) -> WorkloadOptions:
    given = {
        "stack": stack,
        "precision": precision,
        "optimizer": optimizer,
        "loss": loss,
        "lora": lora,
        "lora_targets": lora_targets,
        "base_bits": base_bits,
        "batch_axes": pairs([item if "=" in item else f"*={item}" for item in batch_axis or ()], "--batch-axis")
        or None,
    }
    from ffcli.costs.hardware import to_headroom

    with within("--headroom"):
        return WorkloadOptions(given, to_headroom(headroom))
