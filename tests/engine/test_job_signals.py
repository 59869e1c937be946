"""A scheduler's SIGTERM, and a terminal for breakpoints."""

import os
import select
import signal

import psutil
import pytest

import safeproc

from harness import python, started
from probes import Probe


@pytest.mark.parametrize("order", [1, -1])
def test_ranks_outlive_a_sigterm_to_the_whole_job(order):
    with safeproc.launch(Probe, world_size=2) as engines:
        for rank in map(psutil.Process, engines.pids):
            for each in [rank, rank.parent()][::order]:
                each.terminate()
        assert engines.call("run", select.select, [], [], [], 0.4) == [([], [], [])] * 2


def test_a_sigterm_to_one_rank_ends_it():
    with safeproc.launch(Probe) as engines:
        os.kill(engines.pids[0], signal.SIGTERM)
        with pytest.raises(safeproc.WorkerDiedError, match="SIGTERM"):
            engines.call("echo")


def test_a_ranks_fork_has_the_default_action():
    def handler_of_a_fork():
        if not (pid := os.fork()):
            os._exit(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    with safeproc.launch(Probe) as engines:
        assert engines.call("run", handler_of_a_fork) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "template"])
def test_ranks_take_turns_at_the_owners_terminal(method):
    script = f"""
        import safeproc
        class Paused:
            def step(self, x):
                breakpoint()
                return x + 1
        with safeproc.launch(Paused, world_size=2, start_method={method!r}) as engines:
            print(engines.map("step", [1111, 1112]))
    """
    ours, theirs = os.openpty()
    with (
        open(ours, "r+b", 0) as terminal,
        open(theirs) as stdin,
        started(python(script), stdin=stdin, env={"PYTHONBREAKPOINT": ""}) as owner,
    ):
        screen = b""
        for typed, command in enumerate([b"p x * 7\n", b"continue\n"] * 2):
            while screen.count(b"(Pdb)") <= typed:
                screen += terminal.read(4096)
            terminal.write(command)
        lines = (line for line in owner.stdout if "[Gloo]" not in line)  # which torch 2.8 prints
        assert next(lines) == "[1112, 1113]\n"
    assert all(each in screen for each in (b"7777", b"7784", b"[rank 0] (Pdb)", b"[rank 1] (Pdb)"))


def test_a_debugger_without_a_terminal_says_what_to_do():
    def pause():
        import pdb

        pdb.Pdb().set_trace()

    with safeproc.launch(Probe) as engines, pytest.raises(safeproc.RemoteError, match="terminal"):
        engines.call("run", pause)
