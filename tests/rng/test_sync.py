import datetime
import os
import pickle
import time

import pytest
import torch
import torch.distributed as dist

import safeproc
from safeproc import rng

from harness import run_ranks


def verdict(*arguments):
    try:
        return rng.assert_in_sync(*arguments)
    except (safeproc.SafeprocError, ValueError) as error:
        return error


def test_a_grid_of_replicas_and_tensor_parallel_ranks():
    def work(rank):
        replica = rank // 2
        groups = dist.new_group([0, 1]), dist.new_group([2, 3])
        draws = []
        for seed in (0, 1):
            shared = rng.generator(seed, "replica", replica)
            torch.rand(rank)  # a rank's own draws do not move the shared stream
            draws.append(torch.rand(4, generator=shared).tolist())
            rng.assert_in_sync(shared, groups[replica])
        everywhere = rng.generator(0)
        if rank == 3:
            torch.rand(1, generator=shared)
        if rank == 0:
            torch.rand(1, generator=everywhere)
        with torch.device("meta"):
            minority = verdict(everywhere)
        return (
            draws,
            verdict(shared, groups[replica]),
            minority,
            verdict(shared, groups[1 - replica]),
        )

    draws, in_pairs, in_world, as_outsider = zip(*run_ranks(work, 4), strict=True)
    assert draws[0] == draws[1] and draws[2] == draws[3]
    assert len({tuple(row) for row in draws[0] + draws[2]}) == 4  # seed + replica would give 3
    assert draws[2][1] == torch.rand(4, generator=rng.generator(1, "replica", 1)).tolist()

    assert in_pairs[:2] == (None, None)
    for error in in_pairs[2:]:
        assert isinstance(error, rng.OutOfSyncError)
        assert error.ranks == [3]
        assert "rank 3 diverged from that of rank 2" in str(error)
    for error in in_world:
        assert error.ranks == [0]
        assert "rank 0 diverged from that of ranks 1, 2, 3" in str(error)
    assert all("not a member" in str(error) for error in as_outsider)


def test_a_standalone_group_and_a_rank_that_never_calls():
    def work(rank, store):
        group = dist.ProcessGroupGloo(store, rank, 2, datetime.timedelta(seconds=30))
        results = [verdict(rng.generator(0), group), verdict(rng.generator(rank), group).ranks]
        group.barrier().wait()
        group._set_default_timeout(datetime.timedelta(seconds=0.3))
        if rank == 1:
            store.wait(["done"])
            return results
        results.append(verdict(rng.generator(0), group))
        store.set("done", "")
        return results

    (same, diverged, late), other = run_ranks(work, init=False)
    assert [same, diverged] == other == [None, [1]]
    assert isinstance(late, safeproc.DeadlineError)
    assert late.ranks == [1]


def test_a_rank_that_died():
    def work(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(0.1)
            os._exit(1)
        return verdict(rng.generator(0))

    error, _ = run_ranks(work)
    assert isinstance(error, safeproc.BroadcastError)
    assert error.rank == 1


def test_one_process_is_in_sync_and_arguments_are_checked():
    stream = rng.generator(0)
    rng.assert_in_sync(stream)
    assert torch.equal(stream.get_state(), rng.generator(0).get_state())
    with pytest.raises(TypeError, match="must be a process group"):
        rng.assert_in_sync(stream, [0, 1])
    with pytest.raises(TypeError, match=r"torch\.Generator"):
        rng.assert_in_sync("cpu")


def test_the_error_survives_pickling():
    assert pickle.loads(pickle.dumps(rng.OutOfSyncError("text", [1]))).ranks == [1]
