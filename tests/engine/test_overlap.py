"""`max_concurrency` above 1, on both runtimes."""

import asyncio
import contextlib

import pytest
import torch

import safeproc
from safeproc import RemoteError

from harness import wait_until
from probes import Overlapper, Probe, raise_error

LAUNCH = {"engine": Overlapper, "max_concurrency": 3}


def test_async_methods_overlap_up_to_the_limit(engines):
    futures = [engines.submit("wait", name) for name in "abcde"]
    assert engines.call("get", "running") == [3, 3]
    engines.call("release", "b")
    assert futures[1].result() == ["b", "b"] and not futures[0].done()
    for name in "edca":
        engines.call("release", name)
    assert [future.result()[0] for future in futures] == list("abcde")
    assert engines.call("get", "most_running") == [3, 3]


def test_by_default_they_do_not():
    async def nap(log, name):
        log.append(name)
        await asyncio.sleep(0.05)
        log.append(name)

    with safeproc.launch(Probe) as engines:
        for name in "ab":
            engines.submit("run_on_self", lambda engine, name=name: nap(engine.log, name))
        assert engines[0].call("take_log") == list("aabb")


def test_calls_begin_in_order(engines):
    async def note(engine, number):
        engine.note(number)

    for number in range(0, 100, 2):
        engines.submit("run_on_self", note, number)
        engines.submit("note", number + 1)
    assert engines.call("take_log") == [list(range(100))] * 2


def test_the_loop_runs_while_the_rank_is_idle(engines, gate):
    engines[0].call("run", lambda: asyncio.get_running_loop().call_later(0.1, gate.touch) and None)
    wait_until(gate.exists)
    assert engines[0].call("get", "ticks") > 1


def test_a_stream_that_waits_holds_up_nothing_and_can_be_left(engines):
    with contextlib.closing(engines[0].stream("items", "never")) as stuck:
        assert next(stuck) == "first"
        other = engines.stream("items", "soon")
        assert next(other) == ["first"] * 2
        engines.call("release", "soon")
        assert list(other) == [["soon"] * 2]
    wait_until(lambda: engines[0].call("get", "log") == ["closed"] * 2)


def test_an_error_fails_its_own_call(engines):
    async def fail():
        raise_error()

    waiting = engines.submit("wait", "after the error")
    with pytest.raises(RemoteError, match="in raise_error"):
        engines.call("run", fail)
    engines.call("release", "after the error")
    assert waiting.result() == ["after the error"] * 2


def test_a_method_that_waits_keeps_its_torch_modes_to_itself(engines):
    async def wait_without_gradients(engine):
        with torch.no_grad():
            await engine.wait("modes")
            return torch.is_grad_enabled()

    future = engines[0].submit("run_on_self", wait_without_gradients)
    assert engines[0].call("run", torch.is_grad_enabled) is True
    engines[0].call("release", "modes")
    assert future.result() is False


def test_close_waits_for_tasks_but_not_for_abandoned_ones(caplog):
    engines = safeproc.launch(Overlapper, max_concurrency=3)
    with pytest.raises(safeproc.DeadlineError):
        engines.options(timeout=0.05).call("wait", "never")
    future = engines.submit("run", asyncio.sleep, 0.2, "slept")
    engines.close(timeout=None)
    assert future.result() == ["slept"] and not caplog.text
