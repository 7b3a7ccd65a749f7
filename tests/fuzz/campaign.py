"""Fuzz one kind of file for a while: `python -m tests.fuzz.campaign onnx --minutes 10 --keep crashes`.

atheris (the extra `fuzz`) keeps the inputs that reach new code, and the target's own mutator changes them, since
random bytes would seldom get past the JSON or the protocol buffer. The smallest input for each place that
crashes is kept with its traceback, and `--replay` runs those again.
"""

import argparse
import faulthandler
import os
import resource
import signal
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from random import Random

import atheris

from tests.fuzz.attempts import Crash, TooSlow, attempt

MAX_BYTES = 2 << 30
MAX_SECONDS = 2
#: How many times as long code may take once it reports its coverage.
INSTRUMENTED = 5


def _limited(target, path, seconds):
    def stop(*_):
        raise TooSlow

    def run(data):
        signal.setitimer(signal.ITIMER_PROF, seconds)
        outcome = attempt(target, data, path)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return outcome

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
        made = target.seeds(True)
        folder.mkdir()
        for number, data in enumerate(made):
            (folder / str(number)).write_bytes(data)
    return [file.read_bytes() for file in sorted(folder.iterdir())]


def _search(target, options, folder, run):
    """It ends the process, since libFuzzer never returns."""
    seeds = _corpus(target, folder / "seeds")
    mutator, places = target.mutator(seeds), {}
    start, count, accepted = time.process_time(), 0, 0

    def mutate(data, most, seed):
        random = Random(seed)
        try:
            return mutator(data, random)[:most]
        except (ValueError, RecursionError):  # an input that was kept for the message that its syntax gets
            return mutator(random.choice(seeds), random)[:most]

    def try_one(data):
        nonlocal count, accepted
        outcome = run(data)
        count, accepted = count + 1, accepted + (outcome is True)
        if isinstance(outcome, Crash):
            places[outcome.place] = None
            _keep(outcome, folder)
        if (seconds := time.process_time() - start) > 60 * options.minutes:
            print(f"{options.target}: {seconds:.0f} s, {count} inputs, {accepted} accepted, crashes at: {list(places)}")
            sys.stdout.flush()
            os._exit(bool(places))

    (folder / "found").mkdir(exist_ok=True)
    flags = [f"-seed={options.seed}", f"-max_len={1 << 18}", "-mutate_depth=2", "-reduce_inputs=0", "-cross_over=0"]
    atheris.Setup(["fuzz", *flags, str(folder / "found"), str(folder / "seeds")], try_one, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="a name from targets.py")
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, required=True, metavar="FOLDER", help="where crashes go")
    parser.add_argument("--replay", action="store_true", help="run the kept crashes again")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    # ffcli imports much of itself late, so the hook stays for the whole run.
    with nullcontext() if options.replay else atheris.instrument_imports(include=["ffcli", "ffcli_models"]):
        from tests.fuzz.targets import TARGETS

        target, folder = TARGETS[options.target], options.keep / options.target
        folder.mkdir(parents=True, exist_ok=True)
        current = folder / "current"  # the input that was running, if native code kills the process
        if options.replay:
            raise SystemExit(bool(list(_replay(folder, _limited(target, current, MAX_SECONDS)))))
        _search(target, options, folder, _limited(target, current, MAX_SECONDS * INSTRUMENTED))


if __name__ == "__main__":
    main()
