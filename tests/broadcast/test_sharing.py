"""Where memory cannot be shared, all ranks agree on the group. Where it can, one copy crosses."""

import ctypes
import os
import resource
import shutil
import subprocess

import psutil
import pytest
import torch
import torch.distributed as dist
from broadcast.routes import SIZES, filled, is_filled, memory_files, run_cases, shared_bytes, take

from safeproc import BroadcastError
from safeproc.broadcast import auto_transport, broadcast_object

from harness import become_another_user, run_ranks, wait_until

CLONE_NEWNET = 0x40000000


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


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True).stdout


def has_namespaces(*_):
    """Tried in a process that is thrown away."""
    if not shutil.which("ip") or ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return False
    return not subprocess.run(["ip", "link", "add", "type", "veth"], capture_output=True).returncode


def test_one_copy_crosses_to_each_host():
    """Ranks 0 and 1 are in one network namespace, 2 to 4 in another, and a veth pair joins them."""
    if run_ranks(has_namespaces, 1, init=False) != [True]:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    size = 8 << 20

    def join_host(rank, store):
        libc, host, first = ctypes.CDLL(None), int(rank >= 2), 2 * (rank >= 2)
        if rank == first:
            assert libc.unshare(CLONE_NEWNET) == 0
            store.set(f"made {host}", str(os.getpid()))
            if host == 0:
                ip(f"link add wire type veth peer name wire netns {int(store.get('made 1'))}")
                store.set("wired", "")
            store.wait(["wired"])
            for command in (f"addr add 10.0.0.{host + 1}/24 dev wire", "link set wire up"):
                ip(command)
            ip("link set lo up")
            store.set(f"up {host}", "")
        store.wait(["up 0", "up 1"])
        with open(f"/proc/{int(store.get(f'made {host}'))}/ns/net") as namespace:
            assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0
        wait_until(lambda: b"state UP" in ip("link show wire"))
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"
        dist.init_process_group("gloo", store=store, rank=rank, world_size=5)

    def copies(action):
        """How many payloads crossed the wire, and how many went through this host's loopback."""

        def count():
            dist.barrier()
            counters = psutil.net_io_counters(pernic=True)
            dist.barrier()
            wire = counters["wire"].bytes_sent + counters["wire"].bytes_recv
            return torch.tensor([wire, counters["lo"].bytes_sent])

        before = count()
        action()
        return ((count() - before) / size).round().tolist()

    def work(rank, store):
        join_host(rank, store)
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
