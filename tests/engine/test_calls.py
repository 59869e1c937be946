"""Calls, futures, streams, deadlines and health: the same on both runtimes."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import DeadlineError, RemoteError
from safeproc.engine._interrupts import send_to_all

from harness import wait_until
from probes import Probe, raise_error, wait_for_file


@pytest.fixture(scope="module")
def ray_engines(ray_cluster):
    with safeproc.launch(Probe, world_size=2, runtime="ray") as engines:
        yield engines


@pytest.fixture(
    scope="module", autouse=True, params=["local", pytest.param("ray", marks=pytest.mark.ray)]
)
def lasting_engines(request):
    """Actors take seconds to start, so their tests share one pair."""
    return request.getfixturevalue("ray_engines") if request.param == "ray" else None


@pytest.fixture
def engines(lasting_engines):
    if lasting_engines:
        lasting_engines.call("take_log")
        yield lasting_engines
    else:
        with safeproc.launch(Probe, world_size=2) as engines:
            yield engines


@pytest.fixture
def gate(tmp_path, engines):
    """Ranks wait for this file."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def test_all_ranks_or_one(engines):
    assert engines.call("run", dist.get_rank) == [0, 1]
    assert engines[1].call("run", dist.get_rank) == engines[-1].call("run", dist.get_rank) == 1
    assert engines.call("run", os.getpid) == engines.pids
    assert len(engines) == len(list(engines)) == 2
    assert engines[0].call("run", dict, method=1, self_=2, timeout=3) == {
        "method": 1,
        "self_": 2,
        "timeout": 3,
    }


def test_the_ranks_share_a_group_and_memory(engines):
    def work():
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        return int(total), safeproc.broadcast.auto_transport(), os.environ["RANK"]

    assert engines.call("run", work) == [(3, "shm", "0"), (3, "shm", "1")]


def test_wrong_arguments(engines):
    with pytest.raises(IndexError, match="no rank 2"):
        engines[2]
    with pytest.raises(TypeError, match="name as a string"):
        engines.call(Probe.echo)
    with pytest.raises(TypeError, match="lock"):
        engines.call("note", threading.Lock())
    with pytest.raises(TypeError, match="number of seconds"):
        engines.options(timeout="2")
    with pytest.raises(RemoteError, match="no attribute 'ecko'"):
        engines.call("ecko")
    with pytest.raises(TypeError, match="process that launched"):
        pickle.dumps(engines)
    assert engines.call("take_log") == [[], []]


@pytest.mark.parametrize("size", [256, 1 << 22])
def test_tensors_arrive_exact_and_private(engines, size):
    def overwrite(tensor, array):
        before = tensor.clone()
        tensor.view(torch.uint8).fill_(dist.get_rank())
        array += 1
        dist.barrier()
        return before, tensor, array

    bits = torch.arange(size).to(torch.uint8)
    array = np.frombuffer(bytes(size), np.uint8)
    results = engines.call("run", overwrite, bits.clone().view(torch.float8_e4m3fn), array)
    engines.call("run", torch.ones, size // 4)  # it must not land on the results
    for rank, (before, tensor, incremented) in enumerate(results):
        assert before.dtype == torch.float8_e4m3fn and torch.equal(before.view(torch.uint8), bits)
        assert (tensor.view(torch.uint8) == rank).all() and (incremented == 1).all()
        incremented += 1


def test_arguments_may_change_once_submit_returns(engines, gate):
    engines.submit("run", wait_for_file, gate)
    tensor = torch.zeros(1 << 20)
    futures = []
    for value in range(3):
        futures.append(engines.submit("run", torch.mean, tensor.fill_(value)))
    gate.touch()
    assert [future.result() for future in futures] == [[0, 0], [1, 1], [2, 2]]


def test_a_result_that_cannot_be_encoded_fails_alone(engines):
    assert repr(engines[0].call("run", np.int64, 3)) == repr(np.int64(3))
    with pytest.raises(RemoteError, match="could not be encoded"):
        engines[0].call("run", threading.Lock)
    assert engines[0].call("echo", "text") == "text"


def test_a_result_that_cannot_be_decoded_fails_alone(engines):
    class Undecodable:
        def __reduce__(self):
            return raise_error, ()

    with pytest.raises(RemoteError, match="could not be decoded here"):
        engines.call("run", Undecodable)
    assert engines.call("echo", 1) == [1, 1]


def test_a_late_reply_is_not_the_next_calls_answer(engines, gate):
    with pytest.raises(DeadlineError) as caught:
        engines.options(timeout=0.05).call("run", wait_for_file, gate)
    assert caught.value.ranks == [0, 1]
    gate.touch()
    assert engines.call("echo", 2) == [2, 2]


def test_a_failure_on_one_rank_leaves_no_reply_behind(engines):
    with pytest.raises(RemoteError, match="rank 0"):
        engines.call("on_rank", [raise_error, int])
    assert engines.call("echo", 2) == [2, 2]


@pytest.mark.parametrize("timeout", [0, -1])
def test_an_expired_deadline_fails_before_sending(engines, timeout):
    with pytest.raises(DeadlineError, match="not sent"):
        engines.options(timeout=timeout).call("note", 1)
    assert engines.call("take_log") == [[], []]


def test_every_way_to_call_heeds_the_deadline(engines, gate):
    hasty = engines[1].options(timeout=0.05)
    assert isinstance(hasty.submit("run", wait_for_file, gate).exception(), DeadlineError)
    with pytest.raises(DeadlineError):
        asyncio.run(hasty.acall("echo"))
    with pytest.raises(DeadlineError):
        next(hasty.stream("count"))
    assert engines[0].options(timeout=60).call("echo", 1) == 1


def test_many_threads_and_one_order(engines):
    def caller(thread):
        for step in range(30):
            entry = thread, step
            if step % 2:
                assert engines.call("note", entry) == [entry, entry]
            else:
                assert engines.submit("note", entry).result() == [entry, entry]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(caller, range(6)))
    first, second = engines.call("take_log")
    assert first == second and len(set(first)) == 180


def test_async_calls_and_methods(engines, gate):
    async def main():
        waiting = asyncio.ensure_future(engines[0].acall("run", wait_for_file, gate))
        assert await engines[1].acall("later", 1) == 1  # so the loop is not blocked
        waiting.cancel()
        gate.touch()
        return await asyncio.gather(*(engines.acall("later", n) for n in range(3)))

    assert asyncio.run(main()) == [[0, 0], [1, 1], [2, 2]]


def test_a_callback_may_submit_but_not_wait(engines, gate):
    outcome = concurrent.futures.Future()

    def callback(_):
        with pytest.raises(safeproc.SafeprocError, match="use submit"):
            engines.call("echo")
        outcome.set_result(engines.submit("echo", 1))

    engines.submit("run", wait_for_file, gate).add_done_callback(callback)
    gate.touch()
    assert outcome.result(60).result() == [1, 1]


def test_streams(engines):
    assert list(engines[1].stream("count", 3)) == [0, 1, 2]
    assert list(engines.stream("count", 2)) == [[0, 0], [1, 1]]
    assert list(engines.stream("count", 0)) == []
    with pytest.raises(RemoteError, match="not iterable"):
        next(engines.stream("echo", 1))
    with pytest.raises(RemoteError, match=r"ended on ranks \[0\]"):
        list(engines.stream("count_to_rank"))


def test_a_stream_gives_its_items_before_its_error(engines):
    stream = engines[0].stream("count", make=lambda number: 6 // (2 - number))
    assert [next(stream), next(stream)] == [3, 6]
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        next(stream)


def test_streams_with_collectives_interleave_alike_on_all_ranks(engines):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: list(engines.stream("in_step", 10)), range(3)))
    assert results == [[[n, n] for n in range(10)]] * 3


@pytest.mark.parametrize("method", ["count", "count_later"])
def test_leaving_a_stream_closes_the_generator(engines, method):
    for item in engines.stream(method):
        if item == [3, 3]:
            break
    assert [log[-1] for log in engines.call("take_log")] == ["closed", "closed"]


def test_cancelling_a_task_closes_the_generator(engines):
    async def main():
        begun = asyncio.Event()

        async def consume():
            async for _ in engines[0].astream("count"):
                begun.set()

        task = asyncio.ensure_future(consume())
        await begun.wait()
        task.cancel()
        await asyncio.wait([task])
        assert [item async for item in engines[1].astream("count", 2)] == [0, 1]
        return await engines[0].acall("take_log")

    assert asyncio.run(main())[-1] == "closed"


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast"])
def test_a_streams_torch_modes_stay_its_own(engines, mode):
    def look():
        return (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    def items():
        with torch.autocast("cpu") if mode == "autocast" else getattr(torch, mode)():
            yield look()
            yield from iter(look, None)

    inside, outside = next(here := items()), here.close() or look()
    first, second = (engines[0].stream("run", items) for _ in range(2))
    assert [next(first), next(second), engines[0].call("run", look)] == [inside, inside, outside]
    first.close()
    assert [next(second) for _ in range(4)] == [inside] * 4
    second.close()
    assert engines[0].call("run", look) == outside != inside


def test_an_async_generator_keeps_its_task_and_context(engines):
    async def items():
        request, task = contextvars.ContextVar("request"), asyncio.current_task()
        token = request.set("mine")
        for _ in range(3):
            yield request.get(), asyncio.current_task() is task
        request.reset(token)
        raise_error()

    stream = engines[0].stream("run", items)
    assert [next(stream) for _ in range(3)] == [("mine", True)] * 3
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        next(stream)


def test_the_wrong_way_to_call_names_the_right_one(engines):
    with pytest.raises(RemoteError, match="use stream"):
        engines.call("count")
    with pytest.raises(RemoteError, match="use call"):
        next(engines.stream("later", 1))
    with pytest.raises(RemoteError, match="failed in run: SyntaxError"):
        engines.call("run", eval, "1 +")


def test_a_slow_consumer_holds_the_producer_back(engines):
    stream = engines[0].stream("count")
    assert next(stream) == 0
    time.sleep(0.1)
    assert len(engines[0].call("take_log")) <= 3
    stream.close()


def test_health_and_stacks(engines, gate):
    def states(**options):
        return [health.state for health in engines.health(**options)]

    assert states(stall_after=0) == ["idle", "idle"]
    future = engines[1].submit("run", wait_for_file, gate)
    wait_until(lambda: "in wait_for_file" in engines[1].stacks())
    assert "wait_for_file" not in engines.stacks()[0]
    assert (states(), states(stall_after=0)) == (["idle", "busy"], ["idle", "stalled"])
    with pytest.raises(DeadlineError, match="in wait_for_file"):
        engines[1].options(timeout=0.01).call("echo")
    assert states() == ["idle", "stalled"]
    gate.touch()
    future.result()
    wait_until(lambda: states() == ["idle", "idle"])


def test_a_stopped_rank_is_stalled(engines):
    pid = engines.pids[0]
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: engines[0].health().state == "stalled")
        assert "SIGSTOP" in engines[0].stacks()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert engines[0].call("echo", 1) == 1


def test_a_caller_that_is_overtaken_for_the_direct_lane_does_not_wait_for_it(engines, monkeypatch):
    class Overtaken:
        """Another thread takes the lane just before this one does."""

        def __init__(self):
            self.lane, self.rival = supervisor._direct_lane, None
            self.locked, self.release = self.lane.locked, self.lane.release

        def acquire(self, *args, **kwargs):
            if threading.current_thread() is threading.main_thread():
                self.rival = pool.submit(engines[1].call, "run", dist.barrier)
                wait_until(lambda: engines[1].health().state == "busy")
            return self.lane.acquire(*args, **kwargs)

    supervisor = engines._ownership.supervisor
    monkeypatch.setattr(supervisor, "_collect_unclaimed", int)  # which would take the lane too
    monkeypatch.setattr(supervisor, "_direct_lane", lane := Overtaken())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [engines[0].call("run", dist.barrier), lane.rival.result()] == [None, None]


def test_ctrl_c_between_two_ranks_sends_the_call_once_to_each(engines, monkeypatch):
    def interrupted_before_rank_1(send, ranks):
        def send_or_strike(rank):
            if rank == 1 and strikes:
                raise strikes.pop()
            send(rank)

        send_to_all(send_or_strike, ranks)

    strikes = [KeyboardInterrupt]
    crews_module = inspect.getmodule(engines._ownership.supervisor.crew)
    monkeypatch.setattr(crews_module, "send_to_all", interrupted_before_rank_1)
    with pytest.raises(KeyboardInterrupt):
        engines.call("note", "once")
    assert engines.call("take_log") == [["once"], ["once"]]


def test_an_interrupted_call_leaves_the_engines_usable(engines, gate):
    interrupt = functools.partial(os.kill, os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        engines[0].call("run", lambda: (interrupt(), wait_for_file(gate)))
    gate.touch()
    assert engines.call("echo", 2) == [2, 2]
