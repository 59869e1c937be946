"""Where memory cannot be shared, all ranks agree on the group. Where it can, one copy crosses."""

import os
import resource

import psutil
import pytest
import torch
import torch.distributed as dist
from broadcast import hosts
from broadcast.routes import SIZES, filled, is_filled, memory_files, run_cases, shared_bytes, take

from safeproc import BroadcastError
from safeproc.broadcast import auto_transport, broadcast_object

from harness import become_another_user, run_ranks


def all_collectives_work(on):
    ranks = range(dist.get_world_size())
    for size in SIZES:
        for src in ranks:
            assert is_filled(on.broadcast(filled(on.rank, size), src), src, size)
            assert is_filled(on.into(filled(on.rank, size), src), src, size)
            assert is_filled(on.scatter([filled(r, size) for r in ranks], src), on.rank, size)
        assert all(map(is_filled, on.all_gather(filled(on.rank, size)), ranks, [size] * len(ranks)))


@pytest.mark.parametrize("route", ["shm", "hosts", "mixed"])
def test_a_payload_needs_no_larger_file(route):
    def case(on):
        if on.rank in (1, 2):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        all_collectives_work(on)
        return True

    assert run_cases(route, [case]) == [True] * 4


@pytest.mark.parametrize(("obstacle", "first"), [("no room", 0), ("cannot attach", 1)])
def test_one_rank_that_cannot_share_takes_all_to_the_group(obstacle, first):
    def work(rank):
        broadcast_object(transport="group")
        if obstacle == "no room":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        elif rank == 1:  # descriptors to offer memory and to open the leader's, but not to map it
            spare = [os.dup(0) for _ in range(2)]
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare) + 1,) * 2)
            for fd in spare:
                os.close(fd)
        with pytest.raises(BroadcastError, match=rf"all share memory \(rank {first}: OSError"):
            broadcast_object(transport="shm")
        all_collectives_work(take("shm", rank))
        return auto_transport(), memory_files()

    assert run_ranks(work, 3) == [("group", [])] * 3


def test_two_users_agree_on_the_group(two_users):
    def work(rank):
        take("gloo", rank).into(filled(1, 1))  # so that what it needs is imported
        assert rank == 0 or become_another_user()
        all_collectives_work(take("shm", rank))
        return auto_transport(), memory_files()

    assert run_ranks(work) == [("group", [])] * 2


def test_another_user_cannot_attach(two_users):
    def work(rank):
        assert auto_transport() == "shm"
        paths = [f"/proc/{os.getpid()}/fd/{path.name}" for path in memory_files()]
        assert [os.stat(path).st_mode & 0o077 for path in paths] == [0]
        theirs = broadcast_object(paths)[0]
        if rank:
            os.close(os.open(theirs, os.O_RDONLY))
            assert become_another_user()
            with pytest.raises(PermissionError):
                os.open(theirs, os.O_RDONLY)
        return "done"

    assert run_ranks(work) == ["done"] * 2


def test_one_copy_crosses_to_each_host():
    hosts.need_two_hosts()
    size = 8 << 20

    def copies(action):
        """How many payloads crossed the link, and how many went through this host's loopback."""

        def count():
            dist.barrier()
            counters = psutil.net_io_counters(pernic=True)
            dist.barrier()
            link = counters[hosts.INTERFACE]
            return torch.tensor([link.bytes_sent + link.bytes_recv, counters["lo"].bytes_sent])

        before = count()
        action()
        return ((count() - before) / size).round().tolist()

    def work(rank, store):
        hosts.move_to_host(rank, store)
        os.environ["GLOO_SOCKET_IFNAME"] = hosts.INTERFACE
        dist.init_process_group("gloo", store=store, rank=rank, world_size=5)
        on, tensor = take("shm", rank), filled(rank, size)
        assert auto_transport() == "shm+group"
        with pytest.raises(BroadcastError, match="different hosts"):
            broadcast_object(transport="shm")
        for src in (0, 1, 4):
            assert copies(lambda src=src: on.broadcast(tensor, src)) == [1, 0]
        assert copies(lambda: on.into(tensor, 1)) == [1, 0] and is_filled(tensor, 1, size)
        assert copies(lambda: on.broadcast(filled(1, 9 * size)[::9], 3)) == [1, 0]
        assert copies(lambda: on.gather(tensor, 3)) == [2, 0]
        assert copies(lambda: dist.broadcast(tensor, 0))[0] > 1  # the control
        all_collectives_work(on)
        return "done"

    assert run_ranks(work, 5, init=False) == ["done"] * 5


def test_a_rank_that_is_alone_on_its_host_makes_no_copy():
    def case(on):
        idle = shared_bytes()
        on.broadcast(filled(1, SIZES[2]), 0), on.broadcast(filled(1, SIZES[2]), 2)
        return shared_bytes() - idle

    assert run_cases("hosts", [case], 3)[2] == 0
