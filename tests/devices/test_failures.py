"""A death or a deadline on the way between devices frees the survivors, and names the rank."""

import os
import signal
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist
from devices.groups import module_of, on_devices

from safeproc import BroadcastError, DeadlineError, broadcast
from safeproc.broadcast import _device_job
from safeproc.broadcast._roll_call import RollCall
from safeproc.broadcast._transport import Members

from harness import wait_until
from probes import strike

FAULTS = {"death": lambda: strike("SIGKILL"), "stall": lambda: time.sleep(3600)}


def at_next_launch(action):
    _device_job.Job.launch = lambda *_: action()


def share(how, device, **options):
    tensor = torch.ones(8 << 20, device=device)
    if how == "object":
        return broadcast.broadcast_object(tensor, 1, **options)
    send = dist.get_rank() == 1
    return (broadcast.send_weights if send else broadcast.receive_weights)({"w": tensor}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "how", "fault", "is_first"),
    [
        ("mixed", "object", "death", False),
        ("mixed", "weights", "stall", False),
        ("mixed", "object", "stall", True),
        ("device", "weights", "death", False),
        ("device", "object", "death", True),
    ],
)
def test_a_fault_in_a_transfer(kind, group, how, fault, is_first):
    def work(rank, device):
        if not is_first:
            share(how, device)
        if rank == 1:
            at_next_launch(FAULTS[fault])
        timeout = 3 if is_first or fault == "stall" else 60
        with pytest.raises((BroadcastError, DeadlineError)) as raised:
            share(how, device, timeout=timeout)
        with pytest.raises(BroadcastError, match="out of use"):
            share(how, device)
        if not is_first:  # nothing can call off the making of a communicator
            module_of(kind).synchronize()
            dist.destroy_process_group()
        return getattr(raised.value, "ranks", None) or [raised.value.rank]

    assert on_devices(kind, group, work)[0] == [1]


def test_a_death_between_transfers_aborts_too(toy):
    def work(rank, device):
        share("object", device)
        if rank == 1:
            strike("SIGKILL")
        with pytest.raises(BroadcastError, match="rank 1 is gone"):
            share("object", device)
        return dist.group.WORLD.is_aborted

    assert on_devices(toy, "mixed", work) == [True, None]


def test_a_communicator_that_is_made_too_late_writes_nothing(toy):
    def work(rank, device):
        group, weights = dist.group.WORLD, {"w": torch.full([1 << 19], rank, device=device)}
        broadcast.broadcast_object(1)
        store, gave_up = group.store, threading.Event()
        group.store = types.SimpleNamespace(
            set=lambda *args: (gave_up.wait(), store.set(*args)), check=store.check
        )
        with pytest.raises((DeadlineError, BroadcastError)):
            (broadcast.send_weights if rank else broadcast.receive_weights)(weights, timeout=0.5)
        gave_up.set()
        wait_until(lambda: group.works and group.works[0].is_completed())
        return group.sizes, weights["w"].cpu().unique().tolist()

    assert on_devices(toy, "mixed", work) == [([1], [0]), ([1], [1])]


def test_without_an_abort_the_group_cannot_be_destroyed(toy):
    def work(rank, device):
        tensor = torch.ones(2, device=device)
        for _ in range(2 - rank):
            dist.group.WORLD.broadcast([tensor], dist.BroadcastOptions())
        (thread := threading.Thread(target=dist.group.WORLD.shutdown, daemon=True)).start()
        thread.join(1)
        return thread.is_alive()

    assert on_devices(toy, "mixed", work) == [True, False]


@pytest.mark.slow
def test_a_frozen_rank_is_named(toy):
    def work(rank, device):
        pids = broadcast.all_gather_object(os.getpid())
        share("object", device)
        if rank == 2:
            dist.group.WORLD.before_each = lambda: strike("SIGSTOP")
        with pytest.raises(DeadlineError) as raised:
            share("object", device, timeout=1)
        if rank == 0:
            time.sleep(1)
            os.kill(pids[2], signal.SIGKILL)
        return raised.value.ranks

    assert on_devices(toy, "mixed", work, 3) == [[2], [2], None]


@pytest.mark.slow
def test_a_group_with_no_cpu_backend_names_who_is_late(kind):
    def work(rank, device):
        store = dist.group.WORLD.get_group_store()
        broadcast.broadcast_object(1, transport="group")
        if rank == 1:
            store.wait(["gave up"])
        with pytest.raises((DeadlineError, BroadcastError)) as raised:
            for _ in range(2):  # what the others had sent may still complete the first
                broadcast.broadcast_object(2, transport="group", timeout=1 + 10 * rank)
        store.set("gave up", "")
        return type(raised.value), getattr(raised.value, "ranks", None)

    late = DeadlineError, [1]
    assert on_devices(kind, "device", work, 3) == [late, (BroadcastError, None), late]


def test_a_rank_that_fails_in_a_transfer_is_named_by_all(toy):
    def work(rank, device):
        if rank == 1:
            at_next_launch(lambda: strike("exception"))
        with pytest.raises(BroadcastError, match=r"rank 1 failed .*on purpose"):
            share("object", device)

    assert on_devices(toy, "mixed", work) == ["done"] * 2


def test_a_death_between_two_ranks(toy):
    def work(rank, device):
        if rank == 1:
            at_next_launch(FAULTS["death"])
            broadcast.send_object_list([torch.ones(2, device=device)], 0)
        with pytest.raises(BroadcastError, match="rank 1 is gone"):
            broadcast.recv_object_list([None], 1)
        dist.destroy_process_group()

    assert on_devices(toy, "mixed", work) == ["done", None]


def test_two_ranks_on_one_device_get_a_clear_error(kind):
    def work(rank, device):
        with pytest.raises(BroadcastError, match=r"ranks \[0, 1\] share a GPU"):
            share("object", device)
        return broadcast.broadcast_object(rank + 1)

    assert on_devices(kind, "mixed", work, share=True) == [1, 1]


def test_a_group_with_no_store_holds_no_roll_call_and_prints_no_error():
    group = dist.ProcessGroup(0, 2)
    assert RollCall(Members(0, [0, 1], lambda: group, lambda: 60), 1).ask("lost") is None
