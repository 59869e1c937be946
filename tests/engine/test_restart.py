import logging
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import DeadlineError, RemoteError, WorkerDiedError

from harness import is_gone, wait_until
from probes import Probe, raise_error, strike, wait_for_file


def test_a_death_fails_the_calls_in_flight_and_rebuilds_the_group(runtime, tmp_path, caplog):
    def count_and_wait():
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        time.sleep(600)

    def draw_and_share():
        return safeproc.broadcast.all_gather_object(torch.rand(()).item())

    with safeproc.launch(Probe, world_size=2, seed=3, max_restarts=1, runtime=runtime) as engines:
        old_pids, first = engines.pids, engines.call("run", draw_and_share)
        stream = engines[0].stream("count")
        next(stream)
        in_flight = [engines[0].submit("run", count_and_wait), engines[0].submit("note", "queued")]
        wait_until((tmp_path / "runs").exists)
        os.kill(old_pids[1], signal.SIGKILL)
        assert [future.exception().rank for future in in_flight] == [1, 1]

        assert engines.call("run", draw_and_share) == first
        assert all(map(is_gone, old_pids)) and not any(map(is_gone, engines.pids))
        assert engines.call("take_log") == [[], []] and (tmp_path / "runs").read_text() == "x"
        with pytest.raises(WorkerDiedError):
            list(stream)
        assert "restarting Probe: rank 1" in caplog.text

        with pytest.raises(WorkerDiedError, match="giving up after 1 restarts"):
            engines[0].call("run", strike, "SIGKILL")
        assert [health.state for health in engines.health()] == ["dead", "dead"]


@pytest.fixture
def gated(tmp_path):
    """Engines whose restart has begun, and waits for a file."""
    gate = tmp_path / "gate"
    gate.touch()
    with safeproc.launch(Probe, (wait_for_file, gate), world_size=2, max_restarts=2) as engines:
        gate.unlink()
        with pytest.raises(WorkerDiedError):
            engines[1].call("run", strike, "os._exit")
        yield engines, gate


def test_later_calls_wait_for_the_restart_in_order(gated):
    engines, gate = gated
    assert [health.state for health in engines.health()] == ["restarting"] * 2
    tensor = torch.ones(1 << 18)
    futures = [engines.submit("note", 1), engines.submit("run", torch.sum, tensor)]
    tensor.zero_()
    with pytest.raises(DeadlineError, match="not sent"):
        engines.options(timeout=0.05).call("note", "too late")
    stream = engines[0].stream("count", 2)
    threading.Timer(0.05, gate.touch).start()
    assert list(stream) == [0, 1]
    assert [future.result() for future in futures] == [[1, 1], [1 << 18] * 2]
    assert engines[1].call("take_log") == [1]
    wait_until(lambda: [health.state for health in engines.health()] == ["idle"] * 2)


def test_a_restart_by_hand_does_nothing_during_a_restart(gated):
    engines, gate = gated
    engines.restart()
    gate.touch()
    assert engines.call("echo", 1) == [1, 1]
    engines.restart()  # the second of two
    assert engines.call("echo", 2) == [2, 2]


def test_a_death_during_the_restart_keeps_the_calls_that_wait(gated):
    engines, gate = gated
    future = engines.submit("run", dist.get_rank)
    wait_until(lambda: "wait_for_file" in engines[0].stacks())
    pid = engines.pids[0]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: engines.pids[0] != pid)
    gate.touch()
    assert future.result() == [0, 1]


def test_a_missed_deadline_does_not_count_against_the_new_ranks(tmp_path):
    def second_build_fails():
        with open(tmp_path / "builds", "a") as file:
            file.write("x")
        if (tmp_path / "builds").read_text() == "xx":
            raise_error()

    with safeproc.launch(Probe, (second_build_fails,), max_restarts=2) as engines:
        with pytest.raises(DeadlineError):
            engines.options(timeout=0.01).call("run", time.sleep, 600)
        engines.restart()
        wait_until(lambda: engines[0].health().state == "idle", 60)
        engines.submit("run", wait_for_file, tmp_path / "gate")
        assert engines[0].health().state == "busy"
        (tmp_path / "gate").touch()


def test_close_during_a_restart(gated):
    engines, _ = gated
    future = engines.submit("echo")
    engines.close()
    assert "closed" in str(future.exception())


@pytest.mark.parametrize("fault", ["exception", "segfault"])
def test_a_crash_loop_ends(fault, tmp_path):
    def works_once():
        with open(tmp_path / "builds", "a") as file:
            file.write("x")
        if (tmp_path / "builds").read_text() != "x":
            strike(fault)

    with safeproc.launch(Probe, (works_once,), max_restarts=3) as engines:
        with pytest.raises(WorkerDiedError, match="code 4"):
            engines.call("run", strike, "os._exit")
        with pytest.raises(WorkerDiedError, match=r"(?s)giving up after 3 restarts.*in strike"):
            engines.call("echo")
    assert (tmp_path / "builds").read_text() == "xxxx"


def test_a_restart_by_hand_frees_ranks_that_are_stuck_in_a_collective(runtime):
    with safeproc.launch(Probe, world_size=2, max_restarts=1, runtime=runtime) as engines:
        with pytest.raises(RemoteError):
            engines.call("on_rank", [dist.barrier, raise_error])
        queued, pids = engines.submit("echo"), engines.pids
        engines.restart()
        assert engines.call("run", dist.barrier) == [None, None] and all(map(is_gone, pids))
        assert isinstance(queued.exception(), WorkerDiedError)
        with pytest.raises(safeproc.SafeprocError, match="no restart is left"):
            engines.restart()


def test_a_restart_by_hand_breaks_the_old_streams_and_not_the_new():
    with safeproc.launch(Probe, max_restarts=1) as engines:
        old = engines[0].stream("count")
        next(old)
        engines.restart()
        assert list(engines[0].stream("count", 5)) == [0, 1, 2, 3, 4]
        with pytest.raises(WorkerDiedError, match="ended by restart"):
            list(old)


def test_only_a_death_restarts():
    with pytest.raises(RemoteError):
        safeproc.launch(Probe, (raise_error,), max_restarts=3)
    with safeproc.launch(Probe, max_restarts=1) as engines:
        pids = engines.pids
        with pytest.raises(RemoteError):
            engines.call("run", raise_error)
        assert engines.call("run", os.getpid) == pids


def test_a_fork_restarts_with_its_arguments_as_they_were():
    class Holder(Probe):
        def __init__(self, weights):
            self.total = weights.sum

    weights = torch.ones(1 << 16)
    with safeproc.launch(Holder, (weights,), start_method="fork", max_restarts=1) as engines:
        weights.zero_()
        with pytest.raises(WorkerDiedError):
            engines.call("run", strike, "SIGKILL")
        assert engines[0].call("total") == 1 << 16


def test_no_stream_ends_quietly_across_a_restart(monkeypatch):
    """The new rank knows nothing of the stream, which must not read as its end."""
    monkeypatch.setattr(logging.getLogger("safeproc"), "disabled", True)
    with safeproc.launch(Probe, max_restarts=8) as engines:
        for delay in range(8):
            stream = engines[0].stream("count")
            next(stream)
            killer = threading.Timer(delay / 1000, os.kill, (engines.pids[0], signal.SIGKILL))
            killer.start()
            with pytest.raises(WorkerDiedError):
                list(stream)
            killer.join()


def test_a_log_handler_may_use_the_engines_and_holds_up_no_deadline():
    states, release = [], threading.Event()

    class Handler(logging.Handler):
        def emit(self, record):
            states.append(engines.health()[0].state)
            release.wait(60)

    def on_restart(_):
        states.append(signal.SIGPIPE in signal.pthread_sigmask(signal.SIG_BLOCK, []))

    with safeproc.launch(Probe, max_restarts=1, on_restart=on_restart) as engines:
        logging.getLogger("safeproc").addHandler(handler := Handler())
        try:
            engines.restart()
            assert engines.call("echo", 1) == [1]
            with pytest.raises(DeadlineError):
                engines.options(timeout=0.05).call("run", time.sleep, 0.5)
            assert len(states) == 2 and False in states
        finally:
            release.set()
            logging.getLogger("safeproc").removeHandler(handler)
