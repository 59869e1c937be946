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

from safeproc import BroadcastError, empty_pool
from safeproc.broadcast import _device, _gloo, _transport, _tree
from safeproc.codec import decode, encode
from safeproc.shm import _pool, _retention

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
    for limit in (_device.ROW_SIZE, _transport.INLINE_LIMIT, 128 << 10, _pool.POOL_FROM):
        for size in range(limit - 384, limit + 128, 64):
            assert on.broadcast(b"x" * size, 1) == b"x" * size
            assert is_filled(on.broadcast(filled(7, size), 1), 7, size)


def many_small_tensors_among_large_ones(on):
    _device.BUCKET_SIZE = 500_032
    sizes = [30_001] * 300 + [_gloo.JOIN_BELOW - 1, _gloo.JOIN_BELOW, _tree.BATCH_SIZE + 5, 1]
    sizes += [_tree.BATCH_SIZE - 64, 7]
    got = on.broadcast([filled(n % 251, size) for n, size in enumerate(sizes)], 3)
    assert [is_filled(t, n % 251, sizes[n]) for n, t in enumerate(got)] == [True] * len(sizes)


def bytes_keep_their_places_round_the_ring(on):
    noise = np.random.default_rng(0).integers(0, 256, 40 << 20, np.uint8)
    for size in (5_000_001, 40 << 20, 1 << 20, 13_000_000, 16 << 20, 300_001):
        got = on.broadcast([noise[:size], noise[:3], noise[-size // 7 :]], 1)
        assert np.array_equal(got[0], noise[:size]) and np.array_equal(got[2], noise[-size // 7 :])


def headers_of_any_length(on):
    """Several payloads that each fit a header do not fit one together."""
    parts = [bytes([rank]) * 30_000 for rank in range(4)]
    assert on.all_gather(parts[on.rank]) == parts
    for src in range(4):
        assert on.scatter(parts, src) == parts[on.rank]
    assert on.gather(parts[on.rank], 2) == (parts if on.rank == 2 else None)
    arrays = on.all_gather([np.full(130, on.rank, "u1") for _ in range(20_000 >> on.rank)])
    assert [{int(array[-1]) for array in each} for each in arrays] == [{0}, {1}, {2}, {3}]


def any_number_of_results_can_be_held(on):
    _pool.MAX_BLOCKS = 10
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


@pytest.mark.slow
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
        bytes_keep_their_places_round_the_ring,
        headers_of_any_length,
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


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "hosts"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_memory_goes_back_after_a_burst(route, by_hand):
    def burst(on):
        _retention.MIN_KEEP_SECONDS = 500 if by_hand else 0.5
        idle = shared_bytes()
        dist.barrier()
        held = [on.broadcast(filled(n, SIZES[2]), 1) for n in range(8)]
        assert on.rank == 1 or not _pool._pool.is_empty()
        assert not by_hand or shared_bytes() > idle + SIZES[2]
        dist.barrier()
        if by_hand:
            empty_pool()
        wait_until(lambda: shared_bytes() == idle and _pool._pool.is_empty())
        dist.barrier()
        return is_filled(held[5], 5, SIZES[2]) and is_filled(on.broadcast(held[2], 1), 2, SIZES[2])

    assert run_cases(route, [burst]) == [True] * 4


@pytest.mark.slow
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
