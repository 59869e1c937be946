"""When a waiting rank is awake. The clock is made up, so nothing here is timed."""

import os
import types

import pytest

from safeproc import broadcast
from safeproc.broadcast import _channel, _wait

from harness import run_ranks


@pytest.fixture
def wait(monkeypatch):
    """Waits that long for a message. Gives the time awake, and whether it came while awake."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_wait, "time", clock)
    spinner = _wait.Spinner(has_own_core=True)

    def wait(seconds):
        due, looks = clock.now + seconds, []

        def take(block, timeout=0):
            looks.append(block)
            clock.now = min(clock.now + (timeout if block else 1e-5), due)
            return clock.now == due

        spinner.wait(take, lambda since: since + 1000)
        return looks.count(False) * 1e-5, not looks[-1]

    return wait


@pytest.mark.parametrize("step", [0.003, 0.005, 0.03])
def test_it_is_awake_when_a_steps_message_is_due_and_asleep_before(wait, step):
    assert not wait(step)[1]
    for seconds in [step, 1.05 * step, 0.95 * step] * 3:
        awake, was_ready = wait(seconds)
        assert was_ready and awake < 0.0021 + 0.2 * step


def test_one_odd_pause_does_not_change_the_pace(wait):
    list(map(wait, [0.005] * 5 + [30]))
    assert wait(0.005)[1]


@pytest.mark.parametrize("history", [[], [0.005] * 8, [0.002, 0.2] * 4, [4] * 8])
def test_an_idle_second_is_spent_asleep(wait, history):
    list(map(wait, history))
    assert wait(1)[0] < 0.0091


@pytest.mark.parametrize("apart", [False, True])
def test_pinned_ranks_stay_awake_only_on_cores_of_their_own(apart):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")

    def work(rank):
        broadcast._shm.cpu_quota = lambda: None
        os.sched_setaffinity(0, [cpus[rank * apart]])
        broadcast.auto_transport()
        return _channel.channel_of(None).transports["shm"]._spinner._has_own_core

    assert run_ranks(work) == [apart] * 2
