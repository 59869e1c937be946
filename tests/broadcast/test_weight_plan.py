"""Plans for any two meshes, carried out on numpy arrays with no process."""

import collections
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from safeproc.broadcast._packed import Packed
from safeproc.broadcast._weights._match import MismatchError, match
from safeproc.broadcast._weights._offer import (
    CASTABLE,
    FUNCTION,
    RECEIVER,
    SENDER,
    Box,
    Entry,
    Offer,
)
from safeproc.broadcast._weights._plan import Route, device_hops, make_plan

shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)
meshes = st.lists(st.integers(1, 3), min_size=1, max_size=3)


def entry(name, shape, boxes, dtype="torch.float32"):
    boxes = tuple(box for box in boxes if box.elements)
    return Entry(name, shape, dtype, CASTABLE[dtype], boxes, False, name)


def shard(shape, dims, mesh, place):
    """Each dimension of the mesh cuts one of the tensor's as `torch.chunk` does, or replicates."""
    indices = [range(n) for n in shape]
    for dim, count, index in zip(dims, mesh, place, strict=True):
        if dim is not None:
            chunk = math.ceil(len(indices[dim]) / count)
            indices[dim] = indices[dim][index * chunk : (index + 1) * chunk]
    return Box(tuple(each.start for each in indices), tuple(map(len, indices)))


def side(data, role, tensors):
    mesh, dtype = data.draw(meshes), data.draw(st.sampled_from(sorted(CASTABLE)))
    dims = {
        name: [data.draw(st.sampled_from([None, *range(len(shape))])) for _ in mesh]
        for name, shape in tensors.items()
    }
    return [
        Offer(
            role,
            {n: entry(n, s, [shard(s, dims[n], mesh, place)], dtype) for n, s in tensors.items()},
        )
        for place in itertools.product(*map(range, mesh))
    ]


def mask_of(shape, boxes):
    mask = np.zeros(shape, int)
    for offset, size in boxes:
        mask[tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))] += 1
    return mask


def piece_mask(shape, piece):
    mask = np.zeros(math.prod(shape), int)
    mask[np.flatnonzero(mask_of(shape, [piece.box]))[piece.start : piece.stop]] = 1
    return mask.reshape(shape)


@settings(max_examples=150)
@given(st.data(), st.lists(shapes, min_size=1, max_size=3), st.integers(1, 200))
def test_each_element_reaches_each_holder_once_and_each_host_once(data, all_shapes, bucket):
    tensors = {f"w{n}": shape for n, shape in enumerate(all_shapes)}
    offers = side(data, SENDER, tensors) + side(data, RECEIVER, tensors)
    if for_function := data.draw(st.booleans()):
        offers = [each for each in offers if each.role == SENDER] + [Offer(FUNCTION, {})] * 2
    hosts = data.draw(st.lists(st.integers(0, 2), min_size=len(offers), max_size=len(offers)))
    matched = match(offers, exact=False)
    arrived, crossed = collections.defaultdict(int), collections.defaultdict(int)
    for routes in make_plan(matched, hosts, bucket, for_function):
        for route, pieces in routes.items():
            sizes = [(each.stop - each.start) * CASTABLE[each.dtype] for each in pieces]
            assert sum(sizes) <= max(bucket, 8)
            for piece in pieces:
                source = offers[route.sender].entries[piece.key]
                mask = piece_mask(source.shape, piece)
                assert (mask <= mask_of(source.shape, source.boxes)).all()
                for rank in route.receivers:
                    target = matched.written[rank][piece.key]
                    assert CASTABLE[piece.dtype] == min(source.itemsize, target.itemsize)
                    assert piece.dtype in (source.dtype, target.dtype)
                    arrived[rank, piece.key] += mask
                for host in {hosts[rank] for rank in route.receivers} - {hosts[route.sender]}:
                    crossed[host, piece.key] += mask
    for rank, written in matched.written.items():
        assert written.keys() == tensors.keys()
        for key, target in written.items():
            assert np.all(arrived[rank, key] == mask_of(target.shape, target.boxes))
    assert all(np.all(mask <= 1) for mask in crossed.values())


def whole(role, count, shape=(64, 64)):
    return Offer(role, {f"w{n}": entry(f"w{n}", shape, [Box.whole(shape)]) for n in range(count)})


def loads_of(offers, hosts, bucket):
    loads = collections.Counter()
    for routes in make_plan(match(offers, False), hosts, bucket, False):
        for route, pieces in routes.items():
            loads[route.sender] += sum(piece.stop - piece.start for piece in pieces)
    return loads


@pytest.mark.parametrize(("count", "bucket"), [(12, 1 << 20), (1, 1024)])
def test_replicas_share_the_sending_unless_one_is_nearer(count, bucket):
    offers = [whole(SENDER, count)] * 4 + [whole(RECEIVER, count)]
    assert loads_of(offers, [0] * 5, bucket) == dict.fromkeys(range(4), count * 1024)
    assert loads_of(offers, [0, 0, 1, 0, 1], bucket) == {2: count * 4096}


def test_a_box_that_nobody_holds_is_named():
    half = Offer(SENDER, {"w0": entry("w0", (64, 64), [Box((0, 0), (32, 64))])})
    with pytest.raises(MismatchError) as caught:
        loads_of([half, whole(RECEIVER, 1)], [0, 0], 100)
    assert caught.value.rank == 1 and "[32, 64] at [32, 0] of w0" in caught.value.text


def test_between_devices_too_a_box_enters_a_host_once():
    hops = device_hops(Route(0, (1, 2, 3, 4, 5), True), [0, 0, 2, 3, 2, 3])
    assert [*hops] == [(0, 1), (0, 2), (0, 3), (2, 4), (3, 5)]


@given(st.data(), shapes.filter(math.prod))
def test_any_range_of_a_strided_tensor_is_packed_in_row_major_order(data, shape):
    count = math.prod(shape)
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    tensor = torch.arange(1.0, count + 1).view(shape[::-1]).permute([*range(len(shape))][::-1])
    Packed(tensor, torch.float64, start, stop).write_to(room := bytearray(8 * (stop - start)))
    assert np.frombuffer(room).tolist() == tensor.flatten()[start:stop].tolist()
    Packed(target := torch.zeros_like(tensor), torch.float64, start, stop)[:] = room
    assert target.flatten()[start:stop].equal(tensor.flatten()[start:stop])
    assert target.count_nonzero() == stop - start
