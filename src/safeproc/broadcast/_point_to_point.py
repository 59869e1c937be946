"""One object from one rank to another. No third rank takes part, so it goes through the group."""

from __future__ import annotations

import datetime
import functools
import pickle
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .. import _private_torch as private
from ..codec import _dump as dump, _load as load
from ..errors import BroadcastError
from ..shm import allocate
from . import _call
from ._channel import Channel
from ._device import transfer
from ._device_job import Job, Report, supervise
from ._gloo import POINT_TO_POINT_TAG, Endpoint, Inbox, backend_of, with_prefix
from ._transport import (
    BATCH_SIZE,
    FAILED,
    MESSAGE_LIMIT,
    Buffers,
    Payload,
    decode_message,
    encode_message,
    header_of,
    split,
)

T = TypeVar("T")


def send(channel: Channel, obj: Any, to: int) -> None:
    """If `obj` cannot be encoded, the receiver is told, or it would take the next one for it."""
    channel.check_usable()
    me, cause = channel.rank, None
    try:
        frames = (
            _call.encode_for_device(channel, obj) if channel.device_type else dump(obj, None, True)
        )
    except Exception as error:
        cause, frames = error, [_call.summary_of(error).encode(errors="replace")[:2000]]
    tag = _call.SEND if cause is None else FAILED
    with _lock(channel, me, to):
        if channel.has_gloo:
            _interruptibly(channel, to, lambda: _send_over_gloo(channel, tag, frames, to))
        else:
            _on_device(channel, me, to, lambda job: _send_over_device(job, tag, frames, to))
        if cause is None and channel.device_type and frames.on_device:
            _on_device(channel, me, to, lambda job: transfer(job, frames.on_device, me, to))
    if cause is not None:
        try:
            raise _refusal(channel, me, frames) from cause
        finally:
            del cause  # a cycle with its traceback would keep the object alive


def receive(channel: Channel, origin: int | None) -> tuple[int, Any]:
    """The sender and its object. With no `origin`, from whichever rank sends first."""
    channel.check_usable()
    with _lock(channel, origin, me := channel.rank):
        if channel.has_gloo:
            tag, payload = _interruptibly(
                channel, origin, lambda: _receive_over_gloo(channel, origin)
            )
        elif origin is None:
            raise ValueError("a group with no gloo backend cannot receive from any rank; give src")
        else:
            take = functools.partial(_receive_over_device, origin=origin)
            tag, payload = _on_device(channel, origin, me, take)
        if tag == FAILED:
            raise _refusal(channel, payload.origin, payload.frames)
        sender, flats = payload.origin, []
        if channel.device_type and (sizes := payload.frames.pop()):

            def fill(job: Job) -> None:
                with torch.inference_mode(False):
                    flats.extend(_call.room_on_device(channel, sizes))
                transfer(job, flats, sender, me)

            _on_device(channel, sender, me, fill)
    return sender, load(payload.frames, None, flats)


def _on_device(channel: Channel, sender: int, receiver: int, action: Callable[[Job], T]) -> T:
    members, me, peer = channel.members, channel.rank, sender + receiver - channel.rank
    pair = _Pair(channel, sender, receiver) if channel.has_gloo else None

    def compare(report: Report) -> dict[int, Report]:
        if pair is not None:
            return {me: report, peer: _interruptibly(channel, peer, lambda: pair.swap(report))}
        if report.error:
            raise members.gone(peer, report.error[1])
        return {me: report}

    job, deadline = Job(members, channel.device(), action), time.monotonic() + members.timeout()
    try:
        supervise(job, members, (me, peer), deadline, compare)
    except BaseException as error:
        channel.fail(error)  # since the abort is for all of the group's communicators
        raise
    return cast(T, job.result)


def _lock(channel: Channel, sender: int | None, receiver: int) -> threading.Lock:
    return channel.pair_locks.setdefault((sender, receiver), threading.Lock())


def _refusal(channel: Channel, sender: int, frames: Buffers) -> BroadcastError:
    name, cause = channel.names[sender], frames[0].decode(errors="replace")
    return BroadcastError(f"rank {name} could not do its part in send_object_list: {cause}", name)


def _time_limit(channel: Channel) -> datetime.timedelta:
    return datetime.timedelta(seconds=channel.members.timeout())


class _Pair(Endpoint):
    """The stream of large payloads from `sender` to `receiver`, with waits that block."""

    def __init__(self, channel: Channel, sender: int, receiver: int) -> None:
        # Each direction has a tag of its own, so that two threads can use them at once.
        tag = POINT_TO_POINT_TAG + 1 + (sender > receiver)
        super().__init__(channel.members, sender + receiver - channel.rank, tag)
        self._sending, self._inbox = sender == channel.rank, Inbox()
        self._limit = _time_limit(channel)

    def stream(self, buffers: Buffers) -> None:
        move = self.send_batches if self._sending else self.receive_batches
        for _ in move(split(buffers, BATCH_SIZE), self._await_signal):
            pass
        self.flush(None)

    def swap(self, report: Report) -> Report:
        self.send(pickle.dumps(report))
        self._await_signal(None)
        self.flush(None)
        return cast(Report, pickle.loads(self._inbox.read()[1]))

    def _await_signal(self, _: object) -> None:
        self._backend().recv(self._inbox.tensors, self.rank, self._tag).wait(self._limit)


def _send_over_gloo(channel: Channel, tag: int, frames: Buffers, to: int) -> None:
    _, _, (payload,) = header = header_of(tag, channel.rank, {to: frames})
    message = encode_message(header)
    is_long = len(message) > MESSAGE_LIMIT
    first = with_prefix(encode_message(len(message)) if is_long else message)
    backend = backend_of(channel.members.group())()
    work = backend.send([torch.frombuffer(first, dtype=torch.uint8)], to, POINT_TO_POINT_TAG)
    work.wait(_time_limit(channel))
    if is_long:
        _Pair(channel, channel.rank, to).stream([message])
    if payload.sizes:
        _Pair(channel, channel.rank, to).stream(frames)


def _receive_over_gloo(channel: Channel, origin: int | None) -> tuple[int, Payload]:
    backend, inbox = backend_of(channel.members.group())(), Inbox()
    if origin is None:
        work = backend.recv_anysource(inbox.tensors, POINT_TO_POINT_TAG)
    else:
        work = backend.recv(inbox.tensors, origin, POINT_TO_POINT_TAG)
    work.wait(_time_limit(channel))
    origin = private.source_rank(work) if origin is None else origin
    header = decode_message(inbox.read()[1])
    if type(header) is int:
        _Pair(channel, origin, channel.rank).stream(block := allocate([header]))
        header = decode_message(block[0])
    tag, _, (payload,) = header
    if payload.sizes:
        payload.frames = allocate(payload.sizes)
        _Pair(channel, origin, channel.rank).stream(payload.frames)
    return tag, payload


def _interruptibly(channel: Channel, peer: int | None, action: Callable[[], T]) -> T:
    """gloo's waits ignore Ctrl-C, so a thread does them."""
    members, outcome = channel.members, queue.SimpleQueue[Any]()
    peers = [r for r in range(channel.size) if r != channel.rank] if peer is None else [peer]

    def run() -> None:
        try:
            outcome.put(action())
        except RuntimeError as error:
            if "Timed out" in str(error):
                outcome.put(members.late(peers))
            elif len(peers) == 1:
                outcome.put(members.gone(peers[0], error))
            else:
                outcome.put(BroadcastError(f"the sender is gone: {error}"))
        except Exception as error:
            outcome.put(error)

    thread = threading.Thread(target=run, name="safeproc-gloo", daemon=True)
    try:
        thread.start()
        if isinstance(result := outcome.get(), Exception):
            raise result
        return cast(T, result)
    except BroadcastError:
        raise  # the other connections still work
    except BaseException as error:
        # What was posted would take the next message, and only closing withdraws it.
        channel.fail(error)
        for tag in range(POINT_TO_POINT_TAG, POINT_TO_POINT_TAG + 3):
            any(Endpoint(members, each, tag).hang_up() for each in peers)
        if thread.is_alive():
            thread.join(0.5)
        raise


def _send_over_device(job: Job, tag: int, frames: Any, to: int) -> None:
    me = job.group.rank()
    message = bytearray(encode_message((tag, {}, [Payload(me, to, frames)])))
    for part in (bytearray(len(message).to_bytes(8, "little")), message):
        transfer(job, [torch.frombuffer(part, dtype=torch.uint8).to(job.device)], me, to)


def _receive_over_device(job: Job, origin: int) -> tuple[int, Payload]:
    def take(size: int) -> memoryview:
        staged = torch.empty(size, dtype=torch.uint8, device=job.device)
        transfer(job, [staged], origin, job.group.rank())
        job.settle()
        return staged.cpu().numpy().data

    tag, _, (payload,) = decode_message(take(int.from_bytes(take(8), "little")))
    return tag, payload
