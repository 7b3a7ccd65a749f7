import multiprocessing
import os
import signal
import threading

import pytest

from ffcli.errors import CannotRun
from ffcli.run.pytorch.verification.launch import launch

dist = pytest.importorskip("torch.distributed", reason="PyTorch is not installed")


def ranks():
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, dist.get_rank())
    return dist.get_rank(), found


def misbehave(how, parent):
    """Process 1 goes wrong while the others wait for it."""
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise RuntimeError("a wrapper") from ValueError("the true cause")
        if how == "die":
            os.write(2, b"last words\n")
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "interrupt":
            os.kill(parent, signal.SIGINT)
        threading.Event().wait()
    if how != "hang":
        dist.barrier()


def fail(how, timeout=300):
    try:
        launch(3, f"{__name__}:misbehave", (how, os.getpid()), timeout)
    finally:
        assert not multiprocessing.active_children()


def test_results_come_back_in_the_order_of_ranks():
    assert launch(3, f"{__name__}:ranks", (), 300) == [(rank, [0, 1, 2]) for rank in range(3)]


def test_a_failure_ends_every_process_and_gives_its_cause():
    with pytest.raises(CannotRun, match="process 1 failed: ValueError: the true cause"):
        fail("raise")


def test_a_killed_process_is_named_and_not_the_peers_that_lost_it():
    with pytest.raises(CannotRun, match=r"(?s)process 1 was ended by signal 9.*last words"):
        fail("die")


def test_a_hang_ends_at_the_time_limit():
    with pytest.raises(CannotRun, match=r"process(es 0,)? 1.* had not finished after 2 s"):
        fail("hang", timeout=2)


def test_ctrl_c_ends_every_process():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fail("interrupt")
    finally:
        signal.signal(signal.SIGINT, handler)
