"""Batched methods, on both runtimes."""

import asyncio
import concurrent.futures
import contextlib
import functools
import gc
import itertools
import os
import signal
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import DeadlineError, RemoteError, WorkerDiedError

from harness import wait_until
from probes import Batcher, Probe, raise_error, wait_for_file

LAUNCH = {"engine": Batcher}
ENDLESS = 10**9


def slowly(request, number, rank):
    time.sleep(0.002)


def get_log(engine):
    return engine.log


def wait_until_idle(engines):
    wait_until(lambda: [rank.state for rank in engines.health()] == ["idle"] * len(engines), 30)


def test_every_way_to_ask(engines):
    one = engines.options(reply=1)

    async def main():
        return [item async for item in one.astream("generate", 3)], await one.acall("generate", 4)

    assert asyncio.run(main()) == ([0, 1, 2], 4)
    assert list(engines.stream("generate", 2)) == [[0, 0], [1, 1]]
    assert list(engines[1].stream("generate", 2)) == list(one.stream("generate", 2)) == [0, 1]
    assert list(one.stream("generate", 0)) == []
    assert engines.call("generate", 1000) == [1000, 1000]
    assert engines[0].submit("generate", 2).result() == 2
    assert engines.map("generate", [3, 3]) == [3, 3]


def test_requests_share_steps_and_every_rank_has_the_same_ones(engines):
    async def stream(count):
        await asyncio.sleep(count / 5000)
        return [item async for item in engines.options(reply=0).astream("reduce", count)]

    async def main():
        return await asyncio.gather(*map(stream, range(100, 164)))

    before = engines.stats().steps
    assert asyncio.run(main()) == [list(range(count)) for count in range(100, 164)]
    first, second = engines.call("take_log")
    assert first == second and all(ids == sorted(ids) for ids in first)
    assert max(map(len, first)) > 8 and engines.stats().steps - before == len(first)


def test_plain_calls_run_between_the_same_two_steps_on_every_rank(engines):
    future = engines.submit("reduce", action=lambda *_: None)
    steps = [engines.call("step_number") for _ in range(200)]
    assert future.cancel() and future.cancelled()
    assert all(first == second for first, second in steps) and steps[0] < steps[-1]


def test_calls_to_single_ranks_may_meet_in_a_collective_while_steps_run(engines):
    future = engines.submit("reduce", action=slowly)
    for pause in (0, 0.001, 0.05):
        first = engines[0].submit("run", dist.barrier)
        time.sleep(pause)
        second = engines[1].options(timeout=30).submit("run", dist.barrier)
        assert [second.result(), first.result()] == [None, None]
    before = engines[0].call("step_number")
    wait_until(lambda: engines.call("step_number")[0] > before + 2)
    assert future.cancel()


def test_the_ranks_do_not_wait_for_the_owner_between_steps(engines, tmp_path):
    def touch_in_step_200(request, number, rank):
        if number == 200:
            (tmp_path / str(rank)).touch()
            request.finish()

    driver, release = engines._client.driver, threading.Event()
    future = engines.submit("reduce", action=touch_in_step_200)
    driver.post(release.wait, 60)
    try:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2, 50)
    finally:
        release.set()
    assert future.result() == [None, None]


@pytest.mark.parametrize("way", ["break", "task", "deadline", "future"])
def test_a_cancelled_request_gets_one_last_step(engines, way):
    async def cancel_the_task():
        task = asyncio.ensure_future(engines.acall("generate", action=slowly))
        while not (await engines.acall("run_on_self", get_log))[0]:
            pass
        task.cancel()
        await asyncio.wait([task])

    if way == "break":
        for _ in engines.stream("generate", ENDLESS):
            break
    elif way == "task":
        asyncio.run(cancel_the_task())
    elif way == "deadline":
        with pytest.raises(DeadlineError):
            engines.options(timeout=1).call("generate", action=slowly)
    else:
        future = engines.submit("generate", action=slowly)
        wait_until(lambda: engines.call("run_on_self", get_log)[0])
        assert future.cancel() and concurrent.futures.wait([future], 30).done
    wait_until_idle(engines)
    first, second = engines.call("take_log")
    assert first == second and first[-1] == ("cancelled", *first[-2])
    assert sum(type(entry) is tuple for entry in first) == 1


def test_a_request_whose_reader_is_far_behind_sits_out(engines):
    with contextlib.closing(engines.options(reply=0).stream("reduce", 2000)) as slow:
        assert next(slow) == 0
        wait_until_idle(engines)
        assert 100 < len(engines.call("take_log")[1]) < 400
        assert engines.call("reduce", 5) == [5, 5]
        assert len(engines.call("take_log")[1]) == 6
        assert list(slow) == list(range(1, 2000))


def test_fail_ends_one_request_after_its_items(engines):
    def fail_on_rank_1(request, number, rank):
        request.send(number)
        if number == 2 and rank == 1:
            request.fail(KeyError("no room"))

    other, items = engines.submit("reduce", 50), []
    with pytest.raises(RemoteError, match="rank 1 failed in reduce: KeyError") as caught:
        items.extend(engines.options(reply=0).stream("reduce", action=fail_on_rank_1))
    assert items == [0, 1, 2] and type(caught.value.__cause__) is KeyError
    assert other.result() == [50, 50]


@pytest.mark.parametrize("ranks", [(0, 1), (1,)])
def test_a_step_that_raises_fails_its_requests_and_the_engine_goes_on(engines, ranks):
    bystander = engines.submit("generate", action=slowly)
    culprit = engines.submit("generate", action=lambda _, n, rank: rank in ranks and raise_error())
    for future in (bystander, culprit):
        assert "in raise_error" in str(future.exception()) and future.exception().rank in ranks
    assert engines.call("reduce", 3) == [3, 3]


def test_ranks_that_disagree_are_named(engines):
    with pytest.raises(RemoteError, match=r"ranks \[1\] finished the request, but ranks \[0\]"):
        engines.options(reply=1).call("reduce", action=lambda each, _, rank: rank and each.finish())
    with pytest.raises(RemoteError, match=r"different numbers of items, \[0, 1\]"):
        list(engines.stream("reduce", action=lambda each, _, rank: rank and each.send(1)))
    assert engines.call("reduce", 3) == [3, 3]


def test_only_the_replying_rank_needs_to_send(engines):
    def last_stage(request, number, rank):
        request.finish() if number == 600 else rank and request.send(number)

    assert list(engines.options(reply=1).stream("reduce", action=last_stage)) == list(range(600))


def test_arguments_that_one_rank_cannot_decode_fail_their_request_alone(engines):
    class BadOnRank1:
        def __reduce__(self):
            return eval, ("1 // (1 - __import__('torch').distributed.get_rank())",)

    other = engines.submit("reduce", 300)
    with pytest.raises(RemoteError, match="rank 1 failed in reduce: ZeroDivisionError"):
        engines.call("reduce", BadOnRank1())
    assert other.result() == [300, 300]


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_an_item_is_sent_as_it_was(engines, size):
    def reuse_a_buffer(request, number, rank):
        for value in range(3):
            request.send(request.args[0].fill_(value))
        request.finish()

    items = engines[0].stream("generate", torch.empty(size), action=reuse_a_buffer)
    assert [item.unique().tolist() for item in items] == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("misuse", "text"),
    [
        (lambda request, *_: request.send(threading.Lock()), "could not be encoded"),
        (lambda request, *_: (request.finish(), request.send(1)), "after request.finish"),
        (lambda request, *_: request.fail("in words"), "in words"),
    ],
)
def test_a_misuse_fails_its_own_request(engines, misuse, text):
    other = engines.submit("reduce", 300)
    with pytest.raises(RemoteError, match=text):
        list(engines.options(reply=0).stream("reduce", action=misuse))
    assert other.result() == [300, 300]


def test_a_stuck_step_is_stalled_and_shows_its_stack(engines, gate):
    stuck = engines.options(timeout=1).stream("generate", action=lambda *_: wait_for_file(gate))
    with pytest.raises(DeadlineError, match="in wait_for_file"):
        next(stuck)
    assert [rank.state for rank in engines.health()] == ["stalled"] * 2
    gate.touch()
    wait_until_idle(engines)


def test_with_no_open_request_no_step_runs_and_the_ranks_sleep(engines):
    engines.call("generate", 10)
    steps, rank = engines.call("step_number"), psutil.Process(engines.pids[0])
    wait_until(lambda: all(time.sleep(0.01) or rank.status() == "sleeping" for _ in range(10)))
    assert engines.call("step_number") == steps


@pytest.mark.parametrize("options", [{}, {"max_concurrency": 4}, {"process_group": False}], ids=str)
@pytest.mark.parametrize("world_size", [1, 3])
def test_other_launches(world_size, options):
    with safeproc.launch(Batcher, world_size=world_size, **options) as engines:
        futures = [engines.options(reply=-1).submit("generate", count) for count in range(20)]
        assert list(engines.options(reply=0).stream("generate", 700)) == list(range(700))
        assert [future.result() for future in futures] == list(range(20))


def test_a_death_fails_the_requests_and_a_restart_serves_new_ones():
    with safeproc.launch(Batcher, world_size=2, max_restarts=1) as engines:
        stream = engines.options(reply=0).stream("reduce", ENDLESS)
        next(stream)
        os.kill(engines.pids[1], signal.SIGKILL)
        with pytest.raises(WorkerDiedError, match="rank 1"):
            list(stream)
        assert engines.call("reduce", 3) == [3, 3]


def test_close_finishes_the_calls_and_cancels_the_streams(tmp_path):
    class Tidy(Batcher):
        def close(self):
            (tmp_path / str(self.rank)).write_text(str(sum(type(e) is tuple for e in self.log)))

    engines = safeproc.launch(Tidy, world_size=2)
    stream = engines.stream("reduce", ENDLESS)
    next(stream)
    future = engines.submit("reduce", 500)
    engines.close(timeout=60)
    assert future.result() == [500, 500]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1", "1"]
    with pytest.raises(safeproc.SafeprocError, match="closed"):
        list(stream)


def test_ranks_with_different_batched_methods_are_refused():
    with pytest.raises(RemoteError, match=r"same batched methods, not \[\] and \[generate, reduce"):
        safeproc.launch(lambda: (Batcher if dist.get_rank() else Probe)(), world_size=2)


def test_the_decorator_stacks_with_others_and_refuses_what_is_no_step():
    class Engine:
        @torch.no_grad()
        @safeproc.batched
        def outer(self, requests):
            requests[0].finish(torch.is_grad_enabled())

        @safeproc.batched
        @torch.no_grad()
        def inner(self, requests):
            self.kept = requests[0]
            requests[0].finish(torch.is_grad_enabled())

        def late(self):
            self.kept.send(1)

    with safeproc.launch(Engine) as engines:
        assert engines.call("outer") == engines.call("inner") == [False]
        with pytest.raises(RemoteError, match="works only in a step"):
            engines.call("late")
    for wrong in (Probe.later, Probe.count, Probe.count_later, functools.partial(itertools.count)):
        with pytest.raises(TypeError, match="method"):
            safeproc.batched(wrong)


def test_arguments_that_the_ranks_have_taken_make_room():
    class Engine:
        @safeproc.batched
        def hold(self, requests):
            time.sleep(0.001)

        def later(self, _):
            self.future = concurrent.futures.Future()
            return self.future

        def resolve(self, _):
            self.future.set_result(1)

    with safeproc.launch(Engine, world_size=2, max_queued_bytes=2000) as engines:
        one = engines.options(reply=0, timeout=30)
        held, later = [one.submit("hold", n) for n in range(3)], one.submit("later", 0)
        one.call("resolve", 0)
        assert later.result() == 1 and engines.stats().bytes_waiting == 0
        assert all(future.cancel() for future in held)


def test_state_is_dropped_on_every_rank_however_a_request_ends():
    class Engine:
        def __init__(self):
            self.blocks = weakref.WeakSet()

        def in_use(self):
            return len(self.blocks)

        @safeproc.batched
        def step(self, requests):
            for request in requests:
                request.state = request.state or threading.Event()
                self.blocks.add(request.state)
                if dist.get_rank() == 0:
                    request.args[0](request)

    ends = [lambda r: r.fail(KeyError), lambda r: 1 / 0, lambda r: r.send(threading.Lock())]
    ends += [lambda r: r.finish(), lambda r: (r.send(1), r.finish())]
    with safeproc.launch(Engine, world_size=2, initializer=gc.disable) as engines:
        for end in ends:
            with pytest.raises(RemoteError):
                list(engines.stream("step", end))
            wait_until(lambda: engines.call("in_use") == [0, 0])


def test_a_mark_that_cannot_be_seen_is_named():
    class Engine:
        @staticmethod
        @safeproc.batched
        def step(requests):
            list(requests)

    with safeproc.launch(Engine) as engines, pytest.raises(RemoteError, match="as a plain call"):
        engines.call("step", 1)
