"""Everything that goes through a group's device backend, such as NCCL.

It uses only operations that gloo has too, so the same code runs in the tests without a GPU.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..errors import BroadcastError, SafeprocError
from ..shm._layout import pack_into, packed, packed_size, unpack, unpack_copy
from ._wire import EVERYONE, TROUBLE, Members, Parcel, Parcels

BUCKET_SIZE = 32 << 20
PACK_BELOW = 1 << 20  # a larger tensor is worth a transfer of its own, with no copy

_NOTE = struct.Struct("QqQ40x")  # tag, to, size
_INLINE_LIMIT = 4096 - _NOTE.size


@torch.inference_mode()  # the only mode that may write to every tensor
def transfer(group: Any, flats: Sequence[torch.Tensor], sender: int, to: int) -> None:
    """Send or fill flat uint8 tensors of the same sizes on both sides, with no copy to the host.

    Each wait makes the current stream wait, so the transfer is ordered with the caller's work.
    """
    sending = group.rank() == sender
    for bucket in _buckets(flats):
        sizes = [len(flat) for flat in bucket]
        if len(bucket) == 1:
            block = bucket[0]
        else:
            block = torch.cat(bucket) if sending else bucket[0].new_empty(sum(sizes))
        if to == EVERYONE:
            _broadcast(group, block, sender).wait()
        else:
            (group.send([block], to, 0) if sending else group.recv([block], sender, 0)).wait()
        if len(bucket) > 1 and not sending:
            torch._foreach_copy_(bucket, block.split(sizes))


def _buckets(flats: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for flat in flats:
        if len(flat) >= PACK_BELOW:
            yield [flat]
            continue
        bucket.append(flat)
        size += len(flat)
        if size >= BUCKET_SIZE:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def _broadcast(group: Any, block: torch.Tensor, sender: int) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = sender
    return group.broadcast([block], options)


class DeviceWire:
    """The wire of a group that has no CPU backend. Host bytes are staged on the device.

    Its collectives cannot say which rank is late or gone.
    """

    def __init__(self, members: Members, device: torch.device) -> None:
        self._members = members
        self._device = device

    def exchange(
        self,
        tag: int,
        parcel: Parcel | None,
        to: int,
        deadline: float | None,
        into: Parcel | None = None,
    ) -> Parcels | None:
        me, group = self._members.rank, self._members.group()
        deadline = self._members.deadline(deadline)
        size = 0 if parcel is None else packed_size(parcel)
        note = np.zeros(_NOTE.size + _INLINE_LIMIT, np.uint8)
        _NOTE.pack_into(note.data, 0, tag, to, size)
        if parcel is not None and size <= _INLINE_LIMIT:
            pack_into(note.data[_NOTE.size :], parcel)
        ours = torch.from_numpy(note).to(self._device)
        gathered = ours.new_empty(group.size(), len(note))
        self._wait(group.allgather([list(gathered)], [ours]), deadline)
        notes = [row.data for row in gathered.cpu().numpy()]
        if tag == TROUBLE or any(_NOTE.unpack_from(row)[0] != tag for row in notes):
            return None

        parcels: Parcels = {}
        for sender, row in enumerate(notes):
            _, their_to, size = _NOTE.unpack_from(row)
            if size > _INLINE_LIMIT:
                block = packed(parcel or ()) if sender == me else np.empty(size, np.uint8).data
                self._spread(block, sender, deadline)
            if size and sender != me and their_to in (EVERYONE, me):
                inline = size <= _INLINE_LIMIT
                parcels[sender] = unpack_copy(row[_NOTE.size :]) if inline else unpack(block)
        return parcels

    def _spread(self, block: memoryview, sender: int, deadline: float) -> None:
        for piece in torch.frombuffer(block, dtype=torch.uint8).split(BUCKET_SIZE):
            sending = sender == self._members.rank
            staged = (
                piece.to(self._device) if sending else torch.empty_like(piece, device=self._device)
            )
            self._wait(_broadcast(self._members.group(), staged, sender), deadline)
            if not sending:
                piece.copy_(staged)

    def _wait(self, work: Any, deadline: float) -> None:
        started = time.monotonic()
        while not work.is_completed():
            now = time.monotonic()
            if now > deadline:
                everyone = range(len(self._members.names))
                raise self._members.late(rank for rank in everyone if rank != self._members.rank)
            time.sleep(min((now - started) / 8, 0.02))
        try:
            work.wait()
        except RuntimeError as error:
            raise BroadcastError(f"a rank of the group is gone: {error}") from None

    def give_up(self, error: SafeprocError) -> None:
        """The others find out at their own deadlines."""

    def close(self) -> None:
        """It holds nothing between rounds."""
