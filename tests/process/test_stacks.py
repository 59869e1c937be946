"""Looking at a rank does it no harm."""

import ctypes
import threading
import time

import pytest

import safeproc

from harness import python, run_command, wait_until
from probes import Probe

BUSY = """
import threading
def descend(depth):
    return depth and descend(depth - 1) + 1
def spin():
    while True:
        descend(400)
for _ in range(6):
    threading.Thread(target=spin, daemon=True).start()
"""


@pytest.mark.parametrize("looks", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_a_rank_with_busy_threads_survives(looks):
    with safeproc.launch(Probe) as engines:
        engines.call("run", exec, BUSY, {})
        seen = [engines[0].stacks() for _ in range(looks)]
        assert any("in descend" in each for each in seen)
        assert not any("in answer" in each for each in seen)
        assert engines.call("echo", 1) == [1]


@pytest.mark.slow
def test_faulthandlers_own_signal_crashes_such_a_process():
    asker = """
import faulthandler, os, signal, subprocess, tempfile
faulthandler.register(signal.SIGURG, file := tempfile.TemporaryFile())
loop = f"while kill -s URG {os.getpid()}; do sleep 0.01; done"
subprocess.run(["timeout", "20", "sh", "-c", loop])
os._exit(0)
"""
    if not (code := run_command(python(BUSY + asker), check=False).returncode):
        pytest.skip("the race did not strike in 20 s")
    assert code < 0


def test_a_call_that_holds_the_gil_is_seen_and_not_cut_short():
    def sleep_in_c():
        return ctypes.PyDLL(None).usleep(1_500_000)

    with safeproc.launch(Probe) as engines:
        result = engines[0].submit("run", sleep_in_c)
        wait_until(lambda: "in sleep_in_c" in engines[0].stacks())
        assert result.result() == 0


def test_the_thread_that_answers_is_no_hazard_to_a_ranks_own_forks():
    def kinds():
        before = [hazard.kind for hazard in safeproc.fork_hazards()]
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        return "threads" in before, "threads" in [each.kind for each in safeproc.fork_hazards()]

    with safeproc.launch(Probe) as engines:
        assert engines.call("run", kinds) == [(False, True)]
