"""Calls that wait: their cost, the limit on their arguments, and slow decoding."""

import asyncio
import concurrent.futures
import sys

import pytest
import torch

import safeproc
from safeproc import DeadlineError

from harness import wait_until
from probes import DecodesWhenReleased, Probe, wait_for_file

MIB = 1 << 20
LAUNCH = {"max_queued_bytes": 3 * MIB + 10_000}


def mebibytes(count=1):
    return torch.ones(count * MIB, dtype=torch.uint8)


@pytest.fixture
def full(engines, gate):
    """Busy ranks, with no room for another large call."""
    engines.submit("run", wait_for_file, gate)
    futures = [engines.submit("run", len, mebibytes()) for _ in range(3)]
    assert engines.stats().bytes_waiting > 3 * MIB
    yield futures
    gate.touch()
    assert [future.result() for future in futures] == [[MIB, MIB]] * 3
    wait_until(lambda: engines.stats().bytes_waiting == 0)


def test_a_submit_waits_for_room_and_then_owns_its_arguments_again(engines, full, gate):
    def submit_and_overwrite():
        future = engines.submit("run", torch.sum, tensor := mebibytes())
        tensor.zero_()
        return future

    with concurrent.futures.ThreadPoolExecutor() as pool:
        submitting = pool.submit(submit_and_overwrite)
        wait_until(lambda: engines.stats().calls_waiting == 5)
        assert not submitting.done() and engines.stats().bytes_waiting < 3.1 * MIB
        gate.touch()
        assert submitting.result().result() == [MIB, MIB]


@pytest.mark.parametrize("way", ["submit", "call"])
def test_the_wait_for_room_has_the_calls_deadline(engines, full, gate, way):
    with pytest.raises(DeadlineError, match="not sent: its deadline passed while it waited for"):
        getattr(engines.options(timeout=0.05), way)("note", mebibytes())
    gate.touch()
    assert engines.call("take_log") == [[], []]


def test_acall_waits_in_order_without_blocking_the_loop_and_can_be_cancelled(engines, full, gate):
    async def main():
        entries = [mebibytes(), mebibytes(2), "small"]
        tasks = [asyncio.ensure_future(engines.acall("note", entry)) for entry in entries]
        while engines.stats().calls_waiting < 7:
            await asyncio.sleep(0.001)
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        gate.touch()
        await asyncio.gather(*tasks[1:])

    asyncio.run(main())
    assert [len(entry) for entry in engines[0].call("take_log")] == [2 * MIB, len("small")]


def test_a_call_that_is_larger_than_the_limit_goes_alone(engines):
    futures = [engines.submit("run", len, mebibytes(5)) for _ in range(3)]
    assert [future.result() for future in futures] == [[5 * MIB] * 2] * 3


def test_a_rank_that_has_taken_its_arguments_holds_no_room(engines):
    def meet(_):
        torch.distributed.barrier()

    futures = [
        engines[rank].options(timeout=60).submit("run", meet, mebibytes(2)) for rank in (0, 1)
    ]
    assert [future.result() for future in futures] == [None, None]


def test_close_ends_the_wait_for_room(gate):
    engines = safeproc.launch(Probe, max_queued_bytes=1)
    engines.submit("run", wait_for_file, gate)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        submitting = pool.submit(engines.submit, "echo")
        wait_until(lambda: engines.stats().calls_waiting == 2)
        closing = pool.submit(engines.close, 60)
        assert "closed" in str(submitting.exception())
        gate.touch()
        closing.result()


@pytest.mark.parametrize("way", ["call", "submit", "acall"])
def test_a_result_that_is_slow_to_decode_holds_up_no_other_call(engines, gate, way):
    def slow_call():
        result = getattr(engines[0], way)("run", DecodesWhenReleased)
        return (
            asyncio.run(result) if way == "acall" else result if way == "call" else result.result()
        )

    DecodesWhenReleased.begun.clear()
    DecodesWhenReleased.released.clear()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow = pool.submit(slow_call)
        try:
            assert DecodesWhenReleased.begun.wait(60)
            futures = [engines[1].options(timeout=30).submit("echo", n) for n in range(300)]
            assert [future.result(30) for future in futures] == list(range(300))
            assert asyncio.run(engines[1].acall("echo", 1)) == 1
            late = engines[1].options(timeout=0.05).submit("run", wait_for_file, gate)
            assert type(late.exception(30)) is DeadlineError and not slow.done()
        finally:
            DecodesWhenReleased.released.set()
        assert slow.result() == "decoded"


@pytest.mark.parametrize("count", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_calls_cost_does_not_depend_on_how_many_wait(gate, count):
    """The cost is counted in lines of Python, on the caller's thread and on the driver's."""

    def trace(frame, event, argument):
        lines[0] += 1
        return trace

    def lines_for_100_calls():
        lines[0] = 0
        engines._client.driver.ask(lambda: sys.settrace(trace))
        sys.settrace(trace)
        for _ in range(100):
            futures.append(patient.submit("echo", 1))
            engines.stats()
        sys.settrace(None)
        engines._client.driver.ask(lambda: sys.settrace(None))
        return lines[0]

    with safeproc.launch(Probe) as engines:
        lines, patient, futures = [0], engines[0].options(timeout=3600), []
        engines.submit("run", wait_for_file, gate)
        few = lines_for_100_calls()
        futures += (patient.submit("echo", 1) for _ in range(count))
        assert engines.stats().calls_waiting == count + 101
        assert lines_for_100_calls() < 1.5 * few
        gate.touch()
        assert all(future.result() == 1 for future in futures)
