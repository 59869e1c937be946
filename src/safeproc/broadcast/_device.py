"""Everything that goes through a group's device backend, such as NCCL.

It uses only operations that gloo has too, so the same code runs in the tests without a GPU.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _private_torch as private
from ..errors import BroadcastError, SafeprocError
from ..shm import allocate
from ._packed import as_bytes, fill
from ._transport import (
    EVERYONE,
    FAILED,
    Buffers,
    Header,
    Incoming,
    Into,
    Members,
    Outgoing,
    decode_message,
    encode_message,
    header_of,
    scatter,
    split,
)
from ._wait import sleep_until

BUCKET_SIZE = 32 << 20
PACK_BELOW = 1 << 20  # a larger tensor is worth a transfer of its own, with no copy
ROW_SIZE = 4096  # what each rank gives to the all-gather of headers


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
            private.copy_each(bucket, block.split(sizes))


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


class DeviceTransport:
    """For a group that has no CPU backend. Host bytes are staged on the device.

    Its collectives cannot say which rank is late or gone.
    """

    def __init__(self, members: Members, device: torch.device) -> None:
        self._members = members
        self._device = device

    def exchange(
        self, tag: int, outgoing: Outgoing, deadline: float | None, into: Into | None = None
    ) -> Incoming | None:
        me, deadline = self._members.rank, self._members.deadline(deadline, time.monotonic())
        headers = self._all_gather(encode_message(header_of(tag, me, outgoing)), deadline)
        if tag == FAILED or any(their_tag != tag for their_tag, _, _ in headers):
            return None
        incoming: Incoming = {}
        for origin, (_, common, payloads) in enumerate(headers):
            if origin != me:
                incoming |= common
            for payload in payloads:
                frames: Buffers = payload.frames
                if payload.sizes:
                    ours = origin == me
                    frames = as_bytes(outgoing[payload.to]) if ours else allocate(payload.sizes)
                    self._spread(frames, origin, deadline)
                if into and isinstance(payload.to, tuple) and me in payload.to:
                    fill(into[origin, payload.to], frames)
                if origin != me and payload.to in (EVERYONE, me):
                    incoming[origin] = [*frames]
        return incoming

    def _all_gather(self, message: bytes, deadline: float) -> list[Header]:
        group = self._members.group()
        first = message if len(message) <= ROW_SIZE - 8 else encode_message(len(message))
        row = bytearray(len(first).to_bytes(8, "little") + first).ljust(ROW_SIZE)
        ours = torch.frombuffer(row, dtype=torch.uint8).to(self._device)
        gathered = ours.new_empty(group.size(), ROW_SIZE)
        self._wait(group.allgather([list(gathered)], [ours]), deadline)
        headers = []
        for origin, theirs in enumerate(each.data for each in gathered.cpu().numpy()):
            header = decode_message(theirs[8 : 8 + int.from_bytes(theirs[:8], "little")])
            if type(header) is int:
                block = [message] if origin == self._members.rank else allocate([header])
                self._spread(block, origin, deadline)
                header = decode_message(block[0])
            headers.append(header)
        return headers

    def _spread(self, buffers: Buffers, sender: int, deadline: float) -> None:
        sending = sender == self._members.rank
        for pieces in split(buffers, BUCKET_SIZE):
            if sending:
                block = torch.frombuffer(bytearray().join(pieces), dtype=torch.uint8)
                staged = block.to(self._device)
            else:
                staged = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device=self._device)
            self._wait(_broadcast(self._members.group(), staged, sender), deadline)
            if not sending:
                scatter(staged.cpu().numpy().data, pieces)

    def _wait(self, work: Any, deadline: float) -> None:
        started = time.monotonic()

        def poll(block: bool, timeout: float) -> bool:
            """A device's work signals nobody, so look at growing intervals."""
            until = time.monotonic() + timeout
            while not (done := work.is_completed()) and (now := time.monotonic()) < until:
                time.sleep(min((now - started) / 8, 0.02))
            return bool(done)

        def check(since: float) -> float:
            if time.monotonic() > deadline:
                everyone = range(len(self._members.names))
                raise self._members.late(rank for rank in everyone if rank != self._members.rank)
            return deadline

        sleep_until(poll, check, started)
        try:
            work.wait()
        except RuntimeError as error:
            raise BroadcastError(f"a rank of the group is gone: {error}") from None

    def abort(self, error: SafeprocError) -> None:
        """The others find out at their own deadlines."""

    def close(self) -> None:
        """It holds nothing between exchanges."""
