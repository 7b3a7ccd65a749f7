"""Running plans on PyTorch: `module` trains with one, and `verify` checks one."""

from importlib.util import find_spec

from ffcli.errors import CannotRun


def require_torch() -> None:
    if find_spec("torch") is None:
        raise CannotRun("PyTorch is not installed", hint="install it with `pip install 'ffcli[torch]'`")
