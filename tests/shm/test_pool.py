"""The private memory of results: when it is used again, and how much is kept."""

import ctypes
import gc
import os
import threading

import numpy as np
import psutil
import pytest
import torch

import safeproc
from safeproc.process import _system
from safeproc.shm import Demand, _pool, _retention, allocate

from harness import run_ranks, wait_until

SIZE = 1 << 20


@pytest.fixture(autouse=True)
def a_patient_pool(monkeypatch):
    """So that a slow machine does not see a block given back in the middle of a test."""
    monkeypatch.setattr(_retention, "MIN_KEEP_SECONDS", 500)
    monkeypatch.setattr(_pool, "_pool", _pool._Pool())
    yield
    safeproc.empty_pool()


def array(value, size=SIZE):
    (made := np.frombuffer(allocate([size])[0], np.uint8)).fill(value)
    return made


def kept():
    return sum(block.size for block in _pool._pool.blocks.copy())


def test_buffers_have_their_sizes_and_start_on_boundaries():
    buffers = allocate(sizes := [1, 0, SIZE, 65, 3])
    assert [len(buffer) for buffer in buffers] == sizes
    starts = [np.frombuffer(buffer, np.uint8).ctypes.data for buffer in buffers if buffer]
    assert all(start % 64 == 0 for start in starts) and len(set(starts)) == 4


@pytest.mark.parametrize(
    "hold",
    [
        lambda view: view[-1:],
        lambda view: np.ndarray(5, np.uint8, view),
        lambda view: np.frombuffer(view, np.uint8).base,
        lambda view: torch.frombuffer(view, dtype=torch.uint8)[7:9],
        lambda view: torch.frombuffer(view, dtype=torch.uint8).untyped_storage(),
        lambda view: torch.frombuffer(view, dtype=torch.uint8).__dlpack__(),
        lambda view: ctypes.c_char.from_buffer(view),
    ],
)
def test_a_block_is_used_again_only_when_nothing_refers_to_it(hold):
    address = array(1).ctypes.data
    held = hold(allocate([SIZE])[0])
    assert (other := array(2)).ctypes.data != address
    del held
    assert array(3).ctypes.data == address and (other == 2).all()


def test_a_result_that_a_finalizer_revives_is_intact():
    revived = []

    class Holder:
        def __del__(self):
            array(2)
            revived.append(self.result)

    holder = Holder()
    holder.result, holder.cycle = array(1), holder
    del holder
    gc.collect()
    array(3)
    assert (revived[0] == 1).all()


def test_threads_never_get_the_same_block():
    wrong = []

    def work(value):
        for _ in range(300):
            held = array(value)
            os.sched_yield()
            wrong.append((held != value).any())

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert wrong == [False] * 1200


def test_a_size_is_kept_for_three_of_its_longest_pauses(monkeypatch):
    monkeypatch.setattr(_retention, "MIN_KEEP_SECONDS", 1.5)
    demand = Demand()
    assert [demand.record(SIZE, now) - now for now in (0, 0.25, 4.25, 4.5)] == [1.5, 1.5, 12, 12]
    assert demand.record(2 * SIZE, 5) == 6.5
    assert [demand.largest(now) for now in (6, 7, 17)] == [2 * SIZE, SIZE, 0]
    assert [demand.record(SIZE, now) - now for now in (64.5, 400, 1001)] == [180, 600, 1.5]


def test_idle_memory_goes_back_and_held_memory_stays(monkeypatch):
    monkeypatch.setattr(_retention, "MIN_KEEP_SECONDS", 0.01)
    me = psutil.Process()
    burst = [array(n, 16 * SIZE) for n in range(8)]
    peak, held = me.memory_info().rss, burst[3]
    del burst
    wait_until(lambda: not kept() and me.memory_info().rss < peak - 100 * SIZE)
    assert (held == 3).all()
    wait_until(lambda: "safeproc-pool" not in [thread.name for thread in threading.enumerate()])


def test_the_user_can_empty_it():
    held = array(1)
    assert (array(2, 64 * SIZE) == 2).all()
    wait_until(lambda: "safeproc-pages" not in [thread.name for thread in threading.enumerate()])
    before = psutil.Process().memory_info().rss
    safeproc.empty_pool()
    assert not kept() and psutil.Process().memory_info().rss < before - 60 * SIZE
    assert (array(3) == 3).all() and (held == 1).all()


def test_the_cap_is_an_eighth_of_the_limit(monkeypatch):
    monkeypatch.setattr(_retention, "usable_memory", lambda: 80 * SIZE)
    safeproc.empty_pool()
    held = [array(n, 2 * SIZE) for n in range(20)]
    assert 7 * SIZE < kept() <= 10 * SIZE
    assert (array(99, 11 * SIZE) == 99).all() and kept() == 0
    assert all((each == n).all() for n, each in enumerate(held))


def test_results_that_are_held_do_not_lengthen_the_search():
    held = [allocate([SIZE]) for _ in range(300)]
    assert len(_pool._pool.blocks) == _pool.MAX_BLOCKS < len(held)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/outside", {"memory.max": "7000"}, 7000),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "6000"}, 6000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_the_limit_is_the_tightest_cgroups(groups, files, limit, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _system.usable_memory(tmp_path) == (limit or psutil.virtual_memory().total)


def test_the_pools_thread_does_not_rule_out_a_fork():
    def work(rank, store):
        before = safeproc.fork_hazards()
        array(1)
        names = [thread.name for thread in threading.enumerate()]
        return "safeproc-pool" in names, safeproc.fork_hazards() == before

    assert run_ranks(work, 1, init=False) == [(True, True)]
