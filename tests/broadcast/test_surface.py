"""Each collective, from every rank and in every kind of group, on every route."""

import datetime
import gc
import os
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from broadcast.routes import SIZES, filled, is_filled, memory_files, run_cases, take

from safeproc import BroadcastError, broadcast
from safeproc.broadcast._channel import declare_world_of_one

from harness import run_ranks, wait_until


def any_rank_is_the_source_in_turn(on):
    for size in SIZES:
        for src in range(4):
            sent = {"tensor": filled(on.rank, size), "array": np.full(size, on.rank, np.uint8)}
            got = on.broadcast(sent, src)
            assert (got is sent) == (on.rank == src)
            assert is_filled(got["tensor"], src, size) and (got["array"] == src).all()
    assert [on.broadcast(on.rank * 1000 + n, n % 4) for n in range(100)] == [
        n % 4 * 1000 + n for n in range(100)
    ]
    assert on.broadcast(None if on.rank == 0 else "ignored") is None


def gathers_and_scatters(on):
    sizes = [SIZES[2], SIZES[0], SIZES[1], SIZES[2] + 1]
    parts = [filled(rank, size) for rank, size in enumerate(sizes)]

    def is_all(got):
        return [is_filled(t, rank, sizes[rank]) for rank, t in enumerate(got)] == [True] * 4

    assert is_all(on.all_gather(parts[on.rank]))
    assert on.all_gather(on.rank or parts[1].numpy().tolist()) == [[1] * 8, 1, 2, 3]
    for root in range(4):
        got = on.gather(parts[on.rank], root)
        assert is_all(got) if on.rank == root else got is None
        got = on.scatter(parts if on.rank == root else None, root)
        assert is_filled(got, on.rank, sizes[on.rank])
        assert on.scatter([(root, rank) for rank in range(4)], root) == (root, on.rank)


def a_subgroup_takes_global_ranks_or_its_own(on):
    group = dist.new_group([1, 2, 3])
    if on.rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            on.broadcast(1, 1, group)
        return
    for wrong in ({"src": 0}, {"group_src": 3}, {"src": 1, "group_src": 0}):
        with pytest.raises(ValueError, match="src"):
            on.broadcast(1, group=group, **wrong)
    for src in (1, 2, 3):
        assert is_filled(on.broadcast(filled(on.rank, SIZES[2]), src, group), src, SIZES[2])
        assert on.broadcast(on.rank, group=group, group_src=src - 1) == src
        assert is_filled(on.into(filled(on.rank, 9), src, group), src, 9)
    assert on.gather(on.rank, 3, group) == ([1, 2, 3] if on.rank == 3 else None)
    assert on.gather(on.rank, group=group, group_dst=0) == ([1, 2, 3] if on.rank == 1 else None)
    assert on.scatter(["a", "b", "c"], 2, group) == " abc"[on.rank]
    with pytest.raises(BroadcastError, match="rank 2 could not") as caught:
        on.broadcast(threading.Lock(), 2, group)
    assert caught.value.rank == 2


def a_wrong_argument_fails_before_any_traffic(on):
    if on.rank == 1:
        for kind, text, options in [
            (ValueError, "src=4", {"src": 4}),
            (ValueError, "src=-1", {"src": -1}),
            (TypeError, "integer", {"src": 1.0}),
            (TypeError, "process group", {"group": "gloo"}),
            (ValueError, "transport", {"transport": "tcp"}),
            (ValueError, "device", {"device": "cuda:99"}),
            (TypeError, "timeout", {"timeout": "1"}),
            (ValueError, "NaN", {"timeout": float("nan")}),
        ]:
            with pytest.raises(kind, match=text):
                on.broadcast(0, **options)
        with pytest.raises(ValueError, match="bucket_bytes"):
            on.into({}, bucket_bytes=0)
    for timeout in (float("inf"), datetime.timedelta(minutes=1)):
        assert on.broadcast(on.rank, np.int64(2), timeout=timeout) == 2


def torchs_own_calls_go_on_in_between(on):
    for step in range(3):
        total = torch.tensor(on.broadcast(step))
        dist.all_reduce(total)
        assert total == 4 * step
        if on.rank == 0:
            dist.send(total, 1)
        elif on.rank == 1:
            assert dist.recv(total) == 0


@pytest.mark.slow
def test_every_collective(route):
    cases = [
        any_rank_is_the_source_in_turn,
        gathers_and_scatters,
        a_subgroup_takes_global_ranks_or_its_own,
        a_wrong_argument_fails_before_any_traffic,
        torchs_own_calls_go_on_in_between,
    ]
    assert run_cases(route, [*cases, lambda on: "done"]) == ["done"] * 4


def holdings():
    with open("/proc/self/maps") as maps:
        mapped = [line for line in maps if "safeproc-broadcast" in line]
    return len(os.listdir("/proc/self/fd")), threading.active_count(), mapped


@pytest.mark.slow
def test_groups_come_and_go_and_release_what_they_held(route):
    def work(rank, store):
        on = take(route, rank)

        def use(group):
            for size in SIZES:
                got = on.broadcast(filled(rank, size), 1, group)
                assert is_filled(got, 1, size)
            assert on.all_gather(rank, group) == [0, 1, 2]
            return got

        def default_group(name):
            options = {"store": dist.PrefixStore(name, store), "rank": rank, "world_size": 3}
            dist.init_process_group("gloo", **options)

        before = holdings()
        with pytest.raises(ValueError, match="no default process group"):
            on.broadcast(1)
        use(dist.ProcessGroupGloo(dist.PrefixStore("alone", store), rank, 3))
        for name in "ab":
            default_group(name)
            results = use(None), use(dist.new_group())
            dist.destroy_process_group()
            assert all(is_filled(result, 1, SIZES[2]) for result in results)
            del results
            wait_until(lambda: holdings() == before)

        default_group("held")
        use(group := dist.group.WORLD)
        dist.destroy_process_group()
        assert not memory_files()
        with pytest.raises(BroadcastError, match="left the group"):
            use(group)
        del group
        gc.collect()
        return wait_until(lambda: holdings() == before)

    assert run_ranks(work, 3, init=False) == [True] * 3


def test_a_trainer_reaches_engines_that_have_a_world_of_their_own(route):
    """The group is made as RL frameworks make it, beside two unrelated default groups."""

    def work(rank, store):
        on, c10d = take(route, rank), dist.distributed_c10d
        world = {"rank": max(rank - 1, 0), "world_size": 2 if rank else 1}
        dist.init_process_group("gloo", store=dist.PrefixStore(str(rank > 0), store), **world)
        group, _ = c10d._new_process_group_helper(
            3, rank, [], dist.Backend("gloo"), store, "update", timeout=datetime.timedelta(0, 60)
        )
        c10d._world.pg_group_ranks[group] = {n: n for n in range(3)}
        return on.into(filled(rank + 5, 2), 0, group).tolist(), on.broadcast(rank, 2, group)

    assert run_ranks(work, 3, init=False) == [([5, 5], 2)] * 3


def test_a_world_of_one():
    def alone():
        sent = [torch.ones(2)]
        assert broadcast.broadcast_object(sent) is broadcast.broadcast_into(sent) is sent
        assert broadcast.all_gather_object(1) == broadcast.gather_object(1) == [1]
        assert broadcast.scatter_object([1], transport="shm") == 1
        for wrong in (
            lambda: broadcast.broadcast_object(1, 1),
            lambda: broadcast.broadcast_object(1, transport="tcp"),
            lambda: broadcast.scatter_object([1, 2]),
            lambda: broadcast.broadcast_into(["text"]),
        ):
            with pytest.raises((ValueError, TypeError)):
                wrong()
        return broadcast.auto_transport(), memory_files()

    def work(rank, store):
        declare_world_of_one(True)
        with_no_group = alone()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        return with_no_group, alone()

    assert run_ranks(work, 1, init=False) == [(("shm", []),) * 2]


def test_the_drop_ins_behave_as_the_originals():
    def work(rank):
        group = dist.new_group([1, 2])

        def outcome(function, **options):
            objects = [rank, {"tensor": torch.full((2,), rank)}, None]
            own = objects[1]
            try:
                returned = function(objects, **options)
            except (ValueError, UserWarning) as error:
                return type(error)
            return returned, repr(objects), objects[1] is own

        calls = [{}, {"src": 2}, {"group_src": 1}, {"src": 1, "device": torch.device("cpu")}]
        calls += [{"src": 0, "group_src": 0}]
        if rank == 0:  # some releases of torch raise before they come to this warning
            assert outcome(broadcast.broadcast_object_list, group=group, src=1) is UserWarning
        else:
            calls += [{"group": group, "group_src": 1}]
            calls += [{"group": group, "src": 2}, {"group": group, "src": 0}, {"group": group}]
        for options in calls:
            ours = outcome(broadcast.broadcast_object_list, **options)
            assert ours == outcome(dist.broadcast_object_list, **options), options

        if rank:
            with pytest.raises(ValueError, match="2 objects for a list of 1"):
                broadcast.broadcast_object_list([None])
            assert broadcast.broadcast_pyobj([rank], rank, group, src=2) == [2]
        else:
            broadcast.broadcast_object_list([1, 2])
        return broadcast.broadcast_pyobj([] if rank == 0 else None, rank, force_cpu_device=False)

    assert run_ranks(work, 3) == [[]] * 3
