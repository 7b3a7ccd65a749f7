"""Fuzz one kind of file for a while: `python -m tests.fuzz.campaign onnx --minutes 10 --keep crashes`.

An input passes if it gives a result that writes out and reads back, or an `Error`, within the limits below.
The smallest input for each place that crashes is kept with its traceback, and `--replay` runs those again.
"""

import argparse
import faulthandler
import os
import resource
import signal
import time
import traceback
import warnings
from pathlib import Path
from random import Random
from typing import NamedTuple

from ffcli import Error
from tests.fuzz.targets import TARGETS

MAX_SECONDS = 2
MAX_BYTES = 2 << 30
#: Inputs that pass are mutated further, if they are small and quick.
POOL, POOL_BYTES, POOL_SECONDS = 2000, 1 << 16, 0.3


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
    except Error as error:
        return False if str(error) else Crash("empty-message", "", data)
    except (Exception, TooSlow) as error:
        return Crash(_place(error), "".join(traceback.format_exception(error, limit=-14)), data)
    return True


def _place(error):
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    last = [frame for frame in frames if "ffcli" in Path(frame.filename).parts][-1:] or frames[-1:]
    return f"{type(error).__name__}-{Path(last[0].filename).stem}-{last[0].name.strip('<>')}"


def fuzz(target, seeds, random, run):
    """Without end, the outcome of `run` on one mutant after another."""
    mutate, pool = target.mutator(seeds), []
    while True:
        with warnings.catch_warnings(action="ignore"):
            data = mutate(random.choice(pool if pool and random.random() < 0.6 else seeds), random)
        outcome = run(data)
        if outcome is True and len(data) < POOL_BYTES:
            pool.insert(random.randint(0, len(pool)), data)
            del pool[POOL:]
        yield outcome


def _limited(target, path):
    def stop(*_):
        raise TooSlow

    def run(data):
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        outcome = attempt(target, data, path)
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        return outcome is True and MAX_SECONDS - left < POOL_SECONDS if isinstance(outcome, bool) else outcome

    signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    return run


def _keep(crash, folder):
    file = folder / f"{crash.place}.input"
    if not file.exists() or len(crash.data) < file.stat().st_size:
        file.write_bytes(crash.data)
        file.with_suffix(".txt").write_text(crash.report, "utf-8", "backslashreplace")


def _replay(folder, run):
    for file in sorted(folder.glob("*.input")):
        if isinstance(outcome := run(file.read_bytes()), Crash):
            print(f"{file}\n{outcome.report}")
            yield outcome.place


def _corpus(target, folder):
    """The seeds are made once, and files of your own can be put beside them."""
    if not folder.exists():
        with warnings.catch_warnings(action="ignore"):
            made = target.seeds(True)
        folder.mkdir()
        for number, data in enumerate(made):
            (folder / str(number)).write_bytes(data)
    return [file.read_bytes() for file in sorted(folder.iterdir())]


def _search(name, options, folder, run):
    target, places = TARGETS[name], {}
    seeds = _corpus(target, folder / "seeds")
    start, accepted, reported = time.process_time(), 0, 0
    for count, outcome in enumerate(fuzz(target, seeds, Random(options.seed), run), 1):
        accepted += outcome is True
        if isinstance(outcome, Crash):
            places[outcome.place] = None
            _keep(outcome, folder)
        seconds = time.process_time() - start
        if (done := seconds > 60 * options.minutes) or seconds > reported + 10:
            reported = seconds
            print(f"{name}: {seconds:.0f} s, {count} inputs, {accepted} accepted, {len(places)} crashes", flush=True)
        if done:
            break
    return places


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, required=True, metavar="FOLDER", help="where crashes go")
    parser.add_argument("--replay", action="store_true", help="run the kept crashes again")
    options = parser.parse_args()
    folder = options.keep / options.target
    folder.mkdir(parents=True, exist_ok=True)
    faulthandler.enable()
    current = folder / f"current-{os.getpid()}"  # it stays behind if native code kills the process
    run = _limited(TARGETS[options.target], current)
    found = list(_replay(folder, run) if options.replay else _search(options.target, options, folder, run))
    current.unlink(missing_ok=True)
    raise SystemExit("\n".join(["crashes at:", *found]) if found else 0)


if __name__ == "__main__":
    main()
