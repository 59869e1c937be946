"""Weight updates in place."""

import contextlib

import numpy as np
import pytest
import torch
from broadcast.routes import SIZES, filled, is_filled, run_cases, shared_bytes
from codec.kinds import UNQUANTIZED, Wrapper, all_bytes, assert_same, ramp
from torch.utils._python_dispatch import TorchDispatchMode

from safeproc import BroadcastError
from safeproc.broadcast._device_job import Job


def model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(
        torch.nn.Linear(40, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 40)
    )
    layers[2].weight = layers[0].weight
    layers[1].num_batches_tracked += seed
    return layers.bfloat16()


def a_module_or_its_state_dict(on):
    for src, bucket_bytes in enumerate([1 << 30, 1001, 3200, 64 << 10]):
        ours = model(on.rank)
        addresses = [tensor.data_ptr() for tensor in ours.state_dict().values()]
        # Only the source's bucket size counts, and the order of the names does not.
        tree = ours if on.rank % 2 else dict(reversed(ours.state_dict().items()))
        assert on.into(tree, src, bucket_bytes=bucket_bytes if on.rank == src else 1) is tree
        assert_same(ours.state_dict(), model(src).state_dict())
        assert addresses == [tensor.data_ptr() for tensor in ours.state_dict().values()]


def every_dtype_dense_or_strided(on):
    def tree(step, source):
        wide = {d: all_bytes(torch.uint8).repeat_interleave(d.itemsize) for d in UNQUANTIZED}
        return {str(d): (raw * source).view(d)[::step] for d, raw in wide.items()}

    for step in (1, 3):
        assert_same(on.into(tree(step, on.rank == 1), 1), tree(step, True))


def views_on_either_side(on):
    waves = torch.complex(ramp(3), ramp(3))
    sent = [ramp(5, 4)[:, 1], ramp(2, 3).T, ramp(3).expand(2, 3), waves.conj(), ramp(3), ramp(1)[0]]
    matrix = torch.full((5, 3), -7.0)
    targets = [matrix[:, 1], torch.zeros(3, 2), torch.zeros(3, 2).T, (0 * waves).conj()]
    targets += [torch.zeros(3)._neg_view(), torch.tensor(0.0)]
    on.into([sent if on.rank == 0 else targets, torch.empty(0, 2)], bucket_bytes=7)
    if on.rank:
        assert_same(targets, sent)
        assert (matrix[:, ::2] == -7).all()


def large_tensors(on):
    sizes = [SIZES[2], 5, SIZES[1], SIZES[2] + 1]
    for bucket_bytes in (16 << 20, 2_500_000):
        tree = [filled(10 * on.rank + n, size) for n, size in enumerate(sizes)]
        if on.rank == 1:
            tree[0] = filled(1, 2 * sizes[0])[::2]
        on.into(tree, 3, bucket_bytes=bucket_bytes)
        assert all(is_filled(tensor, 30 + n, sizes[n]) for n, tensor in enumerate(tree))


def weights_that_are_tied_only_at_the_source(on):
    tree = [ramp(3)] * 2 if on.rank == 0 else [torch.zeros(3), torch.zeros(3)]
    assert_same(on.into(tree), [ramp(3), ramp(3)])


def weights_that_are_tied_only_at_a_receiver(on):
    tree = [torch.zeros(3)] * 2 if on.rank == 1 else [ramp(3), ramp(3) + 1]
    with pytest.raises(BroadcastError, match="0 and 1 differ here, but a receiver has them tied"):
        on.into(tree)
    assert on.rank != 1 or not tree[0].any()
    assert_same(on.into(tree if on.rank else [ramp(3), ramp(3)])[1], ramp(3))


def buckets_bound_what_is_staged(on):
    tensor = filled(on.rank, 6 << 20).view(2, 1024, -1).mT
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal largest
            made = function(*args, **kwargs or {})
            if (
                isinstance(made, torch.Tensor)
                and made.untyped_storage() is not tensor.untyped_storage()
            ):
                largest = max(largest, made.untyped_storage().nbytes())
            return made

    # A mode holds for one thread, and transfers on a device have their own.
    def run_watched(job, action, run=Job._run):
        with Watch():
            run(job, action)

    with Watch(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "_run", run_watched)
        on.into(tensor, bucket_bytes=1 << 20)
    assert not tensor.any() and 0 < largest < 3 << 20


def inference_tensors(on):
    with torch.inference_mode():
        tree = [filled(on.rank, 4), filled(on.rank, 8)[::2], filled(on.rank, 4)]
    assert all(is_filled(tensor, 2, 4) for tensor in on.into(tree, 2))


def autograd_sees_the_write(on):
    weight = torch.nn.Parameter(ramp(3))
    loss = (weight * weight).sum()
    on.into(weight)
    if on.rank:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def nothing_is_written_unless_all_ranks_match(on):
    class Computed(torch.nn.Module):
        def get_extra_state(self):
            return torch.zeros(4)

    (shrunk := torch.zeros(4)).untyped_storage().resize_(4)
    (freed := torch.zeros(4)).untyped_storage().resize_(0)
    for text, second in [
        (r"b is torch.float32 \[2, 2\], but torch.float32 \[4\]", {"b": torch.zeros(2, 2)}),
        ("b is torch.int32", {"b": torch.zeros(4, dtype=torch.int32)}),
        ("b is torch.bfloat16", {"b": torch.zeros(4).bfloat16()}),
        ("b is missing.*c is torch.float32", {"c": torch.zeros(4)}),
        ("b is a ndarray", {"b": np.zeros(4)}),
        ("b has no memory", {"b": freed}),
        ("b has no memory", {"b": shrunk}),
        ("b is expanded", {"b": torch.zeros(1).expand(4)}),
        ("b is not a dense tensor", {"b": torch.zeros(4, device="meta")}),
        ("b is not a dense tensor", {"b": Wrapper(torch.zeros(4))}),
        ("two tensors have the name b.0", {"b": [torch.zeros(4)], "b.0": torch.zeros(4)}),
        ("_extra_state is not in the module's own memory", {"b": Computed()}),
    ]:
        tree = {"a": filled(on.rank, 4), **(second if on.rank == 3 else {"b": torch.zeros(4)})}
        with pytest.raises(BroadcastError, match=f"rank 3 .*{text}") as caught:
            on.into(tree)
        assert caught.value.rank == 3 and is_filled(tree["a"], on.rank, 4)


def wrappers_at_any_depth(on):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    alone = [torch.distributed.new_group([rank]) for rank in range(4)][on.rank]
    ours = model(on.rank)
    tree = torch.nn.Sequential(*ours)
    if on.rank == 0:
        tree[0], tree[1] = checkpoint_wrapper(tree[0]), torch.nn.DataParallel(tree[1])
    elif on.rank < 3:
        tree = torch.nn.parallel.DistributedDataParallel(tree, process_group=alone)
        tree = tree.state_dict() if on.rank == 2 else torch.nn.ModuleDict({"_orig_mod": tree})
    on.into(tree)
    assert_same(ours.state_dict(), model(0).state_dict())


def buffers_that_are_not_in_the_state_dict(on):
    module = torch.nn.Module()
    module.register_buffer("same", ramp(40, 500), persistent=False)
    module.register_buffer("angles", ramp(4), persistent=False)
    on.into(module)  # here, a warning would be an error
    module.angles += on.rank % 2
    with pytest.warns(match=": angles\\. ") if on.rank % 2 else contextlib.nullcontext():
        on.into(module)
    assert_same(module.angles, ramp(4) + on.rank % 2)


def the_shared_memory_is_one_ring(on):
    tensor = on.into(filled(on.rank, 60 << 20), bucket_bytes=1 << 20)
    assert is_filled(tensor, 0, 60 << 20) and shared_bytes() < 14 << 20


@pytest.mark.slow
def test_broadcast_into(route):
    cases = [
        the_shared_memory_is_one_ring,
        nothing_is_written_unless_all_ranks_match,
        a_module_or_its_state_dict,
        every_dtype_dense_or_strided,
        views_on_either_side,
        large_tensors,
        weights_that_are_tied_only_at_the_source,
        weights_that_are_tied_only_at_a_receiver,
        buckets_bound_what_is_staged,
        inference_tensors,
        autograd_sees_the_write,
        wrappers_at_any_depth,
        buffers_that_are_not_in_the_state_dict,
    ]
    assert run_cases(route, [*cases, lambda on: "done"]) == ["done"] * 4
