"""The operators, a file per family. Importing a file declares its operators, and every file here is imported."""

import os
from importlib import import_module

# `pkgutil` would list them too, but takes longer to import than several of them do.
for _file in sorted(os.listdir(__path__[0])):  # noqa: PTH208
    if _file.endswith(".py") and not _file.startswith(("_", ".")):
        import_module(f"{__name__}.{_file.removesuffix('.py')}")
