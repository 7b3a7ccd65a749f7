"""Running plans on PyTorch: `module` trains with one, and `verify` checks one."""

from importlib.util import find_spec

from ffcli.errors import CannotRun

_INSTALL = "install the extra ffcli[torch]: `pip install '.[torch]'` in a clone of ffcli, or `pip install torch`"


def require_torch() -> None:
    if find_spec("torch") is None:
        raise CannotRun("PyTorch is not installed", hint=_INSTALL)
