"""One input, tried: it passes if it gives a result that writes out and reads back, or an `Error`."""

import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import ffcli


class TooSlow(BaseException):
    """Not an `Exception`, so that nothing under test can catch it."""


class Crash(NamedTuple):
    place: str
    report: str
    data: bytes


def attempt(target, data, path):
    """A `Crash`, or else whether the input was accepted."""
    path.write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            target.check(path)
    except ffcli.Error as error:
        return False if str(error) else Crash("empty-message", "", data)
    except (Exception, TooSlow) as error:
        return Crash(_place(error), "".join(traceback.format_exception(error, limit=-14)), data)
    return True


def _place(error):
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    last = [frame for frame in frames if "ffcli" in Path(frame.filename).parts][-1:] or frames[-1:]
    return f"{type(error).__name__}-{Path(last[0].filename).stem}-{last[0].name.strip('<>')}"
