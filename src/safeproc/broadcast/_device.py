"""Everything that goes through a group's device backend, such as NCCL.

It uses only operations that gloo has too, so the same code runs in the tests without a GPU.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _private_torch as private
from ..errors import SafeprocError
from ..shm import allocate
from ._device_job import Job, connections, failure
from ._packed import as_bytes, fill
from ._roll_call import BEAT_SECONDS, RollCall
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

BUCKET_SIZE = 32 << 20
PACK_BELOW = 1 << 20  # a larger tensor is worth a transfer of its own, with no copy
ROW_SIZE = 4096  # what each rank gives to the all-gather of headers


def transfer(job: Job, flats: Sequence[torch.Tensor], sender: int, to: int) -> None:
    """Send or fill flat uint8 tensors of the same sizes on both sides, with no copy to the host."""
    sending, connected = job.group.rank() == sender, connections.setdefault(job.group, set())
    if flats and (route := to if to == EVERYONE else (sender, to)) not in connected:
        # The first call may outlast an abort, so it must not have the caller's tensors.
        _pass(job, flats[0].new_zeros(1), sender, to)
        connected.add(route)
    for bucket in _buckets(flats):
        sizes = [len(flat) for flat in bucket]
        if len(bucket) == 1:
            block = bucket[0]
        else:
            block = torch.cat(bucket) if sending else bucket[0].new_empty(sum(sizes))
        _pass(job, block, sender, to)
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


def _pass(job: Job, block: torch.Tensor, sender: int, to: int) -> None:
    group = job.group
    if to == EVERYONE:
        options = dist.BroadcastOptions()
        options.rootRank = sender
        job.launch(EVERYONE, group.broadcast, [block], options)
    else:
        peer, operation = (to, group.send) if group.rank() == sender else (sender, group.recv)
        job.launch(peer, operation, [block], peer, 0)


class DeviceTransport:
    """For a group that has no CPU backend. Host bytes are staged on the device."""

    def __init__(self, members: Members, device: torch.device) -> None:
        self._members, self._device = members, device
        self._jobs = 0

    def exchange(
        self, tag: int, outgoing: Outgoing, deadline: float | None, into: Into | None = None
    ) -> Incoming | None:
        action = functools.partial(self._exchange, tag, outgoing, into)
        incoming: Incoming | None = self.run(action, deadline)
        return incoming

    def run(self, action: Callable[[Job], Any], deadline: float | None) -> Any:
        """All ranks run a job. They cannot compare reports meanwhile, so the store stands in."""
        members, self._jobs = self._members, self._jobs + 1
        deadline = members.deadline(deadline, time.monotonic())
        others = {*range(len(members.names))} - {members.rank}
        with (
            Job(members, self._device, action) as job,
            contextlib.closing(RollCall(members, self._jobs)) as roll_call,
        ):
            while not job.wait(min(BEAT_SECONDS, deadline - time.monotonic())):
                if time.monotonic() > deadline:
                    raise roll_call.ask(None) or members.late(others)
                roll_call.attend()
            if job.error:
                raise roll_call.ask(job.error[1]) or failure(members, members.rank, job.error[1])
        return job.result

    def _exchange(self, tag: int, outgoing: Outgoing, into: Into | None, job: Job) -> Any:
        me = self._members.rank
        headers = self._all_gather(job, encode_message(header_of(tag, me, outgoing)))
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
                    self._spread(job, frames, origin)
                if into and isinstance(payload.to, tuple) and me in payload.to:
                    fill(into[origin, payload.to], frames)
                if origin != me and payload.to in (EVERYONE, me):
                    incoming[origin] = [*frames]
        return incoming

    def _all_gather(self, job: Job, message: bytes) -> list[Header]:
        group = job.group
        first = message if len(message) <= ROW_SIZE - 8 else encode_message(len(message))
        row = bytearray(len(first).to_bytes(8, "little") + first).ljust(ROW_SIZE)
        ours = torch.frombuffer(row, dtype=torch.uint8).to(self._device)
        gathered = ours.new_empty(group.size(), ROW_SIZE)
        job.launch(EVERYONE, group.allgather, [list(gathered)], [ours])
        job.settle()
        headers = []
        for origin, theirs in enumerate(each.data for each in gathered.cpu().numpy()):
            header = decode_message(theirs[8 : 8 + int.from_bytes(theirs[:8], "little")])
            if type(header) is int:
                block = [message] if origin == self._members.rank else allocate([header])
                self._spread(job, block, origin)
                header = decode_message(block[0])
            headers.append(header)
        return headers

    def _spread(self, job: Job, buffers: Buffers, sender: int) -> None:
        sending = sender == self._members.rank
        for pieces in split(buffers, BUCKET_SIZE):
            if sending:
                block = torch.frombuffer(bytearray().join(pieces), dtype=torch.uint8)
                staged = block.to(self._device)
            else:
                staged = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device=self._device)
            _pass(job, staged, sender, EVERYONE)
            job.settle()
            if not sending:
                scatter(staged.cpu().numpy().data, pieces)

    def abort(self, error: SafeprocError) -> None:
        """The others find out from their backend, or at their own deadlines."""

    def close(self) -> None:
        """It holds nothing between exchanges."""
