"""`on_failure` and `on_restart`."""

import os
import queue
import signal
import threading

import pytest

import safeproc
from safeproc import WorkerDiedError

from harness import is_gone, wait_until
from probes import Probe, raise_error, strike


def test_an_idle_death_is_reported_logged_and_explained(runtime, caplog):
    failures = queue.SimpleQueue()
    with safeproc.launch(Probe, world_size=2, on_failure=failures.put, runtime=runtime) as engines:
        os.kill(engines.pids[1], signal.SIGKILL)
        error = failures.get(timeout=60)
        assert (type(error), error.rank) == (WorkerDiedError, 1)
        assert runtime == "ray" or "SIGKILL" in str(error)
        assert [(each.state, each.reason) for each in engines.health()] == [
            ("dead", "ended with rank 1"),
            ("dead", str(error)),
        ]
        assert ("safeproc", 40, str(error)) in caplog.record_tuples
    assert failures.empty()


def test_each_death_is_reported_once_and_nothing_else_is():
    failures = []
    with safeproc.launch(
        Probe, world_size=2, max_restarts=3, on_failure=failures.append
    ) as engines:
        for fault in ("SIGKILL", "os._exit"):
            with pytest.raises(WorkerDiedError):
                engines.call("run", strike, fault)
        with pytest.raises(safeproc.RemoteError):
            engines.call("run", raise_error)
        engines.restart()
        assert engines.call("echo", 1) == [1, 1] and engines.stats().restarts == 3
    assert [error.exitcode for error in failures] == [-signal.SIGKILL, 4]


def test_on_failure_may_close_and_may_raise(caplog):
    def on_failure(error):
        engines.close()
        gone.put(all(map(is_gone, engines.pids)))
        raise_error()

    gone = queue.SimpleQueue()
    with safeproc.launch(Probe, world_size=2, on_failure=on_failure) as engines:
        os.kill(engines.pids[0], signal.SIGKILL)
        assert gone.get(timeout=60)
    assert "on purpose" in caplog.text


def test_on_restarts_calls_come_before_those_that_waited(runtime):
    def on_restart(handle):
        entered.set()
        assert go.wait(60)
        handle.call("note", "weights")
        helper = threading.Thread(target=handle[1].options(timeout=60).call, args=("note", "more"))
        helper.start()
        helper.join()
        engines.submit("note", "by the launch's handle")
        handles.append(handle)

    entered, go, handles = threading.Event(), threading.Event(), []
    options = {"max_restarts": 1, "on_restart": on_restart, "runtime": runtime}
    with safeproc.launch(Probe, world_size=2, **options) as engines:
        assert not entered.is_set()
        with pytest.raises(WorkerDiedError):
            engines[0].call("run", strike, "SIGKILL")
        early = engines.submit("note", "early")
        assert entered.wait(60)
        late = engines[1].submit("take_log")
        assert [each.state for each in engines.health()] == ["restarting"] * 2 and not early.done()
        go.set()
        assert late.result() == ["weights", "more", "by the launch's handle", "early"]
        assert handles.pop().call("echo", 1) == [1, 1]


def test_on_restart_is_not_held_up_by_a_full_queue():
    def on_restart(handle):
        wait_until(lambda: handle.stats().calls_waiting)
        handle.call("note", "weights")

    with safeproc.launch(Probe, max_restarts=1, on_restart=on_restart, max_queued_bytes=1) as group:
        group.restart()
        assert group.call("take_log") == [["weights"]]


@pytest.mark.parametrize("fault", ["exception", "death"])
def test_ranks_never_serve_if_on_restart_has_failed(fault):
    def on_restart(handle):
        attempts.append(handle.pids)
        if len(attempts) == 1:
            raise_error() if fault == "exception" else handle.call("run", strike, "SIGKILL")
        handle.call("note", "weights")

    attempts, failures = [], []
    options = {"max_restarts": 2, "on_restart": on_restart, "on_failure": failures.append}
    with safeproc.launch(Probe, **options) as engines:
        engines.restart()
        assert engines.call("take_log") == [["weights"]] and attempts[0] != attempts[1]
    assert len(failures) == 1 and ("on purpose" in str(failures[0])) == (fault == "exception")


def test_an_on_restart_that_keeps_failing_ends_the_engines():
    with safeproc.launch(Probe, max_restarts=2, on_restart=lambda _: raise_error()) as engines:
        engines.restart()
        with pytest.raises(WorkerDiedError, match=r"giving up after 2 restarts: on_restart failed"):
            engines.call("echo")
