"""`apply_plan`: a plan carried out on the user's own module, with PyTorch's own machinery."""

from ffcli.run.pytorch import require_torch

require_torch()

from ffcli.run.pytorch.apply.parallelize import apply_plan  # noqa: E402 (the advice on installing torch comes first)

__all__ = ["apply_plan"]
