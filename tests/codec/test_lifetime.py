"""Nothing that happens to a tensor's memory changes its frames, or crashes their reader."""

import pickle

import pytest
import torch
import torch.distributed as dist
from codec.kinds import Box, no_notices

from safeproc import BroadcastError, broadcast
from safeproc.codec import decode, encode

from harness import run_ranks

SIZE = 1 << 24  # so large that freed memory is unmapped
CHANGES = {
    "data": lambda t: setattr(t, "data", torch.zeros(1)),
    "set_": lambda t: t.set_(torch.zeros(1)),
    "resize_": lambda t: t.resize_(2 * SIZE),
    "freed": lambda t: t.untyped_storage().resize_(0),
    "shared": lambda t: t.share_memory_(),
    "swapped": lambda t: torch.utils.swap_tensors(t, torch.zeros(1)),
    "written": lambda t: t.zero_(),
}


def alone(check):
    """A crash gives None."""
    return run_ranks(lambda rank, store: check() or "passed", 1, init=False) == ["passed"]


@pytest.mark.parametrize("allow_pickle", [True, False])
def test_frames_outlive_any_change_to_their_tensor(allow_pickle):
    def check():
        for name, change in CHANGES.items():
            frames = encode(tensor := torch.ones(SIZE), allow_pickle=allow_pickle)
            change(tensor)
            torch.full((SIZE,), 2.0)
            assert decode(frames).eq(1).all(), name

    assert alone(check)


def test_a_reducer_may_change_a_tensor_that_came_before_it():
    class Meddler:
        def __init__(self, change, tensor):
            self.change, self.tensor = change, tensor

        def __reduce__(self):
            self.change(self.tensor)
            self.other = torch.full((SIZE,), 2.0)
            return int, ()

    def check():
        for name in ("data", "set_", "resize_", "shared"):
            tensor = torch.ones(SIZE)
            assert decode(encode([tensor, Meddler(CHANGES[name], tensor)]))[0].eq(1).all(), name
        with pytest.raises(ValueError, match="storage was resized to 0"):
            encode([tensor := torch.ones(SIZE), Meddler(CHANGES["freed"], tensor)])

    assert alone(check)


@pytest.mark.parametrize("left", [0, 64, 4 * SIZE - 1])
def test_a_tensor_larger_than_its_storage_is_refused(left):
    def check():
        base = torch.ones(SIZE)
        views = [base, base[-9:], base.view(4096, -1).T, base[1::2], base[-1].expand(3)]
        views += [torch.nn.Parameter(base), base.view(torch.complex64).conj()]
        base.untyped_storage().resize_(left)
        for view in views:
            for allow_pickle in (True, False):
                with pytest.raises(ValueError, match=f"storage was resized to {left}"):
                    encode(view, allow_pickle=allow_pickle)

    assert alone(check)


def test_control_torch_crashes_on_such_a_tensor_or_reads_other_memory():
    def check():
        (tensor := torch.ones(SIZE)).untyped_storage().resize_(64)
        return not torch.empty(SIZE).copy_(tensor).eq(1).all()

    assert not alone(check)


def test_a_dtensor_is_refused_where_it_would_pass_for_another_ranks():
    def work(rank):
        with no_notices():
            from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        whole, mesh = torch.arange(8.0), init_device_mesh("cpu", (2,))
        sharded = DTensor.from_local(whole.chunk(2)[rank].clone(), mesh, [Shard(0)])
        for obj in (sharded, Box(torch.nn.Parameter(sharded)), mesh):
            for call in (broadcast.broadcast_object, broadcast.all_gather_object):
                with pytest.raises(BroadcastError, match=r"belongs to its rank; send full_tensor"):
                    call(obj)
        stored = broadcast.all_gather_object([bytes(frame) for frame in encode(sharded)])
        assert torch.equal(decode(stored[rank]).full_tensor(), whole)
        with pytest.raises(pickle.UnpicklingError, match=f"of rank {1 - rank} cannot be used"):
            decode(stored[1 - rank])
        dist.broadcast_object_list(box := [sharded])  # the control
        return box[0].full_tensor().tolist()

    assert run_ranks(work)[1] == [0, 1, 2, 3] * 2


@pytest.mark.slow
def test_the_result_of_a_collective_that_is_under_way_is_waited_for():
    def work(rank, store):
        with no_notices():
            from torch.distributed._functional_collectives import all_reduce

        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        if rank:
            store.wait(["begun"])
        pending = all_reduce(torch.ones(1 << 20), "sum", dist.group.WORLD)
        store.set("begun", "")
        return decode(encode(pending)).min().item(), pending.wait().min().item()

    assert run_ranks(work, init=False) == [(2, 2)] * 2
