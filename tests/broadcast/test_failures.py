"""The ranks fail together, with the cause, and no call ever returns another call's object."""

import concurrent.futures
import contextlib
import datetime
import gc
import os
import signal
import socket
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from broadcast.routes import SIZES, filled, is_filled, run_cases, take

from safeproc import BroadcastError, DeadlineError, broadcast
from safeproc.broadcast import _channel, _gloo, _tree

from harness import LOOPBACK, run_command, run_ranks, wait_until

SOON = 15  # with all cores busy; the groups' own timeout is 60 s


def still_works(on):
    for size in SIZES:
        assert is_filled(on.broadcast(filled(on.rank, size), 3), 3, size)


def a_rank_that_cannot_encode(on):
    obj = [filled(1, SIZES[2]), threading.Lock() if on.rank == 1 else None]
    for call in (
        lambda: on.broadcast(obj, 1),
        lambda: on.all_gather(obj),
        lambda: on.gather(obj, 2),
        lambda: on.scatter([0, 1, 2, obj], 1),
    ):
        with pytest.raises(BroadcastError, match=r"rank 1 .*TypeError: cannot pickle") as caught:
            call()
        assert caught.value.rank == 1
        assert isinstance(caught.value.__cause__, TypeError) == (on.rank == 1)
        still_works(on)
    with pytest.raises(ValueError if on.rank == 0 else BroadcastError, match="2 objects cannot"):
        on.scatter([1, 2])
    still_works(on)


def a_receiver_that_cannot_decode(on):
    class Picky:
        def __reduce__(self):
            return eval, ("1 // (__import__('torch').distributed.get_rank() - 2)",)

    obj = [Picky(), filled(1, SIZES[2])]
    for call in (on.broadcast, on.all_gather):
        if on.rank == 2:
            with pytest.raises(ZeroDivisionError):
                call(obj)
        else:
            call(obj)
        still_works(on)


def a_receiver_with_no_room_on_its_device(on):
    def full(*args, **options):
        raise torch.OutOfMemoryError("no room")

    if on.route in ("device", "mixed"):
        with pytest.MonkeyPatch.context() as patch:
            if on.rank == 2:
                patch.setattr(torch, "empty", full)
            with pytest.raises(BroadcastError, match=r"rank 2 .*no room"):
                on.broadcast(filled(1, SIZES[2]))
        still_works(on)


def ranks_that_disagree(on):
    for size in SIZES:
        obj = filled(1, size)
        for odd_one, text in [
            (lambda obj: on.broadcast(obj, 3), "broadcast_object from rank 3"),
            (lambda obj: on.broadcast(obj, 1), "broadcast_object from rank 1"),
            (on.all_gather, "all_gather_object"),
            (on.gather, "gather_object to rank 0"),
            (on.into, "broadcast_into from rank 0"),
            (on.scatter, "scatter_object from rank 0"),
        ]:
            with pytest.raises(BroadcastError, match=f"disagree .*rank 3 called {text}"):
                odd_one(obj) if on.rank == 3 else on.broadcast(obj, 0)
        still_works(on)
    with pytest.raises(BroadcastError, match="disagree"):
        on.broadcast(None, (on.rank + 1) % 4)  # nobody sends
    still_works(on)


def an_error_keeps_no_payload_alive(on):
    gc.disable()
    alive = weakref.ref(tensor := filled(1, SIZES[2]))
    with contextlib.suppress(BroadcastError):
        on.broadcast(tensor, on.rank)
    del tensor
    assert alive() is None
    gc.enable()


def a_second_call_at_the_same_time(on):
    class CallsFromAThread:
        def __reduce__(self):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                return repr, (pool.submit(on.broadcast, 1).exception(),)

    got = on.broadcast(CallsFromAThread())
    assert on.rank == 0 or "BroadcastError('another thread" in got


def test_the_group_stays_usable(route):
    cases = [
        a_rank_that_cannot_encode,
        a_receiver_that_cannot_decode,
        a_receiver_with_no_room_on_its_device,
        ranks_that_disagree,
        an_error_keeps_no_payload_alive,
        a_second_call_at_the_same_time,
    ]
    assert run_cases(route, [*cases, lambda on: "done"]) == ["done"] * 4


def test_control_torchs_receiver_takes_the_next_message_for_this_one():
    def work(rank):
        if rank == 0:
            with pytest.raises(TypeError):
                dist.broadcast_object_list([threading.Lock()])
        dist.broadcast_object_list(objects := ["second" if rank == 0 else "first"])
        return objects

    assert run_ranks(work)[1] == ["second"]


def failure_of(call, *arguments, **options):
    """The error and how long it took. The call after it must fail as well, and say why."""
    started = time.monotonic()
    with pytest.raises((BroadcastError, DeadlineError, KeyboardInterrupt)) as caught:
        call(*arguments, **options)
    seconds = time.monotonic() - started
    with pytest.raises(BroadcastError, match="make a new one; earlier, "):
        call(*arguments, **options)
    return caught.value, seconds


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
def test_a_dead_rank_is_named_at_once(route, victim):
    def case(on):
        still_works(on)
        on.all_gather(None)
        dist.monitored_barrier()
        if on.rank == victim:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return failure_of(on.broadcast, filled(1, SIZES[2]))

    outcomes = run_cases(route, [case])
    assert outcomes.pop(victim) is None
    for error, seconds in outcomes:
        assert type(error) is BroadcastError and error.rank == victim and seconds < SOON


def test_a_dead_rank_on_a_device_backend():
    def work(rank):
        on = take("device", rank)
        on.broadcast(1)
        if rank == 0:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return failure_of(on.broadcast)

    _, (error, seconds) = run_ranks(work)
    assert "gone" in str(error) and seconds < SOON


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_is_lost_in_the_middle_of_a_transfer(number):
    def case(on):
        relay = psutil.Process(on.all_gather(os.getpid())[1])  # rank 3 gets the bytes from it
        if on.rank == 1:
            _gloo.Endpoint.receive_batches = lambda *_: os.kill(os.getpid(), number)
        dist.barrier()
        timeout = 1.5 if number == signal.SIGSTOP else None
        tensor = filled(1, SIZES[2])
        # Twice, since rank 2 may have the whole object before the others give up.
        outcome = failure_of(lambda: [on.broadcast(tensor, timeout=timeout) for _ in range(2)])
        if on.rank == 3:
            with contextlib.suppress(psutil.NoSuchProcess):
                relay.kill()
        return outcome

    outcomes = run_cases("gloo", [case])
    del outcomes[1]
    assert all(seconds < SOON for _, seconds in outcomes)


def throttle_connections():
    """With tiny socket buffers, a large message is nearly always half across."""
    for connection in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(connection.fd)) as ours:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    dist.barrier()


@pytest.mark.slow
def test_bare_gloo_misses_a_death_when_a_message_is_half_across():
    def work(rank):
        throttle_connections()
        tensor = filled(rank, 64 << 20)
        message = dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)
        if rank == 0:
            wait_until(tensor[0].item)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError) as caught:
            message.wait(datetime.timedelta(seconds=5))
        return str(caught.value)

    assert "Timed out" in run_ranks(work)[1]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("size", [2_000_000, 40_000_000])
def test_a_death_is_named_at_once_when_a_message_is_half_across(size, victim):
    def case(on):
        tensor = filled(1, size)
        on.broadcast(tensor)
        throttle_connections()
        if on.rank == victim:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return failure_of(lambda: [on.into(tensor, timeout=30) for _ in range(10_000)])

    error, seconds = run_cases("gloo", [case], world_size=2)[1 - victim]
    assert type(error) is BroadcastError and error.rank == victim and seconds < SOON


@pytest.mark.slow
@pytest.mark.skipif(not LOOPBACK, reason="gloo cannot be given an interface here")
@pytest.mark.parametrize("interfaces", ["lo", "lo,lo"])
def test_nothing_is_written_to_a_target_after_its_call_has_failed(interfaces):
    def work(rank, store):
        os.environ["GLOO_SOCKET_IFNAME"] = interfaces
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        send_batches, target = _gloo.Endpoint.send_batches, filled(rank, SIZES[2])

        def too_late(*args):
            store.wait(["failed"])
            return send_batches(*args)

        _gloo.Endpoint.send_batches = too_late
        failure_of(take("gloo", rank).into, target, timeout=3 if rank else None)
        store.set("failed" if rank else "sent", "")
        store.wait(["sent"])
        return is_filled(target, rank, SIZES[2])

    assert run_ranks(work, init=False) == [True] * 2


def test_a_rank_that_gave_up_holds_up_no_sender_of_a_large_payload():
    def case(on):
        aside = dist.new_group()
        if on.rank == 1:
            failure_of(on.broadcast, timeout=0.1)
        dist.barrier(aside)
        return failure_of(on.broadcast, filled(1, SIZES[1]))

    error, seconds = run_cases("gloo", [case], world_size=2)[0]
    assert "rank 1 gave up" in str(error) and seconds < SOON


@pytest.mark.slow
def test_a_frozen_rank_is_named_at_the_timeout_and_then_finds_out(route):
    def case(on):
        pids = on.all_gather(os.getpid())
        others = dist.new_group([0, 1, 2])
        dist.barrier()
        if on.rank == 3:
            os.kill(os.getpid(), signal.SIGSTOP)
            if route == "device":  # the call that it missed is whole, and still there
                assert on.broadcast() == "first"
            time.sleep(0.2)  # for its threads to hear the news
            return failure_of(on.broadcast, timeout=0.5)
        frozen = psutil.Process(pids[3])
        wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        dist.barrier(others)
        # Rank 2 shares its host. Its error reaches the others, who wait no longer.
        timeout = 1 if on.rank == 2 or route == "device" else None
        outcome = failure_of(on.broadcast, "first", timeout=timeout)
        dist.barrier(others)
        frozen.resume()
        return outcome

    *waiting, (late_error, _) = run_cases(route, [case])
    assert waiting[2][1] >= 1
    for error, seconds in waiting:
        assert type(error) is DeadlineError and 3 in error.ranks and seconds < SOON
    assert route == "device" or "gave up" in str(late_error)


def test_with_no_timeout_the_groups_own_holds():
    def work(rank):
        group = dist.new_group()
        group._get_backend(torch.device("cpu")).options._timeout = datetime.timedelta(seconds=0.3)
        broadcast.broadcast_object(1, group=group, timeout=60)
        error = failure_of(broadcast.broadcast_object, group=group)[0] if rank else None
        dist.barrier()
        return error

    assert run_ranks(work)[1].ranks == [0]


@pytest.mark.slow
def test_ctrl_c_interrupts_a_wait_and_tells_the_others(route):
    def case(on):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        aside = dist.new_group()
        if on.rank == 1:

            def interrupt():
                wait_until(_channel.channel_of(None).in_use.locked)
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

            threading.Thread(target=interrupt).start()
            outcome = failure_of(on.broadcast)
        dist.barrier(aside)
        if on.rank != 1:
            timeout = 0.5 if route == "device" else None  # a device backend carries no news
            outcome = failure_of(on.broadcast, filled(1, SIZES[2]), timeout=timeout)
        return outcome

    outcomes = run_cases(route, [case])
    error, seconds = outcomes.pop(1)
    assert type(error) is KeyboardInterrupt and seconds < SOON
    for error, _ in outcomes:
        assert route == "device" or "rank 1 was interrupted by KeyboardInterrupt" in str(error)


def test_a_slow_rank_blames_the_one_that_gave_up_and_not_those_who_heard_it_first():
    def case(on):
        aside, deliver = dist.new_group(), _tree.TreeTransport._deliver

        def interrupted(*_):
            raise KeyboardInterrupt

        def last_of_all(*args):
            dist.barrier(aside)
            deliver(*args)

        ways = {1: interrupted, 3: last_of_all}
        _tree.TreeTransport._deliver = ways.get(on.rank, deliver)
        # Twice, since rank 2 may have the whole object before the others give up.
        error, _ = failure_of(lambda: [on.broadcast(filled(1, SIZES[2])) for _ in range(2)])
        if on.rank != 3:
            dist.barrier(aside)
        return error

    errors = run_cases("gloo", [case])
    del errors[1]
    assert all("rank 1 was interrupted by KeyboardInterrupt" in str(error) for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "gloo", "hosts"])
def test_a_rank_that_leaves_tells_the_others_and_then_rests(route):
    def case(on):
        group = dist.new_group()
        on.broadcast(1, group=group)
        dist.barrier()
        outcome = None if on.rank == 3 else failure_of(on.broadcast, group=group)
        dist.destroy_process_group(group)
        dist.barrier()
        started = time.process_time()
        time.sleep(0.4)
        spent = time.process_time() - started
        dist.barrier()
        return outcome, spent

    outcomes, spent = zip(*run_cases(route, [case]), strict=True)
    assert all(error.rank == 3 and seconds < SOON for error, seconds in outcomes[:3])
    assert max(spent) < 0.05  # gloo spins on a message whose receive has been dropped


def test_ranks_that_disagree_on_the_transport():
    def work(rank):
        transport = ("group", "shm")[rank]
        with pytest.raises(BroadcastError, match="disagree on the transport"):
            broadcast.broadcast_object(1, transport=transport)
        assert broadcast.broadcast_object(rank, 1) == 1
        return failure_of(broadcast.broadcast_object, 1, transport=transport, timeout=0.3)[0]

    assert all("timed out" in str(error) for error in run_ranks(work))


EXITS = """
import os, sys, torch, torch.distributed as dist
from safeproc.broadcast import broadcast_object

rank = 0 if (child := os.fork()) else 1
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
other = dist.new_group()
held = [broadcast_object(torch.ones(1 << 21), transport=way) for way in ("shm", "group")]
if rank:
    print(sum(tensor.sum().item() for tensor in held))
else:
    try:
        broadcast_object(1, group=other, timeout=0)
    except Exception:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.slow
def test_a_script_ends_cleanly_with_results_held_and_groups_alive(tmp_path):
    command = [sys.executable, "-c", EXITS, tmp_path / "store"]
    result = run_command(command, env=LOOPBACK)
    assert float(result.stdout.split()[-1]) == 1 << 22 and "Traceback" not in result.stderr
