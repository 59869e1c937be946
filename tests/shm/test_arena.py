"""The pool of segments, and the readers' private views of them."""

import contextlib
import os
import resource
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeproc.process._system import memory_file
from safeproc.shm import _arena, _leases
from safeproc.shm._arena import Arena
from safeproc.shm._layout import packed, packed_size, unpack
from safeproc.shm._leases import ArenaReader

from harness import run_ranks, wait_until

SIZE = 200_000


@pytest.fixture(autouse=True)
def patient_pools(monkeypatch):
    """So that a slow machine does not see a free segment given back in the middle of a test."""
    monkeypatch.setattr(_arena, "IDLE_SECONDS", 1000)


class Pool:
    def __init__(self, readers=1):
        self.arena = Arena(memory_file("test"))
        path = f"/proc/self/fd/{self.arena.fd}"
        self.readers = [ArenaReader(os.open(path, os.O_RDWR), n) for n in range(readers)]

    def put(self, value, size=SIZE):
        frames = [b"head", bytes([value]) * size]
        return self.arena.put(frames, packed_size(frames), range(len(self.readers)))

    def get(self, place, reader=0):
        return np.frombuffer(self.readers[reader].get(*place)[1], np.uint8)

    def used(self):
        return os.fstat(self.readers[0].fd).st_blocks * 512

    def close(self):
        for part in (self.arena, *self.readers):
            part.close()


@pytest.fixture
def pool():
    with contextlib.closing(Pool()) as pool:
        yield pool


@given(st.lists(st.binary(max_size=130), max_size=10))
def test_frames_come_back_from_a_block_on_boundaries(frames):
    block = packed(frames)
    start = np.frombuffer(block, np.uint8).ctypes.data
    assert len(block) == packed_size(frames) and unpack(block) == frames
    for frame in filter(None, unpack(block)):
        assert (np.frombuffer(frame, np.uint8).ctypes.data - start) % 64 == 0


def test_a_segment_is_used_again_only_when_every_reader_has_let_go():
    with contextlib.closing(Pool(readers=2)) as pool:
        first = pool.put(1)
        pool.get(first, 0)
        assert pool.put(2) != first  # the second reader has not even looked
        part = pool.get(first, 1)[-5:]
        assert pool.put(3) != first and (part == 1).all()
        del part
        assert pool.put(4) == first and (pool.get(first, 1) == 4).all()


def test_a_write_is_private_and_does_not_show_in_the_next_message():
    with contextlib.closing(Pool(readers=2)) as pool:
        place = pool.put(1)
        ours, theirs = pool.get(place, 0), pool.get(place, 1)
        ours[SIZE // 2] = 9
        assert (theirs == 1).all()
        del ours, theirs
        assert pool.put(2) == place and (pool.get(place, 0) == 2).all()


def test_a_reader_that_writes_to_everything_gets_copies_for_a_while(pool):
    pool.get(place := pool.put(1))[:] = 9
    copies = []
    for n in range(_leases._EAGER_COPIES):
        assert pool.put(n) == place  # free, though all the results are held
        copies.append(pool.get(place))
    view = pool.get(pool.put(99))
    assert pool.put(0) != place and (view == 99).all()
    assert all(copy.flags.writeable and (copy == n).all() for n, copy in enumerate(copies))


def test_results_past_the_limit_are_copies_and_cost_no_descriptors(pool):
    descriptors = len(os.listdir("/proc/self/fd"))
    held = [pool.get(pool.put(n % 251, 100)) for n in range(_leases.MAX_LEASES + 50)]
    assert all((view == n % 251).all() for n, view in enumerate(held))
    assert len(pool.arena._segments) == _leases.MAX_LEASES + 1
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_idle_memory_goes_back_and_held_memory_stays(pool, monkeypatch):
    monkeypatch.setattr(_arena, "IDLE_SECONDS", 0.01)
    for _ in range(2):  # the pool's thread ends in between
        burst = [pool.get(pool.put(n)) for n in range(10)]
        assert pool.used() > 10 * SIZE
        kept = burst[3]
        del burst
        wait_until(lambda: pool.used() < 2 * SIZE)
        assert (kept == 3).all()
        del kept
        wait_until(lambda: pool.used() == 0 and pool.arena._trimmer is None)


def test_growing_messages_do_not_pile_up(pool):
    for n in range(1, 30):
        pool.get(pool.put(n, n * SIZE))
    assert pool.used() < 32 * SIZE


def test_views_and_unread_messages_outlive_both_ends(pool):
    view, unread = pool.get(pool.put(1)), pool.put(2)
    pool.arena.close()
    late = pool.get(unread)
    pool.close()
    assert (view == 1).all() and (late == 2).all()
    for action in (lambda: pool.put(3), lambda: pool.get(unread)):
        with pytest.raises(OSError, match="closed"):
            action()


def in_a_process_of_its_own(check):
    assert run_ranks(lambda rank, store: check(Pool()) or "passed", 1, init=False) == ["passed"]


def test_no_room_is_an_error_that_spoils_nothing():
    def check(pool):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * SIZE, 3 * SIZE))
        view = pool.get(pool.put(1))
        with pytest.raises(OSError):
            pool.put(2, 3 * SIZE)
        assert pool.used() < 2 * SIZE
        assert (pool.get(pool.put(3)) == 3).all() and (view == 1).all()

    in_a_process_of_its_own(check)


def test_a_fork_keeps_its_views_even_if_it_closes_its_descriptors():
    def check(pool):
        _arena.IDLE_SECONDS = 1000
        view = pool.get(place := pool.put(1))
        ours, theirs = socket.socketpair()
        if not (child := os.fork()):
            os.dup2(theirs.fileno(), 0)
            os.closerange(3, 1000)
            os.write(0, b".")
            os.read(0, 1)
            os._exit(0 if (view == 1).all() else 1)
        with ours, theirs:
            ours.recv(1)
            del view
            held = pool.get(other := pool.put(2))
            ours.send(b".")
            assert os.waitpid(child, 0)[1] == 0 and other != place
        assert pool.put(3) == place and (held == 2).all()

    in_a_process_of_its_own(check)


def test_a_fork_cannot_release_what_its_parent_uses():
    def check(pool):
        _arena.IDLE_SECONDS = 1000
        held = pool.get(pool.put(1))
        pool.get(pool.put(2, 3 * SIZE))
        used = pool.used()
        if not (child := os.fork()):
            del held
            pool.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert pool.used() == used
        pool.put(3)
        assert (held == 1).all()

    in_a_process_of_its_own(check)
