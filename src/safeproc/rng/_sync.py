"""Checks that the ranks of a group hold the same stream at the same position."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..broadcast import _channel_of as channel_of, all_gather_object
from ..errors import SafeprocError
from ..tensors import _is_capturing as is_capturing
from ._defaults import device_of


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

    digest = hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
    digests = all_gather_object(digest, group)
    ranks = channel_of(group).names
    camps: dict[bytes, list[int]] = {}
    for rank, theirs in zip(ranks, digests, strict=True):
        camps.setdefault(theirs, []).append(rank)
    if len(camps) > 1:
        most = max(camps.values(), key=len)  # in a tie, the one with the first rank
        diverged = [rank for rank in ranks if rank not in most]
        raise OutOfSyncError(
            f"the generator of {_listed(diverged)} diverged from that of {_listed(most)}: "
            "it was seeded differently, or drew a different amount",
            diverged,
        )


def _listed(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
