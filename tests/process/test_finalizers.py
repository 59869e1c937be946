"""What is cleaned up after each message must not cost a Ctrl-C."""

import _thread
import gc
import os
import signal
import sys
import time
import weakref

import pytest

from safeproc.process import Descriptor, memory_file
from safeproc.shm import Arena, ArenaReader, Lease


def a_descriptor():
    return Descriptor(os.open(os.devnull, os.O_RDONLY))


def a_lease():
    arena = Arena(memory_file("test"))
    return Lease(ArenaReader(os.dup(arena.fd)), arena.put([b"message"]))


def with_a_finalizer_in_python():
    weakref.finalize(owner := set(), int)
    return owner


@pytest.mark.parametrize(
    ("make", "is_lost"),
    [(a_descriptor, False), (a_lease, False), (with_a_finalizer_in_python, True)],
)
def test_an_interrupt_that_arrives_as_an_object_goes(make, is_lost, monkeypatch):
    held, dropped, raised = [make()], [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: dropped.append(report.exc_type))
    try:
        # No Python code runs between these two steps, so the signal is pending at the second.
        [*zip(map(_thread.interrupt_main, [signal.SIGINT]), map(list.clear, [held]), strict=True)]
        time.sleep(0.01)
    except KeyboardInterrupt:
        raised.append(KeyboardInterrupt)
    assert (dropped if is_lost else raised) == dropped + raised == [KeyboardInterrupt]


def test_a_descriptor_closes_in_a_cycle_too_unless_it_was_detached():
    closed, kept = a_descriptor(), a_descriptor()
    fds = closed.fd, kept.detach()
    closed.cycle, kept.cycle = kept, closed
    del closed, kept
    gc.collect()
    assert [os.path.exists(f"/proc/self/fd/{fd}") for fd in fds] == [False, True]
    os.close(fds[1])


def test_a_lease_that_goes_together_with_its_reader_frees_its_segment():
    arena = Arena(memory_file("test"))
    lease = Lease(ArenaReader(os.dup(arena.fd)), first := arena.put([bytes(1 << 20)]))
    lease.cycle = lease
    del lease
    gc.collect()
    assert arena.put([bytes(1 << 20)]) == first
    arena.close()
