"""Running plans on PyTorch.

- `apply/` is `apply_plan`, which parallelizes the user's own module, with `sharded/` for tensors that are sliced.
- `interpreter/` is `PlanModule`, which runs the plan's own graph node by node.
- `verification/` is `verify --backend torch`, on that interpreter.

The files here are what the first two share: the rules of training, checkpoints, pipeline schedules and collectives.
"""

from importlib.util import find_spec

from ffcli.errors import CannotRun

_INSTALL = "install the extra ffcli[torch]: `pip install '.[torch]'` in a clone of ffcli, or `pip install torch`"


def require_torch() -> None:
    """Raise `CannotRun`, with advice on installing it, if torch is missing."""
    if find_spec("torch") is None:
        raise CannotRun("PyTorch is not installed", hint=_INSTALL)
