"""What arrives is exact, and is the receiver's own for as long as it likes."""

import os
import socket

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from broadcast.routes import SIZES, filled, is_filled, run_cases, shared_bytes, take
from codec import kinds, strategies
from codec.kinds import Box, assert_same, ramp
from hypothesis import given, settings

from safeproc import BroadcastError
from safeproc.broadcast import _device, _gloo, _shm
from safeproc.codec import decode, encode
from safeproc.shm import _arena, _leases

from harness import run_ranks, wait_until


def results_are_writable_and_private(on):
    held = []
    for size in SIZES:
        for step in (1, 2, 3):
            sent = filled(step, size), np.frombuffer(bytes([step]) * size, np.uint8)
            tensor, array = on.broadcast(sent, 1)
            sent[0].zero_()  # at once
            if on.rank != 1:
                assert is_filled(tensor, step, size) and (array == step).all()
                tensor[::2] += on.rank
                array[1::2] += on.rank
                if step > 1:  # the first is dropped, so that its written memory is used again
                    held.append((tensor, array, step))
            del tensor, array
    dist.barrier()
    for tensor, array, step in held:
        assert (tensor + torch.from_numpy(array) == 2 * step + on.rank).all()


def every_kind_and_dtype(on):
    got = on.broadcast(kinds.everything() if on.rank == 1 else None, 1)  # so that torch may warn
    assert_same(got, expected := kinds.everything())
    assert_same(on.broadcast([expected, filled(1, SIZES[2])], 2)[0], expected)


def shared_references_and_cycles(on):
    cycle = [tensor := filled(1, SIZES[1]), Box(tensor)]
    cycle.append(cycle)
    got = on.broadcast(cycle, 3)
    assert got[0] is got[1].content and got[2] is got


def the_receiver_picks_the_device(on):
    got = on.broadcast([ramp(3), ramp(3, 2).T], device="meta" if on.rank == 2 else None)
    assert [tensor.is_meta for tensor in got] == [on.rank == 2] * 2


def every_size_around_each_threshold(on):
    for limit in (_device._INLINE_LIMIT, _shm.INLINE_LIMIT, _gloo.ATTACH_ABOVE, _gloo.INLINE_LIMIT):
        for size in range(limit - 384, limit + 128, 64):
            assert on.broadcast(b"x" * size, 1) == b"x" * size
            assert is_filled(on.broadcast(filled(7, size), 1), 7, size)


def many_small_tensors_among_large_ones(on):
    _gloo.PIECE_SIZE, _device.BUCKET_SIZE = 700_001, 500_001
    sizes = [30_000] * 90 + [_gloo.BUNDLE_BELOW - 1, _gloo.BUNDLE_BELOW, SIZES[2], 1]
    got = on.broadcast([filled(n, size) for n, size in enumerate(sizes)], 3)
    assert [is_filled(tensor, n, sizes[n]) for n, tensor in enumerate(got)] == [True] * len(sizes)


def any_number_of_results_can_be_held(on):
    _leases.MAX_LEASES = 10
    held = [on.broadcast((filled(n, SIZES[1]), np.full(SIZES[1], n, "u1"))) for n in range(30)]
    for n, (tensor, array) in enumerate(held):
        assert is_filled(tensor, n, SIZES[1]) and (array == n).all()


def a_fork_keeps_its_view_and_cannot_use_the_group(on):
    view = on.broadcast(np.full(SIZES[2], 1, np.uint8))
    ours, theirs = socket.socketpair()
    if on.rank == 1 and not (child := os.fork()):
        try:
            theirs.recv(1)
            with pytest.raises(BroadcastError, match="fork"):
                on.broadcast()
            os._exit(0 if (view == 1).all() else 1)
        finally:
            os._exit(2)
    del view
    with ours, theirs:
        dist.barrier()
        later = [on.broadcast(np.full(SIZES[2], 2, np.uint8)) for _ in range(6)]
        ours.send(b".")
        assert on.rank != 1 or os.waitpid(child, 0)[1] == 0
    assert all((array == 2).all() for array in later)


def test_exact_and_yours(route):
    samples = []
    settings(max_examples=40)(given(strategies.objects)(lambda obj: samples.append(obj)))()
    stored = [bytes(frame) for frame in encode(samples)]

    def generated_objects(on):
        for number, obj in enumerate(decode(stored)):
            assert_same(on.broadcast(obj, number % 4), obj)
        return number

    cases = [
        results_are_writable_and_private,
        every_kind_and_dtype,
        shared_references_and_cycles,
        the_receiver_picks_the_device,
        every_size_around_each_threshold,
        a_fork_keeps_its_view_and_cannot_use_the_group,
        many_small_tensors_among_large_ones,
        any_number_of_results_can_be_held,
        generated_objects,
    ]
    assert run_cases(route, cases) == [len(samples) - 1] * 4


def test_control_torch_scrambles_a_column_and_loses_fp8():
    def work(rank):
        matrix = ramp(4, 4) if rank == 0 else torch.zeros(4, 4)
        dist.broadcast(matrix[:, 1], 0)
        try:
            with kinds.no_notices():
                dist.broadcast_object_list([Box(kinds.all_bytes(torch.float8_e4m3fn))])
        except AttributeError:
            return torch.equal(matrix[:, 1], ramp(4, 4)[:, 1])

    assert run_ranks(work)[1] is False


@pytest.mark.parametrize("route", ["shm", "hosts"])
def test_pools_give_their_memory_back_after_a_burst(route):
    def burst(on):
        _arena.IDLE_SECONDS = 0.02
        idle = shared_bytes()
        dist.barrier()
        held = [on.broadcast(filled(n, SIZES[2]), 1) for n in range(8)]
        assert shared_bytes() > idle + 8 * SIZES[2]
        dist.barrier()
        del held
        return wait_until(lambda: shared_bytes() == idle)

    assert run_cases(route, [burst]) == [True] * 4


@pytest.mark.parametrize("route", ["shm", "gloo"])
def test_a_payload_over_2_gib(route):
    if psutil.virtual_memory().available < 6 << 30:
        pytest.skip("needs 6 GiB of free memory")
    size, step = 2**31 + 4099, 2**26 - 1

    def work(rank):
        sent = None
        if rank == 0:
            sent = torch.from_numpy(np.zeros(size, np.uint8))  # untouched pages cost nothing
            sent[::step], sent[-1] = torch.arange(1, 34), 99
        got, after = take(route, rank).broadcast([sent, np.arange(9000)])
        return len(got), got[::step].tolist(), got[-2:].tolist(), after[-1]

    assert run_ranks(work) == [(size, list(range(1, 34)), [0, 99], 8999)] * 2
