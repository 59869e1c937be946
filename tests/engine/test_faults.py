"""Every failure has a name: each kind of fault, in each phase, by each way to start."""

import functools
import importlib
import itertools
import logging
import os
import pickle
import signal
import sys
import time
import types
import uuid

import pytest
import torch.distributed as dist

import safeproc
from safeproc import DeadlineError, RemoteError, WorkerDiedError
from safeproc.engine import _driver, _supervisor
from safeproc.engine._shutdown import Shutdown
from safeproc.process import is_stopped

from harness import is_gone, wait_until
from probes import FAULTS, Faulty, Probe, raise_error, strike

PHASES = ["import", "constructor", "call", "stream", "encoding", "close"]
DEATHS = {
    "sys.exit": (3, "exited with code 3"),
    "os._exit": (4, "exited with code 4"),
    "segfault": (-signal.SIGSEGV, "SIGSEGV"),
    "SIGKILL": (-signal.SIGKILL, "SIGKILL"),
}
# An actor takes seconds to start, so Ray gets each fault and each phase, but not each pair.
RAY_CELLS = [
    *itertools.product(FAULTS, ["call"]),
    ("exception", "import"),
    ("segfault", "constructor"),
    ("GIL", "constructor"),
    ("SIGKILL", "stream"),
    ("exception", "encoding"),
    ("loop", "close"),
]
CELLS = [
    *itertools.product(FAULTS, PHASES, ["fork", "template", "spawn"]),
    *(pytest.param(*cell, "ray", marks=pytest.mark.ray) for cell in RAY_CELLS),
]


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "interrupts"


def skip_ahead_when(monkeypatch, stuck):
    """Deadlines pass once the rank is stuck, however slowly a busy machine gets it there."""
    skipped = []

    def monotonic():
        if not skipped and stuck():
            skipped.append(3600)
        return time.monotonic() + sum(skipped)

    clock = types.SimpleNamespace(monotonic=monotonic, sleep=time.sleep)
    monkeypatch.setattr(_driver, "time", clock)


class Imports:
    """Unpickles as the engine of a module that only the rank imports."""

    def __init__(self, folder, fault, marker):
        self.name, self.folder = f"engine_{uuid.uuid4().hex}", str(folder)
        source = f"import probes\nprobes.strike({fault!r}, {str(marker)!r})"
        (folder / f"{self.name}.py").write_text(source)

    def __call__(self):  # a fork unpickles nothing
        sys.path.append(self.folder)
        return importlib.import_module(self.name)

    def __reduce__(self):
        return exec, (f"import sys; sys.path.append({self.folder!r}); import {self.name}", {})


def go_through_all_phases(engine, args, way):
    options = {"runtime": "ray"} if way == "ray" else {"start_method": way}
    engines = safeproc.launch(engine, args, **options)
    try:
        patient = engines[0].options(timeout=600)
        assert patient.call("work") == "done"
        assert list(patient.stream("items")) == [1]
        engines.close(timeout=600)
    finally:
        engines.close(timeout=0)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "phase", "way"), CELLS)
def test_matrix(fault, phase, way, marker, tmp_path, monkeypatch):
    def is_stuck():
        # A clean-up is blamed only for the time since the owner has heard of its start.
        if not marker.exists() or (phase == "close" and not heard):
            return False
        return fault != "SIGSTOP" or is_stopped(int(marker.read_text()))

    heard, note_reply = [], Shutdown.note_reply
    monkeypatch.setattr(Shutdown, "note_reply", lambda *args: heard.append(note_reply(*args)))
    if fault in ("SIGSTOP", "loop", "GIL"):
        skip_ahead_when(monkeypatch, is_stuck)
    engine, args = Faulty, (phase, fault, marker)
    if phase == "import":
        engine, args = Imports(tmp_path, fault, marker), ()

    with pytest.raises(safeproc.SafeprocError) as caught:
        go_through_all_phases(engine, args, way)

    error, text, pid = caught.value, str(caught.value), int(marker.read_text())
    assert "rank 0" in text
    if fault == "exception":
        assert (type(error), error.rank) == (RemoteError, 0)
        assert type(error.__cause__) is ZeroDivisionError
        assert "in raise_error" in text and "on purpose" in text
    elif fault in DEATHS:
        assert (type(error), error.rank, error.pid) == (WorkerDiedError, 0, pid)
        if way != "ray" or fault == "segfault":  # Ray keeps exit codes to itself
            assert error.exitcode == DEATHS[fault][0] and DEATHS[fault][1] in text
        assert ("in strike" in text) == (fault == "segfault")
        assert time.time() - marker.stat().st_mtime < 10  # of 600
    else:
        assert (type(error), error.ranks) == (DeadlineError, [0])
        assert str(pid) in text and ("SIGSTOP" if fault == "SIGSTOP" else "in strike") in text
    assert is_gone(pid)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), text, vars(error))


def test_the_matrix_passes_without_a_fault():
    go_through_all_phases(Faulty, ("no phase",), "template")


def test_start_timeout_on_the_real_clock():
    with pytest.raises(TimeoutError, match=r"start of Probe timed out waiting for ranks \[0, 1\]"):
        safeproc.launch(Probe, (time.sleep, 600), world_size=2, start_timeout=0.3)


def test_start_timeout_covers_the_interpreters_own_start():
    with pytest.raises(DeadlineError, match="start of Probe"):
        safeproc.launch(Probe, start_method="spawn", start_timeout=0.01)


@pytest.mark.parametrize(
    ("fault", "kind"), [("exception", RemoteError), ("SIGKILL", WorkerDiedError)]
)
def test_the_cause_wins_while_the_others_are_in_a_collective(runtime, fault, kind):
    engines = safeproc.launch(Probe, world_size=2, runtime=runtime)
    pids = engines.pids
    with pytest.raises(kind) as caught:
        engines.call("on_rank", [dist.barrier, functools.partial(strike, fault)])
    assert caught.value.rank == 1
    engines.close(timeout=0.1)
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("fault", ["exception", "sys.exit", "segfault"])
def test_the_cause_wins_in_the_constructor_too(fault):
    def rank_1_strikes():
        if dist.get_rank() == 1:
            strike(fault)
        dist.barrier()

    with pytest.raises(RemoteError if fault == "exception" else WorkerDiedError) as caught:
        safeproc.launch(Probe, (rank_1_strikes,), world_size=3)
    assert caught.value.rank == 1


def test_the_source_of_a_failed_broadcast_is_blamed():
    def send():
        unpicklable = (number for number in range(3))
        safeproc.broadcast.broadcast_object(unpicklable, src=1)

    with safeproc.launch(Probe, world_size=2) as engines:
        with pytest.raises(RemoteError, match=r"rank 1 could not do its part.*generator"):
            engines.call("run", send)
        assert engines.call("echo", 1) == [1, 1]


def test_an_idle_death_is_noticed_and_fails_every_later_call(runtime):
    with safeproc.launch(Probe, runtime=runtime) as engines:
        os.kill(engines.pids[0], signal.SIGKILL)
        wait_until(lambda: engines[0].health().state == "dead", 30)
        for _ in range(2):
            with pytest.raises(WorkerDiedError, match="rank 0"):
                engines.call("echo")


def test_a_death_fails_all_calls_in_flight(tmp_path):
    with safeproc.launch(Probe, world_size=2) as engines:
        futures = [engines.submit("run", time.sleep, 600), engines[0].submit("echo")]
        os.kill(engines.pids[1], signal.SIGKILL)
        assert [future.exception().rank for future in futures] == [1, 1]


def test_a_long_start_says_which_rank_it_waits_for(monkeypatch, caplog, tmp_path):
    def rank_1_waits():
        while dist.get_rank() == 1 and not (tmp_path / "go").exists():
            time.sleep(0.01)

    class Release(logging.Handler):
        def emit(self, record):
            if "rank 0" not in record.getMessage():
                (tmp_path / "go").touch()

    monkeypatch.setattr(_supervisor, "FIRST_NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(logging.getLogger("safeproc"), "handlers", [Release()])
    with safeproc.launch(Probe, (rank_1_waits,), world_size=2) as engines:
        assert f"still waiting for rank 1 (pid {engines.pids[1]})" in caplog.text


def test_an_error_that_cannot_be_rebuilt_keeps_its_text():
    def fail():
        class Picky(Exception):
            def __init__(self, first, second):
                super().__init__(f"{first} and {second}")

            def __reduce__(self):
                return type(self), ()

        raise Picky("this", "that")

    with safeproc.launch(Probe) as engines, pytest.raises(RemoteError) as caught:
        engines.call("run", fail)
    assert "Picky: this and that" in str(caught.value) and caught.value.__cause__ is None


def test_an_error_in_the_block_matters_more_than_one_in_close(caplog):
    with pytest.raises(ZeroDivisionError), safeproc.launch(Faulty, ("close", "os._exit")):
        raise_error()
    assert "exited with code 4" in caplog.text


def test_a_rank_that_execs_has_died():
    with safeproc.launch(Probe) as engines, pytest.raises(WorkerDiedError, match="exec"):
        engines.call("run", os.execvp, "sleep", ["sleep", "600"])
