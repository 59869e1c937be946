"""`vllm serve` with the flag. A start takes most of a minute, so each server answers, then fails.

The limits here only tell a prompt end from none. benchmarks/bench_vllm_faults.py has the times.
"""

import os
import re
import signal

import pytest

from harness import wait_until
from serving import LAYOUTS, OURS, serve

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(400),
    pytest.mark.filterwarnings("ignore:deprecated$"),  # OpenAI's word for a model without chat
]


@pytest.mark.parametrize(("layout", "busy"), [("tensor", False), ("pipeline", True)])
def test_a_killed_worker_is_named_and_fails_requests_and_health(layout, busy, expected):
    with serve(OURS, LAYOUTS[layout]) as server:
        assert server.answers() == expected
        request = server.open_request() if busy else None
        os.kill(pid := server.worker(1), signal.SIGKILL)
        wait_until(lambda: not server.is_healthy())
        assert request is None or request.exception(10)
        assert re.search(
            rf"ERROR .*rank 1 \(pid {pid}\) of vllm was killed by SIGKILL", server.log()
        )
        assert not server.survivors(30)


def test_a_hang_shows_the_method_the_rank_and_its_stack(expected):
    with serve(OURS, LAYOUTS["async"], VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="10") as server:
        assert server.answers() == expected
        assert server.hang().exception(30)
        error = server.log().partition("DeadlineError: ")[2]
        assert error.startswith("worker.execute_model timed out waiting for ranks [0, 1]")
        assert "stuck_in_a_kernel" in error.partition(f"rank 1 (pid {server.worker(1)})")[2]
        assert not server.survivors(30)


def test_nothing_outlives_a_killed_front_end(expected):
    """With two replicas, whose cores are forks that hold each other's pipes."""
    with serve(OURS, {"data_parallel_size": 2, "api_server_count": 1}) as server:
        assert server.answers() == expected
        replicas = [each for each in server.family if "EngineCor" in each.name()]
        ranks = [each for core in replicas for each in core.children(recursive=True)]
        server.process.kill()
        assert len(replicas) == 2
        assert not server.survivors(5, [each.pid for each in replicas + ranks])


def test_no_worker_outlives_a_killed_core_though_one_hangs():
    with serve(OURS, LAYOUTS["tensor"]) as server:
        server.hang()
        below = [each.pid for each in server.core.children(recursive=True)]
        server.core.kill()
        assert server.worker(1) in below and not server.survivors(5, below)


@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C"])
def test_a_clean_exit(how):
    with serve(OURS, LAYOUTS["tensor"]) as server:
        assert server.answers()
        server.ctrl_c() if how == "Ctrl-C" else server.process.terminate()
        assert server.process.wait(60) == 0
        assert not server.survivors(5) and not server.shared_memory_left()
        assert server.shared_memory and "Traceback" not in server.log().partition("[shutdown]")[2]
