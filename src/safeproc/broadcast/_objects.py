"""The collectives that send whole objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..codec._pickling import load
from ..tensors._devices import resolve_device
from . import _call
from ._call import deliver, encode, root_of, run
from ._channel import Channel, channel_of
from ._wire import EVERYONE, Parcels, Wire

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
    channel = channel_of(group)
    root = root_of(channel, src, group_src, "src")
    target = None if device is None else resolve_device(device)
    parcels = run(channel, transport, timeout, _broadcast, _call.BROADCAST + 16 * root, obj)
    return _decode(channel, parcels[root], target) if parcels else obj


def all_gather_object(
    obj: Any,
    group: Any = None,
    *,
    device: Device = None,
    timeout: float | None = None,
    transport: str = "auto",
) -> list[Any]:
    """Return every rank's object, in the order of the group's ranks."""
    channel = channel_of(group)
    target = None if device is None else resolve_device(device)
    parcels = run(channel, transport, timeout, _all_gather, _call.ALL_GATHER, obj)
    return _in_rank_order(channel, obj, parcels or {}, target)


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
    channel = channel_of(group)
    root = root_of(channel, dst, group_dst, "dst")
    target = None if device is None else resolve_device(device)
    parcels = run(channel, transport, timeout, _gather, _call.GATHER + 16 * root, obj)
    return _in_rank_order(channel, obj, parcels or {}, target) if channel.rank == root else None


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
    channel = channel_of(group)
    root = root_of(channel, src, group_src, "src")
    target = None if device is None else resolve_device(device)
    parcels = run(channel, transport, timeout, _scatter, _call.SCATTER + 16 * root, objects)
    return _decode(channel, parcels[root], target) if parcels else _shares(channel, objects)[root]


def auto_transport(group: Any = None, *, timeout: float | None = None) -> str:
    """What `transport="auto"` uses in this group: "shm", "group" or "shm+group". A collective."""
    channel = channel_of(group)
    run(channel, "auto", timeout, _all_gather, _call.CONNECT, None)
    return channel.route


def _broadcast(channel: Channel, wire: Wire, tag: int, deadline: float | None, obj: Any) -> Parcels:
    frames = encode(channel, wire, tag, deadline, obj) if tag >> 4 == channel.rank else None
    return deliver(channel, wire, tag, deadline, frames, EVERYONE)


def _all_gather(
    channel: Channel, wire: Wire, tag: int, deadline: float | None, obj: Any
) -> Parcels:
    frames = encode(channel, wire, tag, deadline, obj)
    return deliver(channel, wire, tag, deadline, frames, EVERYONE)


def _gather(channel: Channel, wire: Wire, tag: int, deadline: float | None, obj: Any) -> Parcels:
    frames = None if tag >> 4 == channel.rank else encode(channel, wire, tag, deadline, obj)
    return deliver(channel, wire, tag, deadline, frames, tag >> 4)


def _scatter(channel: Channel, wire: Wire, tag: int, deadline: float | None, objs: Any) -> Parcels:
    receivers = [rank for rank in range(channel.size) if rank != tag >> 4]
    encoded = {}
    if channel.rank not in receivers:
        try:
            shares = _shares(channel, objs)
        except (TypeError, ValueError) as error:
            carrier = _call.refuse(channel, wire, tag, deadline, error)
            carrier.args, carrier.__cause__ = (error,), None  # here it is a wrong argument
            raise carrier from None
        encoded = {rank: encode(channel, wire, tag, deadline, shares[rank]) for rank in receivers}
    parcels: Parcels = {}
    for rank in receivers:
        parcels |= deliver(channel, wire, tag, deadline, encoded.get(rank), rank)
    return parcels


def _shares(channel: Channel, objects: Any) -> Sequence[Any]:
    if not isinstance(objects, Sequence):
        raise TypeError(f"the source must give a list of objects, not {type(objects).__name__}")
    if len(objects) != channel.size:
        raise ValueError(f"{len(objects)} objects cannot be scattered to {channel.size} ranks")
    return objects


def _decode(channel: Channel, frames: list[Any], target: torch.device | None) -> Any:
    """After the last round, so that a failure here leaves the ranks in step."""
    return load(frames, target, () if channel.device_type is None else frames.pop())


def _in_rank_order(
    channel: Channel, own: Any, parcels: Parcels, target: torch.device | None
) -> list[Any]:
    ranks = range(channel.size)
    return [own if r == channel.rank else _decode(channel, parcels[r], target) for r in ranks]
