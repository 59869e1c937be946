"""Checks that the ranks of a group hold the same stream at the same position."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..errors import BroadcastError, DeadlineError, SafeprocError
from ..tensors._devices import resolve_device
from ._defaults import device_of, is_capturing


class OutOfSyncError(SafeprocError, AssertionError):
    """A shared stream has diverged. `ranks` are the ones that differ from the most."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


def assert_in_sync(generator: torch.Generator, group: Any = None) -> None:
    """Raise `OutOfSyncError` on every rank unless `generator` has the same state on all of them.

    A collective: every rank of `group` calls it. It draws nothing, and waits no longer than the
    group's timeout. A process with no group is in sync.
    """
    if is_capturing(device_of(generator)):
        raise RuntimeError("generator state cannot be compared during graph capture")
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return
        group = dist.group.WORLD
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
    if not hasattr(group, "allgather"):
        raise TypeError(f"group must be a process group, not {type(group).__name__}")

    ranks = _rank_names(group)
    digest = hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
    camps: dict[bytes, list[int]] = {}
    for rank, theirs in zip(ranks, _exchange(digest, group, ranks), strict=True):
        camps.setdefault(theirs, []).append(rank)
    if len(camps) > 1:
        most = max(camps.values(), key=len)  # in a tie, the one with the first rank
        diverged = [rank for rank in ranks if rank not in most]
        raise OutOfSyncError(
            f"the generator of {_listed(diverged)} diverged from that of {_listed(most)}: "
            "it was seeded differently, or drew a different amount",
            diverged,
        )


def _exchange(digest: bytes, group: Any, ranks: list[int]) -> list[bytes]:
    mine = torch.frombuffer(bytearray(digest), dtype=torch.uint8).to(_wire_device(group))
    everyone = [torch.empty_like(mine) for _ in ranks]
    try:
        group.allgather([everyone], [mine]).wait()
        return [bytes(row) for row in torch.stack(everyone).tolist()]
    except RuntimeError as error:
        # The backend does not say which peer is to blame.
        peers = [rank for rank in ranks if rank != ranks[group.rank()]]
        who = _listed(peers) if len(peers) == 1 else f"one of {_listed(peers)}"
        if "timed out" in str(error).lower():
            message = f"{who} did not call assert_in_sync within the group's timeout"
            raise DeadlineError(message, peers) from error
        message = f"assert_in_sync lost {who}: {error}"
        raise BroadcastError(message, peers[0] if len(peers) == 1 else None) from error


def _wire_device(group: Any) -> torch.device:
    """The CPU where the group can send from it. A bare backend has a name, and no device list."""
    if hasattr(group, "_device_types"):
        kinds = [device.type for device in group._device_types]
    else:
        kinds = ["cuda" if group.name() == "nccl" else "cpu"]
    if "cpu" in kinds:
        return torch.device("cpu")
    return resolve_device(getattr(group, "bound_device_id", None) or kinds[0])


def _rank_names(group: Any) -> list[int]:
    """Global ranks. A group that was made apart from the default one has only its own."""
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return list(range(group.size()))


def _listed(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
