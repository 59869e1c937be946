"""Other libraries' signatures, for callers that want to change one import."""

from __future__ import annotations

import warnings
from typing import Any

import torch.distributed as dist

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
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        warnings.warn("this rank does not belong to the given group", stacklevel=2)
        return
    ours = list(object_list)
    received = broadcast_object(ours, src or 0, group, group_src=group_src)
    if received is not ours:
        if len(received) != len(ours):
            raise ValueError(f"the source sent {len(received)} objects for a list of {len(ours)}")
        object_list[:] = received


def broadcast_pyobj(
    data: Any, rank: int, dist_group: Any = None, src: int = 0, force_cpu_device: bool = True
) -> Any:
    """As SGLang's `broadcast_pyobj`: returns the source's `data`.

    The group knows the caller's rank and the transport picks its device, so `rank` and
    `force_cpu_device` have no effect.
    """
    return broadcast_object(data, src, dist_group)
