"""The tree: its shape at any size, its cost, and failures at ranks that are far apart in it."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch.distributed as dist
from broadcast.routes import SIZES, filled, is_filled, run_cases
from hypothesis import example, given, settings, strategies as st

from safeproc import BroadcastError, DeadlineError
from safeproc.broadcast import _channel, _gloo, _monitor, _shm
from safeproc.broadcast._tree import routes

from harness import wait_until

RANKS = 8
SOON = 15  # with all cores busy; the groups' own timeout is 60 s


@settings(max_examples=50)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=40))
@example([rank // 8 for rank in range(1024)])
def test_the_routes_form_one_shallow_tree(hosts):
    leaders, count = [hosts.index(host) for host in hosts], len(hosts)
    neighbours, toward = zip(*(routes(rank, leaders) for rank in range(count)), strict=True)
    edges = {(rank, other) for rank in range(count) for other in neighbours[rank]}
    assert len(edges) == 2 * (count - 1) and edges == {(b, a) for a, b in edges}
    assert max(sum(hosts[n] != hosts[r] for n in neighbours[r]) for r in range(count)) <= 3
    each_others_parents = [r for r in range(count) if neighbours[neighbours[r][-1]][-1] == r]
    assert len(each_others_parents) == 2 and 0 in each_others_parents
    for start in range(0, count, count // 40 + 1):
        for goal in range(count):
            at = start
            for _ in range(2 * len(set(hosts)).bit_length()):
                assert at == goal or (at, toward[at][goal]) in edges
                at = toward[at][goal]
            assert at == goal


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
def test_a_call_takes_two_messages_for_each_rank_and_few_threads(route):
    def case(on):
        sent = []
        for kind in (_shm.ShmConnection, _gloo.Endpoint):
            kind.send = lambda *args, send=kind.send: sent.append(1) or send(*args)
        assert on.broadcast(on.rank, 5) == 5 and on.all_gather(on.rank) == [*range(RANKS)]
        assert on.scatter([*range(RANKS)], 6) == on.rank
        assert on.gather(on.rank, 7) == ([*range(RANKS)] if on.rank == 7 else None)
        messages = len(sent)
        ranks, part = range(RANKS), filled(on.rank, SIZES[1])
        assert all(is_filled(on.broadcast(part, src), src, SIZES[1]) for src in ranks)
        assert all(map(is_filled, on.gather(part, 7) or (), ranks, [SIZES[1]] * RANKS))
        assert is_filled(on.scatter([filled(r, SIZES[1]) for r in ranks], 5), on.rank, SIZES[1])
        assert on.all_gather(bytes([on.rank]) * 20_000) == [bytes([r]) * 20_000 for r in ranks]
        return messages, sum(t.name == "safeproc-gloo" for t in threading.enumerate())

    messages, threads = zip(*run_cases(route, [case], RANKS), strict=True)
    assert sum(messages) == 4 * 2 * (RANKS - 1) and max(threads) <= 3 * (1 + (route == "hosts"))


def outcome(call, **options):
    started = time.monotonic()
    with pytest.raises((BroadcastError, DeadlineError)) as caught:
        call(**options)
    return caught.value, time.monotonic() - started


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
def test_a_death_is_named_though_all_its_neighbours_are_busy(route):
    victim, busy = 2, {0, 5, 6}

    def case(on):
        others = dist.new_group([rank for rank in range(RANKS) if rank != victim])
        on.all_gather(None)
        dist.monitored_barrier()
        if on.rank == victim:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        result = None if on.rank in busy else outcome(on.broadcast)
        dist.barrier(others)
        return result or outcome(on.broadcast)

    outcomes = run_cases(route, [case], RANKS)
    assert outcomes.pop(victim) is None
    assert all(error.rank == victim and seconds < SOON for error, seconds in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
@pytest.mark.parametrize("late", [[7], [1, 6]])
def test_one_ranks_deadline_names_just_the_late_ranks_on_all(route, late):
    def case(on):
        aside = dist.new_group()
        on.all_gather(None)
        dist.barrier(aside)
        result = None
        if on.rank not in late:
            result = outcome(on.broadcast, timeout=2 if on.rank == 5 else None)
        dist.barrier(aside)
        return result or outcome(on.broadcast)

    for rank, (error, seconds) in enumerate(run_cases(route, [case], RANKS)):
        assert seconds < SOON
        assert "gave up" in str(error) if rank in late else error.ranks == late


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "gloo"])
def test_a_frozen_rank_is_named_on_both_sides_of_it(route):
    def case(on):
        others = dist.new_group([rank for rank in range(RANKS) if rank != 1])
        frozen = psutil.Process(on.all_gather(os.getpid())[1])
        if on.rank == 1:
            return os.kill(os.getpid(), signal.SIGSTOP)
        wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        dist.barrier(others)
        error, _ = outcome(on.broadcast, timeout=2)
        dist.barrier(others)
        frozen.resume()
        return error.ranks

    assert run_cases(route, [case], RANKS) == [[1], None, *[[1]] * 6]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["gloo", "hosts"])
def test_a_rank_that_is_slow_to_answer_the_roll_call_is_not_named(route):
    def case(on):
        aside = dist.new_group()
        on.all_gather(None)
        if on.rank == 2:  # as on a host whose cores are all busy
            answer, pauses = _monitor.Monitor._answer_roll_call, [0.5]

            def answer_slowly(*args):
                time.sleep(pauses.pop() if pauses else 0)
                answer(*args)

            _monitor.Monitor._answer_roll_call = answer_slowly
        dist.barrier(aside)
        error = None
        if on.rank != 7:
            error, _ = outcome(on.broadcast, timeout=2 if on.rank == 1 else None)
        dist.barrier(aside)
        return error and error.ranks

    assert run_cases(route, [case], RANKS) == [*[[7]] * 7, None]


def outcomes_with_a_freeze(route, frozen, calls):
    """`frozen` stops inside a call that rank 2 has yet to join. The others make `calls`."""

    def case(on):
        others = dist.new_group([rank for rank in range(4) if rank != frozen])
        process = psutil.Process(on.all_gather(os.getpid())[frozen])
        dist.barrier()
        if on.rank == frozen:
            check, until = _monitor.Monitor.check, time.monotonic() + 0.3

            def check_and_freeze(monitor, awaited, since):
                deadline = check(monitor, awaited, since)
                if time.monotonic() > until:
                    os.kill(os.getpid(), signal.SIGSTOP)
                return deadline

            _monitor.Monitor.check = check_and_freeze
            return on.broadcast()
        if on.rank == 2:
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        try:
            result = calls(on)
        except (BroadcastError, DeadlineError) as error:
            result = getattr(error, "ranks", str(error))
        dist.barrier(others)
        if on.rank == 2:
            process.kill()
        return result

    return run_cases(route, [case])


@pytest.mark.parametrize("route", ["shm", "hosts"])
def test_a_leader_that_freezes_in_a_call_is_named_and_not_the_rank_that_it_waited_for(route):
    def calls(on):
        on.broadcast(timeout=3)
        on.broadcast(timeout=3)

    assert outcomes_with_a_freeze(route, 0, calls) == [None, [0], [0], [0]]


@pytest.mark.slow
def test_a_send_that_is_behind_a_roll_call_to_a_frozen_rank_keeps_the_connections_open():
    def calls(on):
        if on.rank == 2:  # it joins after the others have begun a roll call
            transport = _channel.channel_of(None).transports["group"]
            wait_until(lambda: transport._monitor._told)
        on.broadcast(timeout=2)
        on.broadcast(timeout=SOON)

    assert outcomes_with_a_freeze("gloo", 3, calls) == [[3], [3], [3], None]


@pytest.mark.slow
def test_a_roll_call_for_the_next_call_does_not_answer_the_one_for_this_call():
    def calls(on):
        on.broadcast(filled(1, SIZES[1]), timeout=6)
        if on.rank == 0:
            on.broadcast(timeout=1)

    assert outcomes_with_a_freeze("gloo", 3, calls)[1] == [3]


def test_a_reader_that_freezes_in_a_transfer_is_named_by_all():
    def case(on):
        others = dist.new_group([0, 1, 2])
        frozen = psutil.Process(on.all_gather(os.getpid())[3])
        if on.rank == 3:
            _shm.Ring.read = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        error, _ = outcome(
            on.broadcast, obj=filled(1, 40 << 20), timeout=2 if on.rank == 1 else None
        )
        dist.barrier(others)
        if on.rank == 0:
            frozen.kill()
        return error.ranks

    assert run_cases("shm", [case]) == [[3], [3], [3], None]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
def test_a_rank_may_exit_straight_after_its_last_call(route):
    def case(on):
        got = on.broadcast(filled(1, 20 << 20), 7)
        if on.rank in (0, 2, 7):
            os._exit(0)
        return is_filled(got, 1, 20 << 20)

    assert run_cases(route, [case], RANKS) == [None, True, None, True, True, True, True, None]
