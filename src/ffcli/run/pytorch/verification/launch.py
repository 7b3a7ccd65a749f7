"""Running a function in a group of processes on this machine, and ending them all however it goes."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import connection, forkserver
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from ffcli.errors import CannotRun, Error
from ffcli.text import listing

#: Imported once, by the server that the processes are forked from.
PRELOADED = ["ffcli.run.pytorch.verification.check", "torch._dynamo"]
#: A process that is killed breaks its peers' connections, and they may report that before its end is seen.
_GRACE_SECONDS = 0.5


class _Worker(NamedTuple):
    rank: int
    process: Any
    pipe: connection.Connection
    log: Path


def launch(processes: int, job: str, arguments: Sequence[Any], timeout: float) -> list[Any]:
    """Call the function named `module:name` in each process of a new process group, and return the results.

    It is named, not given, so that this process need not import torch. Raises `CannotRun` if a process
    fails, or if they have not all finished after `timeout` seconds.
    """
    context = _context()
    deadline = time.monotonic() + timeout
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory(prefix="ffcli-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(arguments))
        try:
            for rank in range(processes):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, rank, processes, folder, theirs), daemon=True)
                process.start()
                workers.append(_Worker(rank, process, ours, folder / f"{rank}.log"))
                theirs.close()
            return _results(workers, deadline, timeout)
        except (OSError, EOFError) as error:
            raise CannotRun(f"{processes} processes could not be started: {error}") from None
        finally:
            if len(workers) < processes:
                _end_server()
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join()
                worker.pipe.close()


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    forkserver.set_forkserver_preload(PRELOADED)
    # Ctrl-C goes to every process of the terminal. The others inherit this, and leave it to this one.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)
    return multiprocessing.get_context("forkserver")


def _end_server() -> None:
    """It may still be importing torch, and would then fork a process that nobody waits for."""
    if pid := getattr(forkserver._forkserver, "_forkserver_pid", None):
        os.kill(pid, signal.SIGKILL)


def _results(workers: Sequence[_Worker], deadline: float, timeout: float) -> list[Any]:
    waiting, results = {worker.pipe: worker for worker in workers}, {}
    while waiting:
        left = deadline - time.monotonic()
        if left <= 0:
            raise _hung(list(waiting.values()), timeout)
        for pipe in connection.wait(list(waiting), min(left, 60)):
            worker = waiting.pop(pipe)  # type: ignore[call-overload]
            try:
                results[worker.rank], error = worker.pipe.recv()
            except (EOFError, OSError):
                raise _ended(worker) from None
            if error:
                ended = connection.wait([other.process.sentinel for other in workers], _GRACE_SECONDS)
                raise next((_ended(other) for other in workers if other.process.sentinel in ended), error)
    return [results[worker.rank] for worker in workers]


def _ended(worker: _Worker) -> CannotRun:
    worker.process.join(_GRACE_SECONDS * 10)
    code = worker.process.exitcode or 0
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    said = worker.log.read_text(errors="replace").strip().splitlines()[-3:] if worker.log.exists() else []
    hint = "the system does that when memory runs out: try a smaller model" if code == -9 else None
    return CannotRun(f"process {worker.rank} {how}", details=said, hint=hint)


def _hung(workers: Sequence[_Worker], timeout: float) -> CannotRun:
    ranks = f"process{'es' * (len(workers) > 1)} {listing(str(worker.rank) for worker in workers)}"
    cause = f"{ranks} had not finished after {timeout:g} s, so all were ended"
    return CannotRun(cause, hint="if the model is only slow, raise --timeout or make it smaller")


def _work(job: str, rank: int, processes: int, folder: Path, pipe: connection.Connection) -> None:
    """A process stays until it is killed, so that no peer fails for the want of it and hides the true cause."""
    orphaned = threading.Thread(target=_end_with_parent, daemon=True)
    orphaned.start()
    with (folder / f"{rank}.log").open("wb") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        _join(rank, processes, folder)
        function: Callable[..., Any] = resolve_name(job)
        pipe.send((function(*pickle.loads((folder / "job").read_bytes())), None))
    except Exception as error:
        pipe.send((None, explained(error, rank)))
    orphaned.join()


def _join(rank: int, processes: int, folder: Path) -> None:
    """The processes meet through a file, and talk over the loopback interface alone."""
    from datetime import timedelta

    import torch

    from ffcli.run.pytorch.groups import join_group

    with suppress(StopIteration):
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(processes))
    torch.set_num_threads(max(1, torch.get_num_threads() // processes))
    store = torch.distributed.FileStore(str(folder / "store"), processes)
    join_group(store=store, rank=rank, world_size=processes, timeout=timedelta(days=1))


def explained(error: BaseException, rank: int) -> Error:
    """An exception as a message. PyTorch's pipelines wrap the true cause in errors of their own."""
    while not isinstance(error, Error) and error.__cause__:
        error = error.__cause__
    if isinstance(error, Error):
        return error
    return CannotRun(f"process {rank} failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
