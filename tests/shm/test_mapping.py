import contextlib
import mmap
import os
import random
import signal

import pytest

from safeproc.process._system import memory_file
from safeproc.shm._mapping import map_range

from harness import run_ranks


def test_an_interrupt_at_any_moment_leaves_no_mapping():
    def work(rank, store):
        fd, size, chance = memory_file("test"), 1 << 20, random.Random(0)
        os.ftruncate(fd, size)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 3e-4))
                while True:
                    map_range(fd, 0, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        with pytest.raises(OSError):
            map_range(-1, 0, size, mmap.MAP_SHARED)
        with open("/proc/self/maps") as maps:
            return maps.read().count("safeproc-test")

    assert run_ranks(work, 1, init=False) == [0]
