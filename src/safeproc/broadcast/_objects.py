"""The collectives that send whole objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..codec import _load as load
from ..tensors import _resolve_device as resolve_device
from . import _call
from ._call import root_of, run
from ._channel import Channel, channel_of
from ._transport import EVERYONE, Incoming, Transport

Device = torch.device | str | int | None


def broadcast_object(
    obj: Any = None,
    src: int = 0,
    group: Any = None,
    *,
    group_src: int | None = None,
    device: Device = None,
    timeout: float | None = None,
    transport: str = "auto",
) -> Any:
    """Return the source's object on every rank. The source gets its own object back.

    `src` is a global rank, and `group_src` a rank in the group. Received tensors go to `device`;
    without it, CPU tensors stay on the CPU and GPU tensors land on this rank's current device.
    `timeout` is in seconds, and None means the group's own.
    """
    channel = channel_of(group, timeout)
    root = channel.places.get(src) if group_src is None and type(src) is int else None
    if root is None:
        root = root_of(channel, src, group_src, "src")
    target = None if device is None else resolve_device(device)
    ours = {EVERYONE: obj} if root == channel.rank else {}
    incoming = run(channel, transport, timeout, _call.BROADCAST + 16 * root, ours, None)
    if not incoming:
        return obj
    frames = incoming[root]
    return load(frames, target, frames.pop() if channel.device_type else ())


def all_gather_object(
    obj: Any,
    group: Any = None,
    *,
    device: Device = None,
    timeout: float | None = None,
    transport: str = "auto",
) -> list[Any]:
    """Return every rank's object, in the order of the group's ranks."""
    channel = channel_of(group, timeout)
    target = None if device is None else resolve_device(device)
    incoming = run(channel, transport, timeout, _call.ALL_GATHER, {EVERYONE: obj}, None)
    return _in_rank_order(channel, obj, incoming or {}, target)


def gather_object(
    obj: Any,
    dst: int = 0,
    group: Any = None,
    *,
    group_dst: int | None = None,
    device: Device = None,
    timeout: float | None = None,
    transport: str = "auto",
) -> list[Any] | None:
    """Return every rank's object on `dst`, and None on the other ranks."""
    channel = channel_of(group, timeout)
    root = root_of(channel, dst, group_dst, "dst")
    target = None if device is None else resolve_device(device)
    ours = {} if root == channel.rank else {root: obj}
    incoming = run(channel, transport, timeout, _call.GATHER + 16 * root, ours, None)
    return _in_rank_order(channel, obj, incoming or {}, target) if channel.rank == root else None


def scatter_object(
    objects: Sequence[Any] | None = None,
    src: int = 0,
    group: Any = None,
    *,
    group_src: int | None = None,
    device: Device = None,
    timeout: float | None = None,
    transport: str = "auto",
) -> Any:
    """The source gives one object for each rank of the group, and each rank returns its own."""
    channel = channel_of(group, timeout)
    root = root_of(channel, src, group_src, "src")
    target = None if device is None else resolve_device(device)
    incoming = run(channel, transport, timeout, _call.SCATTER + 16 * root, objects, _deal)
    return _decode(channel, incoming[root], target) if incoming else _shares(channel, objects)[root]


def auto_transport(group: Any = None, *, timeout: float | None = None) -> str:
    """What `transport="auto"` uses in this group: "shm", "group" or "shm+group". A collective."""
    channel = channel_of(group, timeout)
    run(channel, "auto", timeout, _call.CONNECT, {}, None)
    return channel.route


def _deal(
    channel: Channel, transport: Transport, tag: int, deadline: float | None, objects: Any
) -> dict[int, Any]:
    """The source's objects by their receivers."""
    shares = {}
    if tag >> 4 == channel.rank:
        try:
            shares = dict(enumerate(_shares(channel, objects)))
        except (TypeError, ValueError) as error:
            carrier = _call.refuse(channel, transport, tag, deadline, error)
            carrier.args, carrier.__cause__ = (error,), None  # here it is a wrong argument
            raise carrier from None
        del shares[channel.rank]
    return shares


def _shares(channel: Channel, objects: Any) -> Sequence[Any]:
    if not isinstance(objects, Sequence):
        raise TypeError(f"the source must give a list of objects, not {type(objects).__name__}")
    if len(objects) != channel.size:
        raise ValueError(f"{len(objects)} objects cannot be scattered to {channel.size} ranks")
    return objects


def _decode(channel: Channel, frames: list[Any], target: torch.device | None) -> Any:
    """After the last exchange, so that a failure here leaves the ranks in step."""
    return load(frames, target, () if channel.device_type is None else frames.pop())


def _in_rank_order(
    channel: Channel, own: Any, incoming: Incoming, target: torch.device | None
) -> list[Any]:
    ranks = range(channel.size)
    return [own if r == channel.rank else _decode(channel, incoming[r], target) for r in ranks]
