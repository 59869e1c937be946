"""`send_object_list` and `recv_object_list`."""

import concurrent.futures
import datetime
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from broadcast.routes import SIZES, filled, is_filled, run_cases
from codec.kinds import all_bytes, assert_same

from safeproc import BroadcastError, DeadlineError, _private_torch as private, broadcast
from safeproc.broadcast import recv_object_list, send_object_list

from harness import LOOPBACK, run_ranks


def objects_of_every_size(on):
    small = [np.full(3, n) for n in range(20_000)]
    for sent in [[filled(1, size), all_bytes(torch.float8_e5m2)] for size in SIZES] + [[small, 1]]:
        if on.rank == 2:
            send_object_list(sent, 1)
        elif on.rank == 1:
            recv_object_list(got := [None, None], 2)
            assert_same(got, sent)


def a_sender_that_cannot_encode(on):
    if on.rank < 2:
        with pytest.raises(BroadcastError, match=r"rank 0 could not .* cannot pickle"):
            recv_object_list([None], 0) if on.rank else send_object_list([threading.Lock()], 1)
        recv_object_list(got := [None], 0) if on.rank else send_object_list(got := ["next"], 1)
        assert got == ["next"]


def both_ways_at_once_beside_a_collective(on):
    ahead, behind = (on.rank + 1) % 3, (on.rank - 1) % 3
    if on.route not in ("device", "mixed"):  # a device's own transfers share one order
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for to in (ahead, behind):
                pool.submit(send_object_list, [filled(on.rank, SIZES[2])], to)
            assert on.all_gather(on.rank) == [0, 1, 2]
            for origin in (ahead, behind):
                recv_object_list(got := [None], origin)
                assert is_filled(got[0], origin, SIZES[2])


@pytest.mark.parametrize("route", ["shm", "device", "mixed"])
def test_objects_arrive(route):
    cases = [objects_of_every_size, a_sender_that_cannot_encode]
    cases += [both_ways_at_once_beside_a_collective, lambda on: "done"]
    assert run_cases(route, cases, 3) == ["done"] * 3


def test_they_behave_as_torchs():
    def outcomes(library, rank, group):
        seen = []
        for to, origin in [
            ({"dst": 2}, {"src": 1}),
            ({"group_dst": 1, "group": group}, {"group_src": 0, "group": group}),
            ({"dst": 2, "group": group}, {"src": 1, "group": group, "device": torch.device("cpu")}),
        ]:
            if rank == 1:
                seen.append(library.send_object_list(["a", {"b": 1}], **to))
            elif rank == 2:
                seen.append((library.recv_object_list(got := [None, None], **origin), got))
        for wrong in ({}, {"dst": rank}, {"dst": 1, "group_dst": 1}):
            with pytest.raises(ValueError):
                library.send_object_list([1], **wrong)
        return seen

    def work(rank):
        group = dist.new_group([1, 2])
        assert outcomes(broadcast, rank, group) == outcomes(dist, rank, group)
        if rank:
            return send_object_list([filled(rank, SIZES[2])], 0)
        with pytest.raises(UserWarning, match="does not belong"):
            recv_object_list([None], 1, group)
        got = [[None], [None]]
        senders = [recv_object_list(each) for each in got]
        assert all(
            is_filled(t, sender, SIZES[2]) for (t,), sender in zip(got, senders, strict=True)
        )
        return sorted(senders)

    assert run_ranks(work, 3)[0] == [1, 2]


def test_a_list_of_another_length_is_an_error_and_the_next_message_is_right():
    def work(rank):
        if rank == 0:
            return [send_object_list(objects, 1) for objects in ([1, 2], [3])]
        with pytest.raises(ValueError, match="2 objects for a list of 1"):
            recv_object_list([None], 0)
        return recv_object_list(got := [None], 0), got

    assert run_ranks(work)[1] == (0, [3])


def test_a_dead_peer_is_named_and_the_others_still_talk():
    def work(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(BroadcastError, match="rank 1 is gone") as caught:
            recv_object_list([None], 1) if rank else send_object_list([filled(1, SIZES[2])], 1)
        recv_object_list(got := [None], 0) if rank else send_object_list(got := ["hello"], 2)
        return caught.value.rank, got

    assert run_ranks(work, 3) == [(1, ["hello"]), None, (1, ["hello"])]


@pytest.mark.parametrize("ending", [DeadlineError, KeyboardInterrupt])
def test_a_wait_ends_at_the_groups_timeout_or_on_ctrl_c(ending):
    def work(rank):
        group = dist.new_group()
        dist.barrier(group)
        if rank == 0:
            if ending is DeadlineError:
                gloo = private.backends_of(group)["cpu"]
                private.set_backend_timeout(gloo, datetime.timedelta(seconds=0.3))
            else:
                interrupt_soon()
            with pytest.raises(ending) as caught:
                recv_object_list([None], 1, group)
            assert ending is KeyboardInterrupt or caught.value.ranks == [1]
        dist.barrier()
        with pytest.raises(BroadcastError, match="rank 0 is gone" if rank else "out of use"):
            send_object_list([1], 1 - rank, group)
        return "done"

    assert run_ranks(work) == ["done"] * 2


def interrupt_soon():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)


@pytest.mark.skipif(not LOOPBACK, reason="gloo cannot be given an interface here")
@pytest.mark.parametrize("interfaces", ["lo", "lo,lo", "lo,lo,lo"])
def test_an_interrupted_send_never_arrives(interfaces):
    def work(rank, store):
        os.environ["GLOO_SOCKET_IFNAME"] = interfaces
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        if rank:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                send_object_list([filled(1, SIZES[2])], 0)
            return store.set("interrupted", "")
        store.wait(["interrupted"])
        with pytest.raises(BroadcastError, match="rank 1 is gone"):
            recv_object_list([None], 1)
        return "refused"

    assert run_ranks(work, init=False)[0] == "refused"


def test_an_interrupted_receive_from_any_rank_swallows_no_message():
    def work(rank, store):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        dist.barrier()
        if rank == 1:
            os._exit(0)
        if rank == 0:
            interrupt_soon()
            with pytest.raises(KeyboardInterrupt):
                recv_object_list([None])
            return store.set("interrupted", "")
        store.wait(["interrupted"])
        time.sleep(0.2)  # for the hang-up to arrive
        with pytest.raises(BroadcastError, match="rank 0 is gone"):
            send_object_list([1], 0)
        return "refused"

    assert run_ranks(work, 3, init=False)[2] == "refused"
