"""Other libraries' signatures, for callers that want to change one import."""

from __future__ import annotations

import warnings
from collections.abc import MutableSequence
from typing import Any

import torch.distributed as dist

from . import _point_to_point
from ._call import root_of
from ._channel import Channel, channel_of
from ._objects import broadcast_object


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    """As `torch.distributed.broadcast_object_list`: fills `object_list` in place.

    In torch, `device` only says where the pickle is staged, so it has no effect here.
    """
    if src is not None and group_src is not None:
        raise ValueError("give src or group_src, not both")
    if _is_outside(group):
        return
    ours = list(object_list)
    received = broadcast_object(ours, src or 0, group, group_src=group_src)
    if received is not ours:
        _fill(object_list, received)


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Any = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """As `torch.distributed.send_object_list`. `device` and `use_batch` have no effect."""
    if _is_outside(group):
        return
    channel = channel_of(group)
    if (to := _peer(channel, dst, group_dst, "dst")) is None:
        raise ValueError("give dst or group_dst")
    _point_to_point.send(channel, list(object_list), to)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """As `torch.distributed.recv_object_list`: fills `object_list`, and returns the sender's rank.

    With no source, it receives from any rank. `device` and `use_batch` have no effect.
    """
    if _is_outside(group):
        return -1
    channel = channel_of(group)
    if not isinstance(object_list, MutableSequence):
        raise TypeError(f"object_list must be a list, not {type(object_list).__name__}")
    sender, received = _point_to_point.receive(channel, _peer(channel, src, group_src, "src"))
    _fill(object_list, received)
    return channel.names[sender]


def broadcast_pyobj(
    data: Any, rank: int, dist_group: Any = None, src: int = 0, force_cpu_device: bool = True
) -> Any:
    """As SGLang's `broadcast_pyobj`: returns the source's `data`.

    The group knows the caller's rank and the transport picks its device, so `rank` and
    `force_cpu_device` have no effect.
    """
    return broadcast_object(data, src, dist_group)


def _is_outside(group: Any) -> bool:
    if outside := bool(group == dist.GroupMember.NON_GROUP_MEMBER):
        warnings.warn("this rank does not belong to the given group", stacklevel=3)
    return outside


def _peer(channel: Channel, rank: Any, group_rank: Any, word: str) -> int | None:
    if rank is not None and group_rank is not None:
        raise ValueError(f"give {word} or group_{word}, not both")
    peer = None if rank is group_rank is None else root_of(channel, rank, group_rank, word)
    if peer == channel.rank or channel.size == 1:
        raise ValueError(
            f"{word} must be another rank than this one, {channel.names[channel.rank]}"
        )
    return peer


def _fill(object_list: list[Any], received: list[Any]) -> None:
    if len(received) != len(object_list):
        raise ValueError(
            f"the source sent {len(received)} objects for a list of {len(object_list)}"
        )
    object_list[:] = received
