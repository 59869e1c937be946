"""Calls, futures, streams, deadlines and health: the same on both runtimes."""

import asyncio
import concurrent.futures
import contextvars
import functools
import os
import pickle
import signal
import threading
import time
import typing

import numpy as np
import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import DeadlineError, RemoteError

from harness import wait_until
from probes import Probe, raise_error, wait_for_file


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


def test_a_callback_may_call_and_holds_up_no_other_result(engines, gate):
    outcome, released = concurrent.futures.Future(), threading.Event()

    def callback(_):
        outcome.set_result(engines.call("echo", 1))
        released.wait(60)

    engines.submit("run", wait_for_file, gate).add_done_callback(callback)
    gate.touch()
    assert outcome.result(60) == [1, 1]
    assert engines.submit("echo", 2).result(30) == [2, 2]
    released.set()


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


def test_an_interrupted_call_leaves_the_engines_usable(engines, gate):
    interrupt = functools.partial(os.kill, os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        engines[0].call("run", lambda: (interrupt(), wait_for_file(gate)))
    gate.touch()
    assert engines.call("echo", 2) == [2, 2]


def test_one_reply(engines):
    def lock_on_rank_0():
        return "plain" if dist.get_rank() else threading.Lock()

    one = engines.options(reply=np.int64(1))
    assert one.call("run", lock_on_rank_0) == one.submit("run", lock_on_rank_0).result() == "plain"
    assert one.call("note", 1) == 1 and engines.call("take_log") == [[1], [1]]
    assert list(one.stream("count", 2, lambda _: lock_on_rank_0())) == ["plain"] * 2
    assert one.options(timeout=60).call("run", dist.get_rank) == 1
    assert (
        one.options(reply=None).call("echo", 1) == [1, 1] and one[0].call("run", dist.get_rank) == 0
    )
    with pytest.raises(RemoteError, match="rank 0"):
        one.call("on_rank", [lambda: time.sleep(0.05) or raise_error(), int])
    with pytest.raises(DeadlineError):
        engines.options(timeout=0).options(reply=0).call("echo")
    with pytest.raises(ValueError, match="not one of the ranks"):
        engines.options(reply=2)
    with pytest.raises(TypeError, match="rank's number"):
        engines.options(reply=True)


def test_map(engines):
    assert engines.map("echo", iter([(1, 2), None])) == [(1, 2), None]
    assert [len(part) for part in engines.map("echo", torch.ones(1 << 19).split(300_000))] == [
        300_000,
        (1 << 19) - 300_000,
    ]
    with pytest.raises(ValueError, match="3 arguments"):
        engines.map("note", range(3))
    with pytest.raises(TypeError, match="one argument for each rank"):
        engines.map("note", "ab")
    with pytest.raises(TypeError, match="lock"):
        engines.map("note", [1, threading.Lock()])
    assert engines.call("take_log") == [[], []]


def test_stats(engines, gate):
    before = engines.stats()
    futures = [engines.submit("run", wait_for_file, gate), engines.submit("echo", bytes(50_000))]
    during = engines[0].stats()
    assert during.calls_waiting == 2 and 50_000 < during.bytes_waiting < 60_000
    assert not futures[1].cancel() and futures[1].running()
    gate.touch()
    concurrent.futures.wait(futures)
    assert engines.stats() == safeproc.Stats(0, before.calls_done + 2, 0, 0, 0)


def test_a_future_is_answered_when_it_is_done_and_the_rank_goes_on(engines, gate):
    def promise(engine):
        engine.log.append(concurrent.futures.Future())
        return engine.log[-1]

    def settle_while_busy(engine):
        third, second, first = engine.log.pop(), engine.log.pop(), engine.log.pop()
        third.cancel()
        second.set_exception(KeyError("late"))
        threading.Timer(0.01, first.set_result, [torch.ones(1 << 18)]).start()
        wait_for_file(gate)

    futures = [engines.submit("run_on_self", promise) for _ in range(3)]
    assert engines.call("echo", 1) == [1, 1] and not any(future.done() for future in futures)
    engines.submit("run_on_self", settle_while_busy)
    assert [tensor.sum() for tensor in futures[0].result()] == [1 << 18] * 2
    assert type(futures[1].exception().__cause__) is KeyError
    assert "CancelledError" in str(futures[2].exception())


def test_a_call_that_cannot_be_sent_leaves_the_ranks_idle(engines):
    with pytest.raises(TypeError, match="plain text"):
        engines.call(chr(0xDC80))
    assert [health.state for health in engines.health(stall_after=0)] == ["idle", "idle"]


def test_the_handles_are_typed():
    hints = {
        (kind.__name__, name): typing.get_type_hints(getattr(kind, name))["return"]
        for kind in (safeproc.EngineHandle, safeproc.EngineGroup)
        for name in ("options", "health", "stacks", "stats")
    }
    assert typing.Any not in hints.values()
    assert hints["EngineGroup", "health"] == list[safeproc.Health]


def test_a_stored_health_record_still_opens():
    stored = pickle.dumps(safeproc.Health(1, 2, "idle"), 0).replace(b"_records", b"_ledger")
    assert b"_ledger" in stored and pickle.loads(stored) == safeproc.Health(1, 2, "idle")
