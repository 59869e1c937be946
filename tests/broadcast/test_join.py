import errno
import multiprocessing.connection
import os
import signal
import socket
import threading

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from broadcast import hosts

import safeproc
from safeproc import BroadcastError, DeadlineError, broadcast
from safeproc.broadcast import _rendezvous

from harness import run_ranks, wait_until


def free_address(host="127.0.0.1"):
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


@pytest.fixture(params=["tcp", "file"])
def address(request, tmp_path):
    return free_address() if request.param == "tcp" else f"file://{tmp_path}/my group"


def ranks_in(group):
    return broadcast.all_gather_object(group.rank(), group)


def test_a_group_beside_the_default_one_and_again_at_the_same_address(address, tmp_path):
    def work(rank):
        groups = [safeproc.join(f" {address} ", np.int64(2 - rank), 3) for _ in range(3)]
        dist.all_reduce(total := torch.ones(1), group=groups[0])
        return [*map(ranks_in, groups)], total.item(), groups[0].rank(), dist.get_rank()

    assert run_ranks(work, 3) == [([[0, 1, 2]] * 3, 3, 2 - rank, rank) for rank in range(3)]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("absent", [0, 2])
def test_those_that_did_not_come_are_named_and_a_second_try_works(address, absent):
    def work(rank):
        late = None
        if rank != absent:
            with pytest.raises(DeadlineError, match=rf"ranks \[{absent}\]") as caught:
                safeproc.join(address, rank, 4, timeout=1 + (rank % 3) / 4)
            late = caught.value.ranks
        dist.barrier()
        return late, ranks_in(safeproc.join(address, rank, 4))

    expected = [(None if rank == absent else [absent], [0, 1, 2, 3]) for rank in range(4)]
    assert run_ranks(work, 4) == expected


def test_a_member_that_died_while_it_waited_is_replaced(address):
    def work(rank, store):
        if rank == 3:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
            store.set("doomed", str(os.getpid()))
            safeproc.join(address, 1, 3)
        if rank:
            doomed = int(store.get("doomed"))
            wait_until(lambda: not psutil.pid_exists(doomed))
        return ranks_in(safeproc.join(address, rank, 3))

    assert run_ranks(work, 4, init=False) == [[0, 1, 2]] * 3 + [None]


def test_a_wrong_size_or_a_taken_rank_is_refused_and_the_others_go_on(address):
    def work(rank, store):
        if rank == 2:
            with pytest.raises(BroadcastError, match=r"world_size at .* on rank"):
                safeproc.join(address, 2, 4)
            with pytest.raises(BroadcastError, match="another process"):
                safeproc.join(address, 0, 3)
        return ranks_in(safeproc.join(address, rank, 3))

    assert run_ranks(work, 3, init=False) == [[0, 1, 2]] * 3


def test_it_listens_only_at_the_address_and_a_stranger_does_no_harm():
    address = free_address("127.0.0.9")

    def listening():
        sockets = psutil.Process().net_connections()
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def work(rank, store):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        if rank:
            place = "127.0.0.9", int(address.rpartition(":")[2])
            wait_until(lambda: (s := socket.socket()).connect_ex(place) == (s.close() or 0))
            with socket.create_connection(place) as stranger:
                stranger.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                assert multiprocessing.connection.wait([stranger], 10)
        group = safeproc.join(address, rank, 2)
        return ranks_in(group), listening()

    ours, theirs = run_ranks(work, init=False)
    assert ours == ([0, 1], {"127.0.0.9"}) and all(ip.startswith("127.") for ip in theirs[1])


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_a_trainer_on_one_host_updates_an_engine_on_another(scheme, tmp_path):
    hosts.need_two_hosts()
    address = f"tcp://{hosts.ADDRESSES[0]}:29500" if scheme == "tcp" else f"file://{tmp_path}/a"
    whole = torch.arange(600_000.0).view(1000, 600)

    def work(rank, store):
        hosts.name_host(hosts.ADDRESSES[hosts.move_to_host(rank, store)])
        group = safeproc.join(address, rank, 4)
        assert broadcast.auto_transport(group) == "shm+group"
        if rank < 2:
            rows = broadcast.Shard(whole.chunk(2)[rank], whole.shape, (500 * rank, 0))
            broadcast.send_weights({"weight": rows}, group)
            return None
        half = torch.zeros(1000, 300)
        columns = broadcast.Shard(half, whole.shape, (0, 300 * (rank - 2)))
        broadcast.receive_weights({"weight": columns}, group)
        return half

    assert torch.cat(run_ranks(work, 4, init=False)[2:], 1).equal(whole)


def test_a_file_in_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"folder of file://.*/missing/a does not exist"):
        safeproc.join(f"file://{tmp_path}/missing/a", 0, 2)


def test_all_are_told_why_rank_0_cannot_listen_on_one_host(tmp_path):
    def work(rank, store):
        def refuse(*_):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

        _rendezvous.new_listener = refuse
        with pytest.raises(BroadcastError, match=r"rank 0 cannot listen.*open files$"):
            safeproc.join(f"file://{tmp_path}/a", rank, 2, timeout=30)
        return "told"

    assert run_ranks(work, 2, init=False) == ["told"] * 2


@pytest.mark.parametrize("name", ["127.0.1.1", "nowhere.invalid"])
def test_all_are_told_if_other_hosts_cannot_reach_rank_0_by_its_name(name, tmp_path):
    hosts.need_two_hosts()

    def work(rank, store):
        hosts.name_host("other" if hosts.move_to_host(rank, store) else name)
        with pytest.raises(BroadcastError, match=f"host name, '{name}'.*tcp://host:port"):
            safeproc.join(f"file://{tmp_path}/a", rank, 3, timeout=30)
        return "told"

    assert run_ranks(work, 3, init=False) == ["told"] * 3


def test_a_member_that_has_connected_to_itself_leaves_the_port_to_rank_0():
    address = free_address()

    def work(rank, store):
        def connect_from_the_same_port(place, seconds):
            socket.create_connection = usual
            link = usual(place, seconds, source_address=place)
            threading.Timer(0.2, store.set, ("connected", "")).start()
            return link

        usual = socket.create_connection
        if rank:
            socket.create_connection = connect_from_the_same_port
        else:
            store.wait(["connected"])
        return ranks_in(safeproc.join(address, rank, 2, timeout=20))

    assert run_ranks(work, init=False) == [[0, 1]] * 2


def test_later_calls_do_not_inherit_the_timeout_of_the_join(address):
    def work(rank, store):
        group = safeproc.join(address, rank, 2, timeout=30)
        return broadcast._channel_of(group).members.timeout()

    assert run_ranks(work, init=False) == [dist.default_pg_timeout.total_seconds()] * 2


@pytest.mark.parametrize(
    "wrong", ["localhost:1", "tcp://localhost", "tcp://0.0.0.0:1", "tcp://a:b", "env://", "file://"]
)
def test_a_wrong_address_says_what_is_right(wrong):
    with pytest.raises(ValueError, match="tcp://host:port"):
        safeproc.join(wrong, 1, 2)
    with pytest.raises(ValueError, match="rank 2 does not fit"):
        safeproc.join(free_address(), 2, 2)
