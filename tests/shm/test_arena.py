"""Messages that wait in shared memory for their readers."""

import contextlib
import os
import random
import resource
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given, strategies as st

import safeproc
from safeproc.process._system import memory_file
from safeproc.shm import Arena, ArenaReader, Lease, _retention

from harness import run_ranks, wait_until

SIZE = 200_000


@pytest.fixture(autouse=True)
def patient_arenas(monkeypatch):
    """So that a slow machine does not see memory given back in the middle of a test."""
    monkeypatch.setattr(_retention, "MIN_KEEP_SECONDS", 500)


class Ends:
    def __init__(self):
        self.arena = Arena(memory_file("test"))
        self.reader = ArenaReader(os.dup(self.arena.fd))

    def put(self, value, size=SIZE):
        return self.arena.put([b"head", bytes([value]) * size])

    def get(self, segment):
        return np.frombuffer(Lease(self.reader, segment).frames()[1], np.uint8)

    def used(self):
        return os.fstat(self.reader.fd).st_blocks * 512

    def close(self):
        self.arena.close()
        self.reader = None


@pytest.fixture
def ends():
    with contextlib.closing(Ends()) as ends:
        yield ends


@given(st.lists(st.one_of(st.lists(st.integers(0, 70_000), max_size=4), st.integers(0, 99))))
def test_messages_are_intact_in_any_order_of_writing_reading_and_trimming(steps):
    chance, unread = random.Random(0), []
    with contextlib.closing(Ends()) as ends:
        for step in [*steps, *[1] * len(steps)]:
            if type(step) is list:
                frames = [chance.randbytes(size) for size in step]
                unread.append((ends.arena.put(frames), frames))
            elif step % 5 == 0:
                safeproc.empty_pool()
            elif unread:
                segment, frames = unread.pop(step % len(unread))
                assert Lease(ends.reader, segment).frames() == frames
        safeproc.empty_pool()
        assert ends.used() == 0


def test_a_segment_is_used_again_only_when_its_lease_is_gone(ends):
    lease = Lease(ends.reader, first := ends.put(1))
    ours = lease.frames()[1]
    assert ends.put(2) != first
    ours[0] = 9
    theirs = lease.frames()[1]
    del lease
    assert ends.put(3) == first and theirs == bytes([1]) * SIZE and ours[1:] == theirs[1:]


def test_large_frames_of_odd_sizes_are_copied_whole(ends):
    frames = [random.Random(size).randbytes(size) for size in (7_000_001, 3, 1 << 20, 2_000_063)]
    assert ends.reader.get(ends.arena.put(frames)) == frames


def test_idle_memory_goes_back_and_unread_messages_stay(ends, monkeypatch):
    monkeypatch.setattr(_retention, "MIN_KEEP_SECONDS", 0.01)
    unread, *burst = [ends.put(n) for n in range(10)]
    assert ends.used() > 10 * SIZE
    list(map(ends.get, burst))
    wait_until(lambda: ends.used() < 2 * SIZE)
    assert (ends.get(unread) == 0).all()
    wait_until(lambda: ends.used() == 0)


def test_emptying_the_pool_does_not_skip_what_the_trimmer_is_looking_at(ends, monkeypatch):
    ends.get(ends.put(1))
    looking, cap = threading.Event(), _retention.cap

    def slow_cap():
        if threading.current_thread() is not threading.main_thread() and ends.arena._lock.locked():
            looking.set()
            time.sleep(0.1)
        return cap()

    monkeypatch.setattr(_retention, "cap", slow_cap)
    assert looking.wait(20)
    safeproc.empty_pool()
    assert ends.used() == 0


def test_messages_do_not_pile_up_behind_unread_ones(ends):
    unread = [ends.put(1, 100) for _ in range(100)]
    for n in range(1, 60):
        ends.get(ends.put(n, n * SIZE))
    assert ends.used() < 70 * SIZE and all((ends.get(each) == 1).all() for each in unread)


def test_the_scans_take_linear_time(ends, monkeypatch):
    looked_at, scan = [], ends.arena._scan
    monkeypatch.setattr(ends.arena, "_scan", lambda: looked_at.append(len(unread)) or scan())
    unread = []
    for _ in range(2000):
        unread.append(ends.put(1, 40_000))
    assert sum(looked_at) < 4 * len(unread)


def test_results_and_unread_messages_outlive_the_writer(ends):
    result, unread = ends.get(ends.put(1)), ends.put(2)
    ends.arena.close()
    late = ends.get(unread)
    ends.close()
    assert (result == 1).all() and (late == 2).all()
    with pytest.raises(OSError, match="closed"):
        ends.put(3)


def in_a_process_of_its_own(check):
    assert run_ranks(lambda rank, store: check(Ends()) or "passed", 1, init=False) == ["passed"]


def test_no_room_is_an_error_that_spoils_nothing():
    def check(ends):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * SIZE, 3 * SIZE))
        unread = ends.put(1)
        with pytest.raises(OSError):
            ends.put(2, 3 * SIZE)
        assert ends.used() < 2 * SIZE
        assert (ends.get(ends.put(3)) == 3).all() and (ends.get(unread) == 1).all()

    in_a_process_of_its_own(check)


def test_a_fork_cannot_release_what_its_parent_uses():
    def check(ends):
        _retention.MIN_KEEP_SECONDS = 500
        ends.get(ends.put(2, 3 * SIZE))
        used, lease = ends.used(), Lease(ends.reader, ends.put(1))
        if not (child := os.fork()):
            del lease
            safeproc.empty_pool()
            ends.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert ends.used() == used and (ends.get(ends.put(3)) == 3).all()
        assert lease.frames()[1] == bytes([1]) * SIZE

    in_a_process_of_its_own(check)


def test_an_interrupt_at_any_moment_spoils_no_other_message():
    def check(ends):
        chance = random.Random(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for n in range(200):
            unread = ends.put(n, chance.randrange(SIZE))
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 5e-4))
                while True:
                    ends.get(ends.put(255, chance.randrange(SIZE)))
            assert (ends.get(unread) == n).all()

    in_a_process_of_its_own(check)
