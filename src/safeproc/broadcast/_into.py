"""Weight updates in place."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from ..codec import (
    _as_bits as as_bits,
    _flat_bytes as flat_bytes,
    _region_of as region_of,
    _view_of as view_of,
)
from . import _call
from ._channel import Channel, channel_of, gather_plain
from ._device import transfer
from ._manifest import (
    check_equal,
    check_match,
    is_flat,
    manifest_of,
    named_tensors,
    tied_by_receivers_alone,
)
from ._transport import EVERYONE, Transport
from ._tree import TreeTransport

Tree = TypeVar("Tree")


def broadcast_into(
    tree: Tree,
    src: int = 0,
    group: Any = None,
    *,
    group_src: int | None = None,
    timeout: float | None = None,
    transport: str = "auto",
    bucket_bytes: int = 16 << 20,
) -> Tree:
    """Overwrite the tensors of `tree` with the source's, and return `tree`.

    It is a module, a tensor, or mappings and lists of them. Nothing is written unless names,
    shapes and dtypes match on all ranks. What needs a buffer on its way moves in pieces of the
    source's `bucket_bytes`.
    """
    channel = channel_of(group)
    root = _call.root_of(channel, src, group_src, "src")
    if operator.index(bucket_bytes) < 1:
        raise ValueError(f"bucket_bytes must be positive, not {bucket_bytes}")
    if channel.size == 1:
        dict(named_tensors(tree, ()))  # what would fail among several ranks fails here too
    _call.run(channel, transport, timeout, _call.INTO + 16 * root, (tree, bucket_bytes), _update)
    return tree


def _update(
    channel: Channel, transport: Transport, tag: int, deadline: float | None, given: Any
) -> None:
    root = tag >> 4
    receiving = root != channel.rank
    try:
        tensors, manifest = manifest_of(given[0], receiving)
    except Exception as error:
        raise _call.refuse(channel, transport, tag, deadline, error) from error
    offers = gather_plain(transport, tag, channel.rank, (manifest, given[1]), deadline)
    if offers is None:
        raise _call.explain(channel, transport, tag, deadline)
    manifests, limit = [offer[0] for offer in offers], offers[root][1]
    check_match(channel, root, manifests)
    if pairs := tied_by_receivers_alone(root, manifests):
        try:
            check_equal(tensors, set() if receiving else pairs)
        except Exception as error:
            raise _call.refuse(channel, transport, tag, deadline, error) from error
        _call.exchange(channel, transport, tag, deadline, {})

    direct: list[torch.Tensor] = []
    buffered: list[torch.Tensor] = []
    in_place: list[torch.Tensor] = []  # these need no buffer, and buckets would only stall them
    for name, tensor in tensors.items():
        entries = [each[name] for each in manifests]
        if not tensor.numel() or all(
            name != e.first_name == entries[0].first_name for e in entries
        ):
            continue  # empty, or tied to an earlier one on every rank
        places = {entry.device_type for entry in entries}
        is_direct = places == {channel.device_type}
        staged = not all(entry.flat for entry in entries) or not (is_direct or places == {"cpu"})
        parts = _parts(tensor, limit) if staged else [tensor]
        if is_direct:
            direct += parts
        elif isinstance(transport, TreeTransport) and not staged:
            in_place += parts
        else:
            buffered += parts

    if direct:
        # A transfer cannot be called off, so find out first if a rank gave up while it waited.
        _call.exchange(channel, transport, tag, deadline, {})
        for bucket in _buckets(direct, channel.device(), limit, receiving):
            transfer(channel.members.group(), bucket, root, EVERYONE)
    host = torch.device("cpu")
    for bucket in itertools.chain(
        _buckets(in_place, host, 1 << 62, receiving), _buckets(buffered, host, limit, receiving)
    ):
        regions = [*map(region_of, bucket)]
        views = [*map(view_of, regions)]
        if not receiving:
            _call.exchange(channel, transport, tag, deadline, {EVERYONE: views})
            continue
        frames = _call.exchange(channel, transport, tag, deadline, {}, into=views)[root]
        for view, frame in zip(views, frames, strict=True):
            if frame is not view:
                view[:] = frame
    if receiving:
        torch.autograd.graph.increment_version(
            [t for t in tensors.values() if not t.is_inference()]
        )


def _parts(tensor: torch.Tensor, limit: int) -> list[torch.Tensor]:
    """Views of at most `limit` bytes, or one element. They follow from the shape alone."""
    if tensor.nbytes <= limit or tensor.numel() == 1:
        return [tensor]
    if rows := limit // (tensor.nbytes // len(tensor)):
        return list(tensor.split(rows))
    return [part for row in tensor.unbind() for part in _parts(row, limit)]


def _buckets(
    tensors: list[torch.Tensor], device: torch.device, limit: int, receiving: bool
) -> Iterator[list[torch.Tensor]]:
    """Pieces of bytes on `device`. A receiver fills each bucket before it asks for the next."""
    bucket: list[torch.Tensor] = []
    staged: list[tuple[torch.Tensor, torch.Tensor]] = []
    room = limit
    device = torch.empty(0, device=device).device  # with its index
    for tensor in tensors:
        in_place = is_flat(tensor)
        if not receiving:
            flat = flat_bytes(tensor).to(device)
        elif in_place and tensor.device == device:
            flat = flat_bytes(tensor)
        else:
            flat = torch.empty(tensor.nbytes, dtype=torch.uint8, device=device)
            in_place = False
        start = 0
        while start < len(flat):
            bucket.append(flat[start : start + room])
            start += len(bucket[-1])
            room -= len(bucket[-1])
            if not room:
                yield bucket
                _write_back(staged)
                bucket, room = [], limit
        if receiving and not in_place:
            staged.append((tensor, flat))
    if bucket:
        yield bucket
    _write_back(staged)


@torch.inference_mode()  # the only mode that may write to every tensor
def _write_back(staged: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, flat in staged:
        values = flat.view(tensor.dtype).view(tensor.shape)
        if tensor.is_conj() or tensor.is_neg():
            tensor.copy_(values)
        else:
            as_bits(tensor).copy_(as_bits(values))
    staged.clear()
